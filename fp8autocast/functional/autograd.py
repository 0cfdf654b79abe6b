"""linear.py's two passes as an autograd function, and what it shares with the fused functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import StateError
from ..kernels.producers import Producer
from ..torch_private import apply_function, in_transform, inputs_awaited
from .calls import LinearCall
from .linear import linear_backward, linear_forward
from .plan import GradsNeeded, LinearPlan
from .saved import Saved, save_for_backward, saved_operands


class _NoBackward:
    def save_for_backward(self, *_: Tensor) -> None:
        pass

    def set_materialize_grads(self, _: bool) -> None:
        pass


def run(function: Any, differentiable: bool, *arguments: Any) -> Any:
    """`function.apply`. Without gradients Dynamo miscounts a forward's *args, and eager mode can save the time."""
    if not torch.compiler.is_dynamo_compiling() and in_transform():
        raise StateError(
            "FP8 layers do not support torch.func transforms (grad, vmap, jvp) or forward-mode derivatives; "
            "run those outside fp8_autocast, on a model that is not frozen."
        )
    return apply_function(function, *arguments) if differentiable else function.forward(_NoBackward(), *arguments)


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise StateError("FP8 layers have no second derivative; run what needs create_graph=True outside the block.")


def grads_wanted(plan: LinearPlan, awaited: Sequence[bool] | None) -> GradsNeeded:
    """A pipeline schedule may ask for the input's gradient first, and for the parameters' in a later pass.

    `awaited` says which of x, the weights, and the biases that exist, this pass is after.
    """
    if awaited is None:
        return plan.grads
    (x, *parameters), count = awaited, len(plan.key.out_features)
    return GradsNeeded(x and plan.grads.input, any(parameters[:count]), any(parameters[count:]))


def parameter_grads(dw: Tensor | None, db: Tensor | None, plan: LinearPlan) -> list[Tensor | None]:
    """From a stack's two gradients to one for each weight, and then one for each bias."""
    widths, dtypes = list(plan.key.out_features), plan.key.bias_dtypes
    dws, dbs = ([one] * len(widths) if one is None or len(widths) == 1 else one.split(widths) for one in (dw, db))
    return [*dws, *[None if one is None or to is None else one.to(to) for one, to in zip(dbs, dtypes, strict=True)]]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: LinearCall, norm: Producer | None, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        count = len(parameters) // 2
        outputs, saved = linear_forward(
            Producer([x]) if norm is None else norm, parameters[:count], parameters[count:], call
        )
        save_for_backward(ctx, *saved)
        ctx.plan, ctx.scales = call.plan, call.grad_scales
        if count > 1 and not torch.compiler.is_dynamo_compiling():
            ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *dys: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        plan, wanted = ctx.plan, grads_wanted(ctx.plan, inputs_awaited(ctx))
        if len(dys) > 1 and not torch.compiler.is_dynamo_compiling():
            return None, None, *_stack_backward(ctx, dys, wanted)
        grads = linear_backward(dys, Saved(*saved_operands(ctx)), wanted, plan, ctx.scales)
        return None, None, grads.input, *parameter_grads(grads.weight, grads.bias, plan)


def _stack_backward(ctx: Any, dys: Sequence[Tensor | None], wanted: GradsNeeded) -> list[Tensor | None]:
    """A layer that took no part in this loss gets None, and may still have a backward call of its own."""
    plan, present = ctx.plan, [dy for dy in dys if dy is not None]
    if not present:
        return [None] * (1 + 2 * len(dys))
    if not wanted.input and len(present) < vars(ctx).get("served_input_pass", 0) and torch.__version__ < "2.12":
        raise StateError(
            f"The split backward pass of torch {torch.__version__} adds up the gradients of stacked layers; "
            "upgrade torch, or convert with fuse=False."
        )
    if wanted != plan.grads:
        ctx.served_input_pass = len(present)
    saved = vars(ctx).get("saved_for_others") or Saved(*saved_operands(ctx))
    if len(present) < len(dys):
        ctx.saved_for_others = saved
    zeros = present[0].new_zeros
    whole = [zeros(*present[0].shape[:-1], n) if dy is None else dy for dy, n in zip(dys, plan.widths, strict=True)]
    grads = linear_backward(whole, saved, wanted, plan, ctx.scales)
    parameters = zip(parameter_grads(grads.weight, grads.bias, plan), [*dys, *dys], strict=True)
    return [grads.input, *[None if dy is None else grad for grad, dy in parameters]]


def linear(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], call: LinearCall, norm: Producer | None
) -> Sequence[Tensor]:
    """`x @ weight.T + bias` for each weight. Only the C++ twin takes other shapes than a matrix.

    `norm` computes x, and is then read in its place.
    """
    return run(_Linear, call.plan.differentiable, call, norm, x, *weights, *biases)
