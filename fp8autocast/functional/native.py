"""Calls the C++ twin of linear.py, which launches the same kernels from one op. A small layer's time is the host's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..kernels.cast import ScaleAccess, record_op
from ..kernels.enums import Granularity, Role
from ..kernels.linear import backward_op, forward_and_record_op, forward_op
from ..kernels.producers import Producer
from ..kernels.quantized import Quantized
from .calls import Grads, LinearCall
from .plan import GradsNeeded, LinearPlan
from .saved import Recast, Saved
from .weights import CastEachCall


def _for_backward(x: Producer, data_t: Tensor, stats: Tensor, recast: bool) -> Quantized | Recast:
    return Recast(x, stats) if recast else Quantized(data_t, stats, Granularity.TENSOR)


def linear_forward(
    x: Producer, weights: Sequence[Tensor], biases: Sequence[Tensor | None], call: LinearCall, recast_input: bool
) -> tuple[list[Tensor], Saved]:
    plan, grads, recast_weight = call.plan, call.plan.grads, call.plan.key.recast_in_backward
    quantizer: Any = plan.quantizers.input
    table, amax_out, rows = call.scales  # type: ignore[misc]
    casts_weight, ready_stats, saved_weight = isinstance(call.weight, CastEachCall), None, None
    if not casts_weight:
        weight8, saved_weight = call.weight.quantize(weights, plan, call.scales)
        weights, ready_stats = [weight8.data], weight8.scale
    op = forward_and_record_op if amax_out is table else forward_op
    x_t, x_stats, weight_t, weight_stats, *outputs = op(
        *x, list(weights), ready_stats, [] if biases[0] is None else list(biases), plan.widths, table, rows,
        quantizer.policy, quantizer.target, grads.weight and not recast_input,
        casts_weight and grads.input and not recast_weight, plan.out_dtype, plan.quantizers.fast_accum.fprop,
    )  # fmt: skip
    if amax_out is not None and amax_out is not table:
        count = 2 if casts_weight else 1
        record_op(amax_out, rows, [Role.INPUT, Role.WEIGHT][:count], [x_stats, weight_stats][:count])
    if casts_weight and grads.input:
        saved_weight = _for_backward(Producer(list(weights)), weight_t, weight_stats, recast_weight)
    saved_input = _for_backward(x, x_t, x_stats, recast_input) if grads.weight else None
    return outputs[: len(plan.widths)], Saved(saved_input, saved_weight)


def can_run_backward(saved: Saved) -> bool:
    """Operands that are cast again are made one at a time, each just before its product, to keep the peak low."""
    return not isinstance(saved.input_t, Recast) and not isinstance(saved.weight_t, Recast)


def linear_backward(
    dys: Sequence[Tensor], saved: Saved, wanted: GradsNeeded, plan: LinearPlan, scales: ScaleAccess | None
) -> Grads:
    quantizer: Any = plan.quantizers.grad
    table, amax_out, rows = scales  # type: ignore[misc]
    x_t, weight_t = saved.input_t if wanted.weight else None, saved.weight_t if wanted.input else None
    want_dy_t, fast_accum = wanted.weight and x_t is None, plan.quantizers.fast_accum
    dx, dw, db, dy_t, dy_stats = backward_op(
        list(dys), wanted.bias, want_dy_t, *_data_and_stats(x_t), *_data_and_stats(weight_t), table, rows,
        amax_out is not None, quantizer.encoding, quantizer.policy, quantizer.target,
        plan.key.input_dtype, plan.key.weight_dtype, fast_accum.dgrad, fast_accum.wgrad,
    )  # fmt: skip
    return Grads(
        dx if wanted.input else None,
        None if x_t is None else dw,
        db if wanted.bias else None,
        Quantized(dy_t, dy_stats, Granularity.TENSOR) if want_dy_t else None,
    )


def _data_and_stats(operand: object) -> tuple[Tensor | None, Tensor | None]:
    return (operand.data, operand.scale) if isinstance(operand, Quantized) else (None, None)
