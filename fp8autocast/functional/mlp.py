"""A feed-forward block as one autograd function, so that the activation writes FP8 in both passes.

    pre = x @ [gate; up].T        hidden = activation(pre)        y = hidden @ down.T

Only `pre` waits for backward; the kernel that differentiates the activation also rebuilds `hidden`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import layout as L
from ..kernels import ops
from ..kernels.operand import Operand, multiply
from ..recipe import TensorwiseScaling
from . import direct
from .gradients import Needs, bias_grads, dtypes_of, needs_of, refuse_double_backward, run, split_rows
from .quantize import READY, Held, Source, cast_input, cast_weights, hold_source, quantize, restore, save, transposed
from .stage import Stage

_PER_TENSOR = TensorwiseScaling().scheme.input


class _Call(NamedTuple):
    up: Stage
    down: Stage
    up_needs: Needs
    down_needs: Needs
    activation: int
    low_memory: bool
    dtype: torch.dtype


def _hold_pre_activation(pre: Tensor, hidden: Operand, call: _Call) -> Held:
    """The inputs of ACTIVATION_GRAD, less the gradient."""
    hidden_info = [hidden.scale] if hidden.granularity == L.TENSOR else []
    if not call.low_memory:
        return Held([pre, *hidden_info], READY)
    rule = call.up.scheme.input if hidden.granularity == L.TENSOR else _PER_TENSOR
    pre8 = quantize(Source([pre]), rule, L.WANT_ROW, call.up.forward, L.OUTPUT).row
    return Held([pre8.data, pre8.scale, *hidden_info], READY)


class _FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: _Call, origin: Source | None, x: Tensor, down: Tensor, down_bias: Any, *ups: Any
    ) -> Tensor:
        weights, biases = ups[: len(ups) // 2], ups[len(ups) // 2 :]
        scheme = call.up.scheme
        x8, held_x = cast_input(Source([x]) if origin is None else origin, call.up, call.up_needs.weight)
        up8, held_up = cast_weights(weights, call.up, call.up_needs.input)
        bias = biases[0] if biases[0] is None or len(biases) == 1 else torch.cat(biases)
        pre = multiply(x8, up8, call.dtype, scheme.fast_accum[0], bias)
        del x8, up8

        activated = Source([pre], L.ACTIVATION, call.activation)
        hidden = quantize(activated, scheme.input, L.WANT_ROW, call.down.forward, L.INPUT).row
        held_pre = _hold_pre_activation(pre, hidden, call) if call.down_needs.input else hold_source(activated, hidden)
        down8, held_down = cast_weights([down], call.down, call.down_needs.input)

        save(ctx, held_x, held_up, held_pre, held_down)
        ctx.call = _Call(call.up.for_backward(), call.down.for_backward(), *call[2:])
        ctx.sizes, ctx.bias_dtypes = [weight.shape[0] for weight in weights], dtypes_of([down_bias, *biases])
        return multiply(hidden, down8, call.dtype, scheme.fast_accum[0], down_bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        call, (held_x, held_up, held_pre, held_down) = ctx.call, restore(ctx)
        scheme, up, down = call.up.scheme, call.up_needs, call.down_needs
        _, fast_input, fast_weight = scheme.fast_accum
        dy = quantize(Source([grad]), scheme.grad, down.wants(), call.down.backward, L.GRAD_OUTPUT)
        d_down_bias = dy.sums.to(ctx.bias_dtypes[0]) if down.bias else None
        dx = d_up = d_down = None
        if not down.input:
            if down.weight:
                d_down = multiply(dy.col, transposed(held_pre, scheme.input, grad), down.weight_dtype, fast_weight)
            return None, None, None, d_down, d_down_bias, *[None] * (2 * len(ctx.sizes))

        d_hidden = multiply(dy.row, transposed(held_down, scheme.weight_t, dy.row.data), call.dtype, fast_input)
        source = Source([held_pre.tensors[0], d_hidden, *held_pre.tensors[1:]], L.ACTIVATION_GRAD, call.activation)
        # Memory peaks here. Compiled code frees `pre` next, so there the transposed gradient can come after that.
        late = call.up.recompute and up.input and up.weight and scheme.grad.granularity == L.TENSOR
        late = late and not call.low_memory and torch.compiler.is_dynamo_compiling()
        wants = up.wants() & ~(L.WANT_COL * late) | L.WANT_HIDDEN * down.weight
        d_pre = quantize(source, scheme.grad, wants, call.up.backward, L.GRAD_OUTPUT)
        del source, d_hidden
        if down.weight:
            d_down = multiply(dy.col, d_pre.hidden, down.weight_dtype, fast_weight)
        row, col, sums = d_pre.row, d_pre.col, d_pre.sums
        del dy, d_pre
        if up.input:
            dx = multiply(row, transposed(held_up, scheme.weight_t, row.data), up.input_dtype, fast_input)
        if late:
            col = Operand(ops.transpose(row.data, sum(ctx.sizes), dx), row.scale, L.TENSOR)
        del row
        if up.weight:
            d_up = multiply(col, transposed(held_x, scheme.input, col.data), up.weight_dtype, fast_weight)
        d_biases = bias_grads(sums if up.bias else None, ctx.sizes, ctx.bias_dtypes[1:])
        return None, None, dx, d_down, d_down_bias, *split_rows(d_up, ctx.sizes), *d_biases


def feed_forward(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    stages: tuple[Stage, Stage],
    activation: int,
    low_memory: bool,
    dtype: torch.dtype,
    origin: Source | None = None,
) -> Tensor:
    """`weights` are [gate, up, down] or [up, down]. `stages` belong to all but the last, and to the last."""
    up, down = needs_of(x, weights[:-1], biases[:-1]), needs_of(x, weights[-1:], biases[-1:])
    down = Needs(up.input or up.weight or up.bias, down.weight, down.bias, dtype, down.weight_dtype)
    parameters = weights[-1], biases[-1], *weights[:-1], *biases[:-1]
    if down.input and not low_memory and direct.fits(stages[0], weights, biases, dtype) and not stages[1].recompute:
        return run(direct.FeedForward, True, (*stages, up, down, activation, dtype, origin), x, *parameters)
    call = _Call(*stages, up, down, activation, low_memory, dtype)
    return run(_FeedForward, down.wants() != 0, call, origin, x, *parameters)
