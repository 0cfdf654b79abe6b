"""A feed-forward block as one autograd function, so that the activation writes FP8 in both passes.

    pre = up(x)        hidden = activation(pre)        y = down(hidden)

`up` is one layer, or gate and up stacked. Only `pre` is saved for backward: the kernel that differentiates the
activation also rebuilds `hidden`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..kernels.enums import ProducerKind, Role
from ..kernels.producers import Activation, Producer, activation_grad, activation_of
from ..kernels.quantized import CastOutputs
from ..quantizers.current import CurrentQuantizer
from ..torch_private import inputs_awaited, shaped_like, version
from .accumulation import accumulating, grad_buffer
from .autograd import grads_wanted, only_wanted, parameter_grads, refuse_double_backward, run
from .linear import for_weight_grad, grad_outputs, input_grad, linear_backward, linear_forward, weight_grad
from .plan import GradsNeeded, LinearCall
from .saved import NOT_SAVED, Saved, ready, save_for_backward, saved_operands

_ONE_SCALE = CurrentQuantizer()


class FeedForwardCall(NamedTuple):
    up: LinearCall
    down: LinearCall
    activation: Activation
    low_memory: bool  # `pre` is saved in FP8


def _saved_pre(pre: Tensor, call: FeedForwardCall) -> Saved:
    if not (call.low_memory and call.up.plan.differentiable):
        return Saved((None, pre), ProducerKind.ROWS)
    quantizer = call.up.plan.quantizers.input
    pre8 = (quantizer if quantizer.per_tensor else _ONE_SCALE).quantize(
        Producer([pre]), CastOutputs(), call.up.scales, Role.OUTPUT
    )
    return Saved((pre8.matrix.scale, pre8.matrix.data), ProducerKind.ROWS)


class _FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: FeedForwardCall, norm: Producer | None, *tensors: Any) -> Tensor:
        at, count = 2 + 3 * len(call.down.plan.adapters), len(call.up.plan.out_features)
        down, x, ups = tensors[:at], tensors[at], tensors[at + 1 :]
        ctx.plans, ctx.scales = (call.up.plan, call.down.plan), (call.up.grad_scales, call.down.grad_scales)
        ctx.weights = accumulating(ups[:count], call.up.plan), accumulating(down[:1], call.down.plan)
        ctx.activation, ctx.last_layer = call.activation, ()
        (pre,), *first_layer = linear_forward(Producer([x]) if norm is None else norm, ups, call.up)
        # Recomputation skips the last layer: its backward needs only two scales and the weight.
        ends_early = call.down.plan.checkpointed and call.down.plan.recast_in_backward and not call.down.plan.adapters
        if ends_early:
            save_for_backward(ctx, *first_layer, _saved_pre(pre, call), early=call.down.plan.differentiable)
        (y,), hidden, *rest = linear_forward(activation_of(pre, call.activation), down, call.down)
        last_layer = Saved(hidden.tensors[:1]), *rest  # of `hidden`, only the scale
        if ends_early:
            ctx.last_layer = last_layer
        else:
            save_for_backward(ctx, *first_layer, _saved_pre(pre, call), *last_layer)
        return shaped_like(y, x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        (up, down), (up_scales, down_scales) = ctx.plans, ctx.scales
        awaited = None if up.adapters or down.adapters else inputs_awaited(ctx)
        x_t, up_t, up_adapters, saved_pre, hidden, down_t, down_adapters = saved_operands(ctx) + list(ctx.last_layer)
        (pre_stats, pre), hidden_stats = saved_pre.tensors, hidden.tensors[0] if hidden.tensors else None
        up_wanted, down_wanted, up_total, down_total = up.grads, down.grads, None, None
        first_up = 2 if down.bias_dtypes[0] is None else 3  # among the tensor inputs
        if awaited is not None:
            up_wanted = grads_wanted(up, awaited[first_up - 1 :])
            down_wanted = grads_wanted(down, [True, *awaited[: first_up - 1]])
        else:
            up_total = grad_buffer(ctx.weights[0], ctx, first_up, up)
            down_total = grad_buffer(ctx.weights[1], ctx, 0, down)

        if not up.differentiable:
            rebuilt = Saved((hidden_stats, pre), ProducerKind.ACTIVATION, ctx.activation.variant())
            wanted = only_wanted(rebuilt, NOT_SAVED, down_wanted)
            _, d_down, d_down_bias = linear_backward([dy], *wanted, down_total, down, down_scales, down_adapters)
            dx = d_up = d_up_bias = None
        else:
            d_hidden, dy_t, d_down_bias = _last_layer_backward(ctx, dy, down_t, down_adapters, down_wanted)
            d_pre, sums, hidden_t = up.quantizers.grad.quantize(
                activation_grad(pre, d_hidden, ctx.activation, pre_stats, hidden_stats),
                grad_outputs(up, *up_wanted)._replace(hidden_t=down_wanted.weight),
                up_scales,
                Role.GRAD_OUTPUT,
            )
            del d_hidden  # memory peaks here
            # dx comes first, so that a weight that it casts again is freed before any weight's gradient exists.
            d_pre_t = for_weight_grad(d_pre, up_adapters, up, up_wanted.weight)
            dx = input_grad(d_pre, up_t, up, dy, d_pre_t) if up_wanted.input else None
            del d_pre
            d_down = weight_grad(dy_t, ready(hidden_t), down, down_total) if down_wanted.weight else None
            del dy_t, hidden_t
            d_up = weight_grad(d_pre_t, x_t, up, up_total) if up_wanted.weight else None
            d_up_bias = sums if up_wanted.bias else None
        return None, None, *parameter_grads(d_down, d_down_bias, down), dx, *parameter_grads(d_up, d_up_bias, up)


def _last_layer_backward(ctx: Any, dy: Tensor, weight: Saved, adapters: Saved, wanted: GradsNeeded) -> tuple[Any, ...]:
    """The gradient of `hidden`, dy's transpose, and the bias's gradient."""
    (_, plan), (_, scales), d_hidden = ctx.plans, ctx.scales, None
    # Both halves of a split backward pass need the gradient of `hidden`, so the first leaves it for the second.
    if not is_dynamo_compiling():
        earlier_dy, earlier_version, left = vars(ctx).pop("input_pass", (None, 0, None))
        d_hidden = left if earlier_dy is dy and earlier_version == version(dy) else None
    outputs = grad_outputs(plan, d_hidden is None, wanted.weight, wanted.bias)
    dy8, sums, _ = plan.quantizers.grad.quantize(Producer([dy]), outputs, scales, Role.GRAD_OUTPUT)
    dy_t = for_weight_grad(dy8, adapters, plan, wanted.weight)
    if d_hidden is None:
        d_hidden = input_grad(dy8, weight, plan, dy, dy_t)
        if wanted != plan.grads:
            ctx.input_pass = dy, version(dy), d_hidden
    return d_hidden, dy_t, sums if wanted.bias else None


def feed_forward(
    x: Tensor, ups: Sequence[Tensor | None], down: Sequence[Tensor | None], call: FeedForwardCall, norm: Producer | None
) -> Tensor:
    """`ups` and `down` are parameters as `linear` takes them. `norm` computes x, and is then read in its place."""
    return run(_FeedForward, call.down.plan.differentiable, call, norm, *down, x, *ups)
