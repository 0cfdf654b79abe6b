"""A linear layer, or a stack of them on one input, as three FP8 GEMMs.

The hardware computes a[m, k] @ b[n, k].T, with the summed dimension k contiguous in both operands. So forward needs
x and W as they are, and backward needs both transposed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.cast import ScaleAccess
from ..kernels.enums import ProducerKind, Role
from ..kernels.gemm import add_gemm, gemm
from ..kernels.low_rank import gemm_with_terms
from ..kernels.producers import Producer, side_by_side
from ..kernels.quantized import CastOutputs, Quantized
from ..torch_private import shaped_like
from . import adapters
from .plan import LinearCall, LinearPlan
from .saved import NOT_SAVED, Saved, quantize_and_save, save_for_backward


def linear_forward(
    x: Producer, parameters: Sequence[Any], call: LinearCall, ctx: Any = None
) -> tuple[Sequence[Tensor], Saved, Saved, Saved]:
    """The outputs; then the input, the weight and any adapters for backward, also saved in `ctx` if there is one."""
    plan, count = call.plan, len(call.plan.out_features)
    weights, biases = parameters[:count], parameters[count : 2 * count]
    if len(plan.widths) < count:
        biases = [_joined(biases, plan.out_features)]
    elif len(plan.widths) > count:
        biases = [None] * len(plan.widths) if biases[0] is None else biases[0].split_with_sizes(plan.widths)
    # An activation or a norm keeps its input for its own backward, so casting from that again holds nothing more.
    recast_input = x.kind == ProducerKind.ACTIVATION or (x.kind == ProducerKind.NORM and plan.recast_in_backward)
    quantizers = plan.quantizers
    x8, input_t = quantize_and_save(x, Role.INPUT, quantizers, call.scales, plan.grads.weight, recast_input)
    weight8, weight_t = call.weight.quantize(weights, plan, call.scales)
    low_rank = adapters.forward(x8, parameters[2 * count :], plan) if plan.adapters else NOT_SAVED
    if ctx is not None:
        save_for_backward(ctx, input_t, weight_t, low_rank, early=plan.checkpointed and plan.differentiable)
    # One GEMM for each output, since slices of a shared one could not be changed in place, nor freed one by one.
    outputs, start = [], 0
    for width, bias in zip(plan.widths, biases, strict=True):
        part = weight8 if len(biases) == 1 else quantizers.weight.slice_rows(weight8, start, start + width)
        # y[tokens, out] = x[tokens, in] @ W[out, in].T
        operands = x8, part, plan.out_dtype, quantizers.fast_accum.fprop, bias
        terms = adapters.output_terms(low_rank, plan, start, start + width) if plan.adapters else ()
        outputs.append(gemm_with_terms(*operands, terms) if terms else gemm(*operands, plan.frozen))
        start += width
    return outputs, input_t, weight_t, low_rank


def _joined(biases: Sequence[Tensor | None], widths: Sequence[int]) -> Tensor | None:
    present = [bias for bias in biases if bias is not None]
    if not present:
        return None
    return torch.cat(
        [present[0].new_zeros(n) if bias is None else bias for bias, n in zip(biases, widths, strict=True)]
    )


def grad_outputs(plan: LinearPlan, want_dx: bool, want_dw: bool, want_bias: bool) -> CastOutputs:
    """What the cast of dy must write."""
    if plan.adapters:
        return CastOutputs(want_dx or want_dw, False, want_bias)
    return CastOutputs(want_dx, want_dw and plan.wgrad_in_fp8, want_bias)


def for_weight_grad(dy: Quantized, low_rank: Saved, plan: LinearPlan, want_dw: bool) -> Any:
    """All of dy that must outlive the input's gradient: its transpose, or what the adapters make of it."""
    if plan.adapters:
        return adapters.backward(dy, low_rank, plan, want_dw) if dy.data is not None else None
    return dy.t() if want_dw else None


def input_grad(dy: Quantized, weight: Saved, plan: LinearPlan, like: Tensor, dy_t: Any = None) -> Tensor:
    """dx[tokens, in] = dy[tokens, out] @ W.T[in, out].T, with the leading dimensions of `like`."""
    quantizers = plan.quantizers
    operands = dy, weight.transposed(quantizers.weight_t, dy.data), plan.input_dtype, quantizers.fast_accum.dgrad
    dx = gemm_with_terms(*operands, None, dy_t.terms) if plan.adapters else gemm(*operands)
    return shaped_like(dx, like)


def weight_grad(dy_t: Any, x: Saved, plan: LinearPlan, total: Tensor | None) -> Any:
    """dW[out, in] = dy.T[out, tokens] @ x.T[in, tokens].T. With `total`, it is added to that instead of returned."""
    if plan.adapters:
        return adapters.parameter_grads(dy_t, x, plan)
    x_t, fast_accum = x.transposed(plan.quantizers.input_t, dy_t.data), plan.quantizers.fast_accum.wgrad
    if total is None:
        return gemm(dy_t, x_t, plan.weight_dtype, fast_accum)
    add_gemm(total, dy_t, x_t, fast_accum)
    return None


def linear_backward(
    dys: Sequence[Tensor],
    x: Saved,
    weight: Saved,
    want_bias: bool,
    total: Tensor | None,
    plan: LinearPlan,
    scales: ScaleAccess | None,
    low_rank: Saved = NOT_SAVED,
) -> tuple[Tensor | None, Any, Tensor | None]:
    """dx if `weight` was saved, dW if `x` was, and db; of the stack as a whole."""
    quantizers, dy = plan.quantizers, side_by_side(dys)
    want_dx, want_dw = len(weight.tensors) > 0, len(x.tensors) > 0
    outputs = grad_outputs(plan, want_dx, want_dw, want_bias)
    dy8, db, _ = quantizers.grad.quantize(dy, outputs, scales, Role.GRAD_OUTPUT)
    in_own_cast = want_dw and not plan.wgrad_in_fp8
    dy_t = for_weight_grad(
        quantizers.grad_t.quantize(dy, outputs).matrix if in_own_cast else dy8, low_rank, plan, want_dw
    )
    dx = input_grad(dy8, weight, plan, dys[0], dy_t) if want_dx else None
    del dy8  # memory peaks with the weight's gradient
    return dx, weight_grad(dy_t, x, plan, total) if want_dw else None, db if want_bias else None
