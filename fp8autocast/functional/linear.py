"""A linear layer, or a stack of them on one input, as three FP8 products.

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
from ..kernels.producers import Producer, side_by_side
from ..kernels.quantized import CastOutputs, Quantized
from . import native
from .plan import LinearCall, LinearPlan
from .saved import Saved, quantize_and_save, save_for_backward


def linear_forward(
    x: Producer, parameters: Sequence[Any], call: LinearCall, ctx: Any = None
) -> tuple[Sequence[Tensor], Saved, Saved]:
    """The outputs, then the input and the weight for backward, which are also saved in `ctx` if there is one."""
    plan, count = call.plan, len(parameters) // 2
    weights, biases = parameters[:count], parameters[count:]
    if len(plan.widths) < count:
        biases = [_joined(biases, plan.out_features)]
    # An activation or a norm keeps its input for its own backward, so casting from that again holds nothing more.
    recast_input = x.kind == ProducerKind.ACTIVATION or (x.kind == ProducerKind.NORM and plan.recast_in_backward)
    if plan.native and not plan.checkpointed:  # a checkpoint may keep or skip each cast and product by itself
        outputs, input_t, weight_t = native.linear_forward(x, weights, biases, call, recast_input)
        if ctx is not None:
            save_for_backward(ctx, input_t, weight_t)
        return outputs, input_t, weight_t

    quantizers = plan.quantizers
    other = None if quantizers.symmetric else quantizers.input_t
    x8, input_t = quantize_and_save(
        x, quantizers.input, other, call.scales, Role.INPUT, plan.grads.weight, recast_input
    )
    weight8, weight_t = call.weight.quantize(weights, plan, call.scales)
    if ctx is not None:
        save_for_backward(ctx, input_t, weight_t, early=plan.checkpointed and plan.differentiable)
    # A product for each output, since slices of a shared one could not be changed in place, nor freed one by one.
    outputs, start = [], 0
    for width, bias in zip(plan.widths, biases, strict=True):
        part = weight8 if len(biases) == 1 else quantizers.weight.slice_rows(weight8, start, start + width)
        # y[tokens, out] = x[tokens, in] @ W[out, in].T
        outputs.append(gemm(x8, part, plan.out_dtype, quantizers.fast_accum.fprop, bias, plan.frozen))
        start += width
    return outputs, input_t, weight_t


def _joined(biases: Sequence[Tensor | None], widths: Sequence[int]) -> Tensor | None:
    present = [bias for bias in biases if bias is not None]
    if not present:
        return None
    return torch.cat([present[0].new_zeros(n) if one is None else one for one, n in zip(biases, widths, strict=True)])


def input_grad(dy: Quantized, weight: Saved, plan: LinearPlan, like: Tensor) -> Tensor:
    """dx[tokens, in] = dy[tokens, out] @ W.T[in, out].T, with the leading dimensions of `like`."""
    quantizers = plan.quantizers
    dx = gemm(dy, weight.transposed(quantizers.weight_t, dy.data), plan.input_dtype, quantizers.fast_accum.dgrad)
    return dx if like.dim() == 2 else dx.view(*like.shape[:-1], dx.shape[1])


def weight_grad(dy_t: Quantized, x: Saved, plan: LinearPlan, total: Tensor | None) -> Tensor | None:
    """dW[out, in] = dy.T[out, tokens] @ x.T[in, tokens].T. With `total`, it is added to that instead of returned."""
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
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """dx if `weight` was saved, dW if `x` was, and db; of the stack as a whole."""
    if plan.native:
        return native.backward_op(dys, *native.backward_arguments(x, weight, want_bias, total, plan, scales))

    quantizers, dy = plan.quantizers, side_by_side(dys)
    outputs = CastOutputs(len(weight.tensors) > 0, len(x.tensors) > 0 and quantizers.wgrad_in_fp8, want_bias)
    dy8, db, _ = quantizers.grad.quantize(dy, outputs, scales, Role.GRAD_OUTPUT)
    dx, dw = input_grad(dy8, weight, plan, dys[0]) if outputs.data else None, None
    if x.tensors:
        dy_t = (dy8 if quantizers.wgrad_in_fp8 else quantizers.grad_t.quantize(dy, outputs).matrix).t()
        del dy8  # memory peaks with the weight's gradient
        dw = weight_grad(dy_t, x, plan, total)
    return dx, dw, db if want_bias else None
