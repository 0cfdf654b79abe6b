"""Calls the C++ twin of linear.py, which launches the same kernels from one op. A small layer's time is the host's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..kernels.enums import ProducerKind
from ..kernels.gemm import accumulates_fast
from ..kernels.linear import backward_op, forward_op
from ..kernels.producers import Producer
from .plan import LinearCall, LinearPlan
from .saved import NOT_SAVED, Saved
from .weights import CastEachCall

__all__ = ["backward_arguments", "backward_op", "backward_settings", "linear_forward"]


def linear_forward(
    x: Producer, weights: Sequence[Tensor], biases: Sequence[Tensor | None], call: LinearCall, recast_input: bool
) -> tuple[Sequence[Tensor], Saved, Saved]:
    plan, source, (table, amax_out, rows), _ = call  # type: ignore[misc]
    (want_dx, want_dw, _), recast_weight = plan.grads, plan.recast_in_backward
    casts_weight, ready_stats, saved_input, saved_weight = isinstance(source, CastEachCall), None, NOT_SAVED, NOT_SAVED
    if not casts_weight:
        weight8, saved_weight = source.quantize(weights, plan, call.scales)
        weights, ready_stats = [weight8.data], weight8.scale
    quantizer: Any = plan.quantizers.input
    fast_accum = accumulates_fast(plan.quantizers.fast_accum.fprop, weights[0].shape[1])
    x_t, x_stats, weight_t, weight_stats, *outputs = forward_op(
        *x, weights, ready_stats, () if biases[0] is None else biases, table, rows, amax_out,
        want_dw and not recast_input, casts_weight and want_dx and not recast_weight, plan.widths,
        quantizer.policy, quantizer.target, plan.out_dtype, fast_accum,
    )  # fmt: skip
    if want_dw:
        saved_input = Saved((x_stats, *x.tensors), x.kind, x.variant) if recast_input else Saved((x_stats, x_t))
    if want_dx and casts_weight and recast_weight:
        saved_weight = Saved((weight_stats, *weights), ProducerKind.ROWS)
    elif want_dx and casts_weight:
        saved_weight = Saved((weight_stats, weight_t))
    return outputs[: len(plan.widths)], saved_input, saved_weight


def backward_arguments(
    x: Saved, weight: Saved, want_bias: bool, total: Tensor | None, plan: LinearPlan, scales: Any
) -> tuple[Any, ...]:
    """Those that both dense backward ops end with."""
    return *x, *weight, want_bias, total, scales.rows, scales.table, *backward_settings(plan, scales)


def backward_settings(plan: LinearPlan, scales: Any) -> tuple[Any, ...]:
    """The last arguments of every backward op, the experts' too."""
    quantizer: Any = plan.quantizers.grad
    _, fast_dgrad, fast_wgrad = plan.quantizers.fast_accum
    return (
        scales.amax_out is not None, quantizer.encoding, quantizer.policy, quantizer.target, fast_dgrad, fast_wgrad,
        plan.input_dtype, plan.weight_dtype,
    )  # fmt: skip
