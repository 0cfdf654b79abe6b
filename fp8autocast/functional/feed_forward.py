"""A feed-forward block as one autograd function, so that the activation writes FP8 in both passes.

    pre = up(x)        hidden = activation(pre)        y = down(hidden)

`up` is one layer, or gate and up stacked. Only `pre` waits for backward: the kernel that differentiates the
activation also rebuilds `hidden`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.enums import Role
from ..kernels.producers import Activation, Producer, activation_grad, activation_of
from ..kernels.quantized import CastOutputs
from ..quantizers.current import CurrentQuantizer
from ..torch_private import inputs_awaited, version
from .autograd import grads_wanted, parameter_grads, refuse_double_backward, run
from .calls import Grads, LinearCall
from .linear import input_grad, linear_backward, linear_forward, quantize_grad, weight_grad
from .plan import GradsNeeded
from .saved import Recast, Saved, save_for_backward, saved_operands

_ONE_SCALE = CurrentQuantizer()


class FeedForwardCall(NamedTuple):
    up: LinearCall
    down: LinearCall
    activation: Activation
    low_memory: bool  # `pre` waits in FP8


def _saved_pre(pre: Tensor, call: FeedForwardCall) -> Recast:
    if not (call.low_memory and call.up.plan.differentiable):
        return Recast(Producer([pre]), None)
    quantizer = call.up.plan.quantizers.input
    pre8 = (quantizer if quantizer.per_tensor else _ONE_SCALE).quantize(
        Producer([pre]), CastOutputs(), call.up.scales, Role.OUTPUT
    )
    return Recast(Producer([pre8.matrix.data]), pre8.matrix.scale)


class _FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: FeedForwardCall, norm: Producer | None, down: Tensor, down_bias: Any, x: Tensor, *ups: Any
    ) -> Tensor:
        count = len(ups) // 2
        (pre,), saved_up = linear_forward(Producer([x]) if norm is None else norm, ups[:count], ups[count:], call.up)
        (y,), saved_down = linear_forward(activation_of(pre, call.activation), [down], [down_bias], call.down)
        # Of `hidden`, only the scale is kept.
        hidden = Recast(Producer([]), saved_down.input_t.stats) if isinstance(saved_down.input_t, Recast) else None
        save_for_backward(ctx, *saved_up, _saved_pre(pre, call), hidden, saved_down.weight_t)
        ctx.plans, ctx.scales = (call.up.plan, call.down.plan), (call.up.grad_scales, call.down.grad_scales)
        ctx.activation = call.activation
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        (up_plan, down_plan), (up_scales, down_scales) = ctx.plans, ctx.scales
        x_t, up_weight_t, saved_pre, hidden, down_weight_t = saved_operands(ctx)
        if not isinstance(saved_pre, Recast):
            raise RuntimeError("Forward did not save the pre-activation.")
        (pre,), hidden_stats = saved_pre.producer.tensors, hidden.stats if isinstance(hidden, Recast) else None
        up, down = _grads_wanted(ctx)

        if not up_plan.differentiable:
            saved = Saved(Recast(activation_of(pre, ctx.activation), hidden_stats), None)
            grads = linear_backward([dy], saved, down, down_plan, down_scales)
            return (
                None,
                None,
                *parameter_grads(grads.weight, grads.bias, down_plan),
                *[None] * (1 + 2 * len(up_plan.key.out_features)),
            )

        d_hidden, _, d_down_bias, dy_t = _down_backward(ctx, dy, Saved(None, down_weight_t), down)
        # Memory peaks here. Compiled code frees `pre` next, so there the transposed gradient can come after that.
        late = up.input and up.weight and up_plan.key.recast_in_backward and up_plan.quantizers.grad.per_tensor
        late = late and saved_pre.stats is None and torch.compiler.is_dynamo_compiling()
        d_pre, d_up_bias, hidden_t = quantize_grad(
            activation_grad(pre, d_hidden, ctx.activation, saved_pre.stats, hidden_stats),
            CastOutputs(up.input, up.weight and not late, up.bias, hidden_t=down.weight),
            up_plan,
            up_scales,
        )
        del d_hidden
        d_down = weight_grad(dy_t, hidden_t, down_plan) if down.weight else None
        del dy_t, hidden_t
        dx = input_grad(d_pre, up_weight_t, up_plan, dy) if up.input else None
        d_up = None
        if up.weight:
            quantizer = up_plan.quantizers.grad
            d_pre = quantizer.recast_transposed(Producer([d_pre.data]), d_pre.scale, dx) if late else d_pre.t()
            d_up = weight_grad(d_pre, x_t, up_plan)
        up_grads = parameter_grads(d_up, d_up_bias if up.bias else None, up_plan)
        return None, None, *parameter_grads(d_down, d_down_bias, down_plan), dx, *up_grads


def _grads_wanted(ctx: Any) -> tuple[GradsNeeded, GradsNeeded]:
    (up, down), awaited = ctx.plans, inputs_awaited(ctx)
    if awaited is None:
        return up.grads, down.grads
    count = 1 if down.key.bias_dtypes[0] is None else 2
    return grads_wanted(up, awaited[count:]), grads_wanted(down, [True, *awaited[:count]])


def _down_backward(ctx: Any, dy: Tensor, saved: Saved, wanted: GradsNeeded) -> Any:
    """Both halves of a split backward pass need the gradient of `hidden`, so the first leaves it for the second."""
    (_, plan), (_, scales) = ctx.plans, ctx.scales
    if torch.compiler.is_dynamo_compiling():
        return linear_backward([dy], saved, wanted, plan, scales)
    earlier_dy, earlier_version, d_hidden = vars(ctx).pop("input_pass", (None, 0, None))
    if earlier_dy is dy and earlier_version == version(dy):
        grads = linear_backward([dy], saved, wanted._replace(input=False), plan, scales)
        return Grads(d_hidden, None, grads.bias, grads.dy_t)
    grads = linear_backward([dy], saved, wanted, plan, scales)
    if wanted != plan.grads:
        ctx.input_pass = dy, version(dy), grads.input
    return grads


def feed_forward(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], call: FeedForwardCall, norm: Producer | None
) -> Tensor:
    """`weights` and `biases` end with the last layer's. `norm` computes x, and is then read in its place."""
    (*ups, down), (*up_biases, down_bias) = weights, biases
    return run(_FeedForward, call.down.plan.differentiable, call, norm, down, down_bias, x, *ups, *up_biases)
