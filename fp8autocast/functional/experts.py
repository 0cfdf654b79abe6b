"""grouped.py's projections as autograd functions: each alone, and both around an activation that writes FP8."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.enums import ProducerKind, Role
from ..kernels.producers import Activation, Producer, activation_grad, activation_of, routed_grad
from ..kernels.quantized import CastOutputs, Quantized
from ..kernels.routing import Routing, combine_op, gathered
from . import grouped
from .autograd import refuse_double_backward, run
from .grouped import GroupedCall
from .saved import Saved, save_for_backward, saved_operands


class ExpertsCall(NamedTuple):
    first: GroupedCall
    last: GroupedCall
    activation: Activation
    low_memory: bool  # the pre-activations are saved in FP8


class _First(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: GroupedCall, routing: Routing, combines: bool, x: Tensor, weight: Tensor) -> Tensor:
        y, *saved = grouped.first_forward(x, weight, routing, call)
        ctx.call, ctx.combines = call, combines
        save_for_backward(ctx, Saved(tuple(routing)), *saved)
        return combine_op(y, routing.rows, None, y.dtype) if combines else y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        places, x, weight = saved_operands(ctx)
        routing = Routing(*places.tensors)
        grads = grouped.cast_first_grad(gathered(dy, routing.tokens) if ctx.combines else Producer([dy]), ctx.call)
        return None, None, None, *grouped.first_backward(grads, x, weight, routing, ctx.call)


class _Last(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: GroupedCall, routing: Routing, hidden: Tensor, weights: Tensor, weight: Tensor) -> Any:
        y, hidden8, saved_weight = grouped.last_forward(Producer([hidden]), weight, weights, routing, call)
        kept = (hidden8.data, hidden8.scale) if grouped.has_one_scale(call.plan.quantizers) else (hidden, None)
        ctx.call = call
        save_for_backward(ctx, Saved(tuple(routing)), Saved((*kept, weights)), saved_weight)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        places, kept, weight = saved_operands(ctx)
        call, routing, (hidden, scale, weights) = ctx.call, Routing(*places.tensors), kept.tensors
        row_weights, d_hidden, d_weights, dw = routing.per_row(weights), None, None, None
        if call.plan.grads.input:
            d_hidden = grouped.hidden_grad(dy, weight, routing, call)
            dots = (hidden.float() * d_hidden).sum(1)
            d_weights = routing.per_choice(dots if scale is None else dots * scale)
            d_hidden = (d_hidden * row_weights[:, None]).to(call.plan.input_dtype)
        if call.plan.grads.weight:
            factors = row_weights if scale is None else row_weights * scale
            dw = grouped.last_weight_grad(dy, grouped.transposed_hidden(hidden, call, dy), factors, routing, call)
        return None, None, d_hidden, d_weights, dw


class _Experts(torch.autograd.Function):
    """For recipes with one scale per tensor. As in feed_forward.py, only the pre-activations are saved for backward."""

    @staticmethod
    def forward(
        ctx: Any, call: ExpertsCall, routing: Routing, x: Tensor, weights: Tensor, up: Tensor, down: Any
    ) -> Any:
        pre, saved_x, saved_up = grouped.first_forward(x, up, routing, call.first)
        hidden = activation_of(pre, call.activation)
        y, hidden8, saved_down = grouped.last_forward(hidden, down, weights, routing, call.last)
        pre_stats, quantizer = None, call.first.plan.quantizers.input
        if call.low_memory and call.last.plan.differentiable:
            pre, pre_stats, *_ = quantizer.quantize(
                Producer([pre]), CastOutputs(), call.first.scales, Role.OUTPUT
            ).matrix
        ctx.call, kept = call, Saved((pre, pre_stats, hidden8.scale, weights), ProducerKind.ROWS)
        save_for_backward(ctx, Saved(tuple(routing)), kept, saved_x, saved_up, saved_down)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        places, kept, x, up, down = saved_operands(ctx)
        (first, last, activation, _), routing = ctx.call, Routing(*places.tensors)
        pre, pre_stats, scale, weights = kept.tensors
        row_weights, d_hidden = routing.per_row(weights), grouped.hidden_grad(dy, down, routing, last)
        d_pre, dots, hidden_t = first.plan.quantizers.grad.quantize(
            routed_grad(activation_grad(pre, d_hidden, activation, pre_stats, None), row_weights, scale),
            CastOutputs(first.plan.grads.input, first.plan.grads.weight, True, last.plan.grads.weight),
            first.grad_scales,
            Role.GRAD_OUTPUT,
        )
        grads, d_down = [Quantized(*d_pre[:3]), d_pre.t() if first.plan.grads.weight else None], None
        del d_hidden, d_pre
        if last.plan.grads.weight:
            d_down = grouped.last_weight_grad(dy, hidden_t, routing.per_row(weights, scale), routing, last)
        del hidden_t
        dx, d_up = grouped.first_backward(grads, x, up, routing, first)
        return None, None, dx, routing.per_choice(dots), d_up, d_down


def project_rows(x: Tensor, weight: Tensor, routing: Routing, call: GroupedCall, combines: bool) -> Tensor:
    """Each row's token times its expert's weight. With `combines`, summed for each token."""
    return run(_First, call.plan.differentiable, call, routing, combines, x, weight)


def project_and_combine(hidden: Tensor, weights: Tensor, weight: Tensor, routing: Routing, call: GroupedCall) -> Tensor:
    """Each row times its expert's weight, summed for each token with the slots' float32 `weights`."""
    return run(_Last, call.plan.differentiable, call, routing, hidden, weights, weight)


def experts(x: Tensor, weights: Tensor, up: Tensor, down: Tensor, routing: Routing, call: ExpertsCall) -> Tensor:
    return run(_Experts, call.last.plan.differentiable, call, routing, x, weights, up, down)
