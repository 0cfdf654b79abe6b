"""linear.py's two passes as an autograd function, and what it shares with the fused functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..errors import StateError
from ..kernels.producers import Producer
from ..torch_private import bare_apply, in_transform, inputs_awaited, shaped_like
from .accumulation import accumulating, grad_buffer
from .linear import linear_backward, linear_forward
from .plan import GradsNeeded, LinearCall, LinearPlan
from .saved import NOT_SAVED, Saved, saved_operands


class _NoBackward:
    def save_for_backward(self, *_: Tensor) -> None:
        pass

    def set_materialize_grads(self, _: bool) -> None:
        pass


def run(function: Any, differentiable: bool, *arguments: Any) -> Any:
    """`function.apply`. Without gradients Dynamo miscounts a forward's *args, and eager mode can save the time."""
    if not is_dynamo_compiling() and in_transform():
        raise StateError(
            "FP8 layers do not support torch.func transforms (grad, vmap, jvp) or forward-mode derivatives; "
            "run those outside fp8_autocast, on a model that is not frozen."
        )
    if not differentiable:
        return function.forward(_NoBackward(), *arguments)
    return function.apply(*arguments) if is_dynamo_compiling() else bare_apply(function, *arguments)


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise StateError("FP8 layers have no second derivative; run what needs create_graph=True outside the block.")


def grads_wanted(plan: LinearPlan, awaited: Sequence[bool] | None) -> GradsNeeded:
    """A pipeline schedule may ask for the input's gradient first, and for the parameters' in a later pass.

    `awaited` says which of x, the weights, and the biases that exist, this pass is after.
    """
    if awaited is None:
        return plan.grads
    (x, *parameters), count = awaited, len(plan.out_features)
    return GradsNeeded(x and plan.grads.input, any(parameters[:count]), any(parameters[count:]))


def parameter_grads(dw: Any, db: Tensor | None, plan: LinearPlan) -> Sequence[Tensor | None]:
    """From a stack's two gradients to one for each weight, then for each bias, then for the adapters' tensors."""
    widths = plan.out_features
    of_adapters: list[Tensor | None] = []
    if plan.adapters:
        dw, of_adapters = None, [None] * (3 * len(plan.adapters)) if dw is None else dw
    dws = [dw] * len(widths) if dw is None or len(widths) == 1 else dw.split_with_sizes(widths)
    if db is None:
        return *dws, *[None] * len(widths), *of_adapters
    dbs = zip([db] if len(widths) == 1 else db.split_with_sizes(widths), plan.bias_dtypes, strict=True)
    return *dws, *[None if dtype is None else grad.to(dtype) for grad, dtype in dbs], *of_adapters


def only_wanted(x: Saved, weight: Saved, wanted: GradsNeeded) -> tuple[Saved, Saved, bool]:
    """The arguments by which linear_backward knows what to compute."""
    return x if wanted.weight else NOT_SAVED, weight if wanted.input else NOT_SAVED, wanted.bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: LinearCall, norm: Producer | None, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        count = len(call.plan.out_features)
        ctx.plan, ctx.scales, ctx.weights = call.plan, call.grad_scales, accumulating(parameters[:count], call.plan)
        if count > 1 and not is_dynamo_compiling():
            ctx.set_materialize_grads(False)
        outputs, _, _, _ = linear_forward(Producer([x]) if norm is None else norm, parameters, call, ctx)
        return tuple(map(shaped_like, outputs, [x] * len(outputs)))

    @staticmethod
    def backward(ctx: Any, *dys: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        plan, awaited = ctx.plan, None if ctx.plan.adapters else inputs_awaited(ctx)
        if awaited is not None or any([dy is None for dy in dys]):
            return None, None, *_partial_backward(ctx, dys, grads_wanted(plan, awaited))
        (x, weight, low_rank), total = saved_operands(ctx), grad_buffer(ctx.weights, ctx, 1, plan)
        dx, dw, db = linear_backward(dys, x, weight, plan.grads.bias, total, plan, ctx.scales, low_rank)
        return None, None, dx, *parameter_grads(dw, db, plan)


def _partial_backward(ctx: Any, dys: Sequence[Tensor | None], wanted: GradsNeeded) -> list[Tensor | None]:
    """For some of the gradients. A layer that took no part in this loss gets None, and may have a pass of its own."""
    plan, present = ctx.plan, [dy for dy in dys if dy is not None]
    if not present:
        return [None, *parameter_grads(None, None, plan)]
    if not wanted.input and len(present) < vars(ctx).get("served_input_pass", 0) and torch.__version__ < "2.12":
        raise StateError(
            f"The split backward pass of torch {torch.__version__} adds up the gradients of stacked layers; "
            "upgrade torch, or convert with fuse=False."
        )
    if wanted != plan.grads:
        ctx.served_input_pass = len(present)
    x, weight, low_rank = vars(ctx).get("saved_for_others") or saved_operands(ctx)
    if len(present) < len(dys):
        ctx.saved_for_others = x, weight, low_rank
    zeros = present[0].new_zeros
    whole = [zeros(*present[0].shape[:-1], n) if dy is None else dy for dy, n in zip(dys, plan.widths, strict=True)]
    dx, dw, db = linear_backward(whole, *only_wanted(x, weight, wanted), None, plan, ctx.scales, low_rank)
    layers = [*range(len(plan.out_features))] * 2 + [layer for layer, _ in plan.adapters for _ in range(3)]
    grads = zip(layers, parameter_grads(dw, db, plan), strict=True)
    return [dx, *[None if dys[layer % len(dys)] is None else grad for layer, grad in grads]]


def linear(x: Tensor, parameters: Sequence[Tensor | None], call: LinearCall, norm: Producer | None) -> Sequence[Tensor]:
    """`x @ weight.T + bias` for each weight; `parameters` are the weights, the biases, and any adapters' tensors.

    `norm` computes x, and is then read in its place.
    """
    return run(_Linear, call.plan.differentiable, call, norm, x, *parameters)
