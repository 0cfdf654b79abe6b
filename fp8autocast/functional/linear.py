"""A linear layer, or a stack of them on one input, as three FP8 products.

The hardware computes a[m, k] @ b[n, k].T, with the summed dimension k contiguous in both operands. So forward needs
x and W as they are, and backward needs both transposed.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.cast import ScaleAccess
from ..kernels.enums import ProducerKind, Role
from ..kernels.gemm import gemm
from ..kernels.producers import Producer, side_by_side
from ..kernels.quantized import CastOutputs, CastResult, Quantized
from . import native
from .calls import Grads, LinearCall
from .plan import GradsNeeded, LinearPlan
from .saved import Recast, Saved, quantize_and_save, restored


def linear_forward(
    x: Producer, weights: Sequence[Tensor], biases: Sequence[Tensor | None], call: LinearCall
) -> tuple[list[Tensor], Saved]:
    plan, quantizers = call.plan, call.plan.quantizers
    if plan.key.one_output:
        biases = [_joined(biases, plan.key.out_features)]
    # An activation or a norm keeps its input for its own backward, so casting from that again holds nothing more.
    recast_input = x.kind == ProducerKind.ACTIVATION or (x.kind == ProducerKind.NORM and plan.key.recast_in_backward)
    if plan.native:
        return native.linear_forward(x, weights, biases, call, recast_input)

    other = None if quantizers.symmetric else quantizers.input_t
    x8, input_t = quantize_and_save(
        x, quantizers.input, other, call.scales, Role.INPUT, plan.grads.weight, recast_input
    )
    weight8, weight_t = call.weight.quantize(weights, plan, call.scales)
    # A product for each output, since slices of a shared one could not be changed in place, nor freed one by one.
    outputs, start = [], 0
    for width, bias in zip(plan.widths, biases, strict=True):
        part = weight8 if len(biases) == 1 else quantizers.weight.slice_rows(weight8, start, start + width)
        # y[tokens, out] = x[tokens, in] @ W[out, in].T
        outputs.append(gemm(x8, part, plan.out_dtype, quantizers.fast_accum.fprop, bias, plan.key.decoding))
        start += width
    return outputs, Saved(input_t, weight_t)


def _joined(biases: Sequence[Tensor | None], widths: Sequence[int]) -> Tensor | None:
    present = [bias for bias in biases if bias is not None]
    if not present or len(biases) == 1:
        return biases[0]
    return torch.cat([present[0].new_zeros(n) if one is None else one for one, n in zip(biases, widths, strict=True)])


def quantize_grad(dy: Producer, outputs: CastOutputs, plan: LinearPlan, scales: ScaleAccess | None) -> CastResult:
    return plan.quantizers.grad.quantize(dy, outputs, scales, Role.GRAD_OUTPUT)


def input_grad(dy: Quantized, weight_t: Quantized | Recast | None, plan: LinearPlan, like: Tensor) -> Tensor:
    """dx[tokens, in] = dy[tokens, out] @ W.T[in, out].T, with the leading dimensions of `like`."""
    quantizers = plan.quantizers
    dx = gemm(dy, restored(weight_t, quantizers.weight_t, dy.data), plan.key.input_dtype, quantizers.fast_accum.dgrad)
    return dx if like.dim() == 2 else dx.view(*like.shape[:-1], dx.shape[1])


def weight_grad(dy_t: Quantized, x_t: Quantized | Recast | None, plan: LinearPlan) -> Tensor:
    """dW[out, in] = dy.T[out, tokens] @ x.T[in, tokens].T"""
    quantizers = plan.quantizers
    return gemm(dy_t, restored(x_t, quantizers.input_t, dy_t.data), plan.key.weight_dtype, quantizers.fast_accum.wgrad)


def linear_backward(
    dys: Sequence[Tensor], saved: Saved, wanted: GradsNeeded, plan: LinearPlan, scales: ScaleAccess | None
) -> Grads:
    """Of the stack as a whole. If `saved` has no input, the caller computes the weight's gradient, from `dy_t`."""
    if plan.native and native.can_run_backward(saved):
        return native.linear_backward(dys, saved, wanted, plan, scales)

    quantizers, dy = plan.quantizers, side_by_side(dys)
    outputs = CastOutputs(wanted.input, wanted.weight and quantizers.wgrad_in_fp8, wanted.bias)
    dy8, db, _ = quantize_grad(dy, outputs, plan, scales)
    dx = input_grad(dy8, saved.weight_t, plan, dys[0]) if wanted.input else None
    dy_t = dw = None
    if wanted.weight:
        dy_t = (dy8 if quantizers.wgrad_in_fp8 else quantizers.grad_t.quantize(dy, outputs).matrix).t()
        del dy8  # memory peaks with the weight's gradient
        dw = None if saved.input_t is None else weight_grad(dy_t, saved.input_t, plan)
    return Grads(dx, dw, db if wanted.bias else None, dy_t)
