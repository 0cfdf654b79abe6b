"""The two projections of a mixture of experts, each as three grouped GEMMs. experts.py makes them differentiable.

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

from ..kernels.cast import ScaleAccess, cast_fixed, record_rows_op, transpose_op
from ..kernels.enums import READY, Granularity, Role, Stacking
from ..kernels.grouped import grouped_gemm
from ..kernels.producers import Producer, narrowed_to
from ..kernels.quantized import CastOutputs, Quantized
from ..kernels.routing import Routing, cast_hidden_op, combine_op, gather_bytes_op, gathered
from ..quantizers.base import LinearQuantizers, Quantizer
from ..quantizers.blockwise import BlockQuantizer
from .plan import LinearPlan, WeightSource
from .saved import NOT_SAVED, Saved, ready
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
        source = narrowed_to([weight], plan.out_dtype)
        weight8 = quantizers.weight.quantize(source, _TRANSPOSED, call.scales, Role.WEIGHT).matrix.t()
        saved = Saved((weight8.scale if has_one_scale(quantizers) else None, weight), source.kind, source.variant)
    else:  # what a linear layer keeps for backward is needed now, and the other way round
        both = plan._replace(grads=plan.grads._replace(input=True))
        stored, transpose = call.weight.quantize([weight], both, call.scales)
        weight8, saved = transpose.transposed(quantizers.weight, rows.data), ready(stored)
    stacking = Stacking.B_BY_COLUMNS if call.transposed else Stacking.B_BY_ROWS
    y = grouped_gemm(rows, weight8, routing, stacking, plan.out_dtype, quantizers.fast_accum.fprop)
    return y, saved


def input_grad(dy: Quantized, weight: Saved, routing: Routing, call: GroupedCall) -> Tensor:
    """By rows."""
    quantizer, (stats, *tensors) = call.plan.quantizers.weight_t, weight.tensors
    if not call.transposed or weight.kind == READY:
        weight8 = weight.transposed(quantizer, dy.data)
    elif stats is not None:
        weight8 = cast_fixed(Producer(tensors, weight.kind, weight.variant), stats, after=dy.data)
    else:
        weight8 = quantizer.quantize(Producer(tensors, weight.kind, weight.variant), _PLAIN).matrix
    stacking = Stacking.B_BY_ROWS if call.transposed else Stacking.B_BY_COLUMNS
    return grouped_gemm(dy, weight8, routing, stacking, call.plan.out_dtype, call.plan.quantizers.fast_accum.dgrad)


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


def _by_rows(
    x: Tensor, quantizer: Quantizer, routing: Routing, scales: ScaleAccess | None, role: int
) -> tuple[Quantized, Quantized | None]:
    """Each row's token in FP8; and the tokens themselves, if they have one scale and so were cast before copying."""
    if not quantizer.per_tensor:
        return quantizer.quantize(gathered(x, routing.tokens), _PLAIN).matrix, None
    x8 = quantizer.quantize(Producer([x]), _PLAIN, scales, role).matrix
    return Quantized(gather_bytes_op(x8.data, routing.tokens, False, None), x8.scale, Granularity.TENSOR), x8


def first_forward(x: Tensor, weight: Tensor, routing: Routing, call: GroupedCall) -> tuple[Tensor, Saved, Saved]:
    """The rows, then x and the weight for backward. That gathers x again, since x is smaller than its copies."""
    plan = call.plan
    rows, x8 = _by_rows(x, plan.quantizers.input, routing, call.scales, Role.INPUT)
    y, saved_weight = _forward(rows, weight, routing, call)
    saved_x = Saved((x8.scale, x8.data) if x8 is not None and plan.quantizers.symmetric else (None, x))
    return y, saved_x if plan.grads.weight else NOT_SAVED, saved_weight if plan.grads.input else NOT_SAVED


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
        dx = combine_op(input_grad(grads.pop(0), weight, routing, call), routing.rows, None, plan.input_dtype)
    if not plan.grads.weight:
        return dx, None
    dy_t, (stats, tokens) = grads.pop(), x.tensors
    if stats is None:
        x_t = _to_sum_over(gathered(tokens, routing.tokens), plan.quantizers.input_t, plan)
    else:
        x_t = Quantized(gather_bytes_op(tokens, routing.tokens, True, dy_t.data), stats, Granularity.TENSOR)
    return dx, _weight_grad(dy_t, x_t, routing, call)


def last_forward(
    hidden: Producer, weight: Tensor, weights: Tensor, routing: Routing, call: GroupedCall
) -> tuple[Tensor, Quantized, Saved]:
    """y, `hidden` in FP8, and the weight for backward. `weights` are the slots', in float32."""
    quantizer = call.plan.quantizers.input
    if quantizer.per_tensor:
        data, scale = cast_hidden_op(*hidden)
        hidden8 = Quantized(data, scale, Granularity.ROW)
        if call.scales is not None and call.scales.amax_out is not None:
            record_rows_op(call.scales.amax_out, call.scales.rows, Role.INPUT, scale)
    else:
        hidden8 = quantizer.quantize(hidden, _PLAIN).matrix
    rows, saved_weight = _forward(hidden8, weight, routing, call)
    y = combine_op(rows, routing.rows, weights, call.plan.out_dtype)
    return y, hidden8, saved_weight if call.plan.grads.input else NOT_SAVED


def hidden_grad(dy: Tensor, weight: Saved, routing: Routing, call: GroupedCall) -> Tensor:
    """Without the rows' weights, so that its product with `hidden` is their gradient, even where they are zero."""
    dy8, _ = _by_rows(dy, call.plan.quantizers.grad, routing, call.grad_scales, Role.GRAD_OUTPUT)
    return input_grad(dy8, weight, routing, call)


def transposed_hidden(hidden: Tensor, call: GroupedCall, after: Tensor) -> Quantized:
    """From high precision, or from FP8 without its rows' scales."""
    if hidden.itemsize > 1:
        return _to_sum_over(Producer([hidden]), call.plan.quantizers.input_t, call.plan)
    ones = after.new_ones(4, dtype=torch.float32)
    return Quantized(transpose_op([hidden], hidden.shape[1], after), ones, Granularity.TENSOR)


def last_weight_grad(dy: Tensor, hidden_t: Quantized, factors: Tensor, routing: Routing, call: GroupedCall) -> Tensor:
    """`factors` are the rows' weights, times the inverse scales that `hidden_t` lacks."""
    weighted, plan = gathered(dy, routing.tokens, factors), call.plan
    dy_t = _to_sum_over(weighted, plan.quantizers.grad_t, plan, call.grad_scales, Role.WEIGHTED_GRAD)
    return _weight_grad(dy_t, hidden_t, routing, call)
