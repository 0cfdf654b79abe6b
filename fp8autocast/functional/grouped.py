"""The two projections of a mixture of experts, each as three grouped products. experts.py makes them differentiable.

    first:  rows = x[token of each row] @ W[expert].T
    last:   y[token] = sum of weight * (hidden @ W[expert].T) over the token's rows

All experts of a projection share a scale. `hidden` is the exception: it goes with the square of an expert's weights,
which E4M3's range does not cover. So each of its rows has a scale, and for the weight's gradient, which sums over rows,
that factor moves to the other operand.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.cast import ScaleAccess, cast_fixed, measure, record, transpose_op
from ..kernels.enums import READY, TILE, Granularity, ProducerKind, Role
from ..kernels.grouped import Stacking, grouped_gemm
from ..kernels.producers import Producer
from ..kernels.quantized import CastOutputs, Quantized
from ..kernels.routing import Routing, cast_hidden_op, combine_op, gathered
from ..quantizers.base import LinearQuantizers, Quantizer
from ..quantizers.blockwise import BlockQuantizer
from .plan import LinearPlan, WeightSource
from .saved import NOT_SAVED, Saved, quantize_and_save, ready
from .weights import CastEachCall

_PLAIN, _TRANSPOSED = CastOutputs(), CastOutputs(data=False, data_t=True)


class GroupedCall(NamedTuple):
    """A LinearCall, for a weight of [experts, out, in], or if `transposed` of [experts, in, out]."""

    plan: LinearPlan
    weight: WeightSource
    scales: ScaleAccess | None
    grad_scales: ScaleAccess | None
    transposed: bool


def has_one_scale(quantizers: LinearQuantizers) -> bool:
    return quantizers.symmetric and quantizers.input.per_tensor


def _forward(rows: Quantized, weight: Tensor, routing: Routing, call: GroupedCall) -> tuple[Tensor, Saved]:
    plan, quantizers = call.plan, call.plan.quantizers
    if not call.transposed:
        weight8, saved = call.weight.quantize([weight], plan, call.scales)
    elif isinstance(call.weight, CastEachCall):
        weight8 = quantizers.weight.quantize(Producer([weight]), _TRANSPOSED, call.scales, Role.WEIGHT).matrix.t()
        saved = Saved((weight8.scale if has_one_scale(quantizers) else None, weight), ProducerKind.ROWS)
    else:  # what a linear layer keeps for backward is needed now, and the other way round
        both = plan._replace(grads=plan.grads._replace(input=True))
        stored, transpose = call.weight.quantize([weight], both, call.scales)
        weight8, saved = transpose.transposed(quantizers.weight, rows.data), ready(stored)
    stacking = Stacking.B_BY_COLUMNS if call.transposed else Stacking.B_BY_ROWS
    y = grouped_gemm(rows, weight8, routing, stacking, plan.out_dtype, quantizers.fast_accum.fprop)
    return y, saved


def input_grad(dy: Quantized, weight: Saved, routing: Routing, call: GroupedCall, dtype: torch.dtype) -> Tensor:
    """By rows."""
    quantizer, (stats, *tensors) = call.plan.quantizers.weight_t, weight.tensors
    if not call.transposed or weight.kind == READY:
        weight8 = weight.transposed(quantizer, dy.data)
    elif stats is not None:
        weight8 = cast_fixed(Producer(tensors), stats, after=dy.data)
    else:
        weight8 = quantizer.quantize(Producer(tensors), _PLAIN).matrix
    stacking = Stacking.B_BY_ROWS if call.transposed else Stacking.B_BY_COLUMNS
    return grouped_gemm(dy, weight8, routing, stacking, dtype, call.plan.quantizers.fast_accum.dgrad)


def _weight_grad(dy_t: Quantized, x_t: Quantized, routing: Routing, call: GroupedCall) -> Tensor:
    plan, (a, b) = call.plan, (x_t, dy_t) if call.transposed else (dy_t, x_t)
    return grouped_gemm(a, b, routing, Stacking.SUMMED_ROWS, plan.weight_dtype, plan.quantizers.fast_accum.wgrad)


def _to_sum_over(
    x: Producer, quantizer: Quantizer, plan: LinearPlan, scales: ScaleAccess | None = None, role: int = 0
) -> Quantized:
    """The transpose. A scale for each of its rows would span all experts, so that recipe takes blocks here."""
    if quantizer.granularity == Granularity.NONE:
        x = Producer([x.reference()[0].to(plan.out_dtype)])
    elif quantizer.granularity == Granularity.ROW:
        quantizer = BlockQuantizer(quantizer.encoding)
    return quantizer.quantize(x, _TRANSPOSED, scales, role).matrix.t()


def first_forward(x: Tensor, weight: Tensor, routing: Routing, call: GroupedCall) -> tuple[Tensor, Saved, Saved]:
    """The rows, then x and the weight for backward. That gathers x again, since x is smaller than its copies."""
    plan, rows = call.plan, gathered(x, routing.tokens)
    x8, saved_x = quantize_and_save(rows, plan.quantizers.input, None, call.scales, Role.INPUT, plan.grads.weight, True)
    y, saved_weight = _forward(x8, weight, routing, call)
    return y, saved_x, saved_weight if plan.grads.input else NOT_SAVED


def cast_first_grad(dy: Producer, call: GroupedCall) -> list[Any]:
    """dy and its transpose, where a gradient needs them."""
    quantizers, (want_dx, want_dw, _) = call.plan.quantizers, call.plan.grads
    together, dy8, dy_t = has_one_scale(quantizers), None, None
    if want_dx or together:
        outputs = CastOutputs(want_dx, want_dw and together)
        dy8 = quantizers.grad.quantize(dy, outputs, call.grad_scales, Role.GRAD_OUTPUT).matrix
    if want_dw:
        dy_t = dy8.t() if together and dy8 is not None else _to_sum_over(dy, quantizers.grad_t, call.plan)
    return [None if dy8 is None else Quantized(*dy8[:3]), dy_t]


def first_backward(
    grads: list[Any], x: Saved, weight: Saved, routing: Routing, call: GroupedCall
) -> tuple[Tensor | None, Tensor | None]:
    """dx and dW. It empties `grads`, which `cast_first_grad` made, to free each as soon as it can."""
    plan, dx = call.plan, None
    if plan.grads.input:
        dx = combine_op(
            input_grad(grads.pop(0), weight, routing, call, plan.out_dtype), routing.rows, None, plan.input_dtype
        )
    if not plan.grads.weight:
        return dx, None
    dy_t, quantizer = grads.pop(), plan.quantizers.input_t
    if has_one_scale(plan.quantizers):
        x_t = x.transposed(quantizer, dy_t.data)
    else:
        x_t = _to_sum_over(Producer(list(x.tensors[1:]), x.kind), quantizer, plan)
    return dx, _weight_grad(dy_t, x_t, routing, call)


def last_forward(
    hidden: Producer, weight: Tensor, weights: Tensor | None, routing: Routing, call: GroupedCall
) -> tuple[Tensor, Quantized, Saved]:
    """y, `hidden` in FP8, and the weight for backward. `weights` are the slots', in float32."""
    quantizer = call.plan.quantizers.input
    if quantizer.per_tensor:
        data, scale = cast_hidden_op(*hidden)
        hidden8 = Quantized(data, scale, Granularity.ROW)
        if call.scales is not None and call.scales.amax_out is not None:
            record(call.scales, Role.INPUT, measure(hidden8.scale.view(-1, TILE) * 448))
    else:
        hidden8 = quantizer.quantize(hidden, _PLAIN).matrix
    rows, saved_weight = _forward(hidden8, weight, routing, call)
    y = combine_op(rows, routing.rows, weights, call.plan.out_dtype)
    return y, hidden8, saved_weight if call.plan.grads.input else NOT_SAVED


def hidden_grad(dy: Tensor, weight: Saved, routing: Routing, call: GroupedCall) -> Tensor:
    """Without the rows' weights, so that its product with `hidden` is their gradient, even where they are zero."""
    dy8 = call.plan.quantizers.grad.quantize(gathered(dy, routing.tokens), _PLAIN, call.grad_scales, Role.GRAD_OUTPUT)
    return input_grad(dy8.matrix, weight, routing, call, call.plan.out_dtype)


def last_weight_grad(
    dy: Tensor, hidden: Tensor, hidden_scale: Tensor | None, row_weights: Tensor, routing: Routing, call: GroupedCall
) -> Tensor:
    """`hidden` is in high precision, or with its rows' inverse scales in FP8."""
    plan, quantizers = call.plan, call.plan.quantizers
    weighted = gathered(dy, routing.tokens, row_weights if hidden_scale is None else row_weights * hidden_scale)
    dy_t = _to_sum_over(weighted, quantizers.grad_t, plan, call.grad_scales, Role.WEIGHTED_GRAD)
    if hidden_scale is None:
        return _weight_grad(dy_t, _to_sum_over(Producer([hidden]), quantizers.input_t, plan), routing, call)
    hidden_t = transpose_op([hidden], hidden.shape[1], dy)
    return _weight_grad(dy_t, Quantized(hidden_t, hidden_scale.new_ones(4), Granularity.TENSOR), routing, call)
