"""GEMMs and sums of Float8Tensors. Their results are plain tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..formats import E5M2
from ..kernels.enums import Granularity
from ..kernels.gemm import gemm
from ..kernels.quantized import Quantized
from .casts import padded
from .float8 import Float8Tensor, dense
from .table import implements, unsupported

aten = torch.ops.aten


def _operand(op: Any, x: Float8Tensor, summed: int) -> Quantized:
    data = padded(x.fp8_data if summed == 1 else x.fp8_data.t())
    if x.axis is None:
        return Quantized(data, x.scale_inv.reshape(1), Granularity.TENSOR)
    if x.axis != summed:
        side = "left" if summed == 1 else "right"
        reason = f"the {side} operand's scale changes along the summed dimension"
        raise unsupported(op, reason, f"quantise it with axis={summed - 2} or axis=None, or call .dequantize()")
    return Quantized(data, x.scale_inv.flatten().contiguous(), Granularity.ROW)


def _gemm(op: Any, a: Tensor, b: Tensor, dtype: torch.dtype | None = None, bias: Tensor | None = None) -> Tensor:
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        raise InputError(f"{op} cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}; pass [m, k] and [k, n].")
    if a.device != b.device:
        raise InputError(f"{op} got operands on {a.device} and {b.device}; move them to one device.")
    dtype = dtype or torch.promote_types(a.dtype, b.dtype)
    if not (isinstance(a, Float8Tensor) and isinstance(b, Float8Tensor)):
        a, b = dense(a, dtype).to(dtype), dense(b, dtype).to(dtype)
        return a @ b if bias is None else torch.addmm(bias.to(dtype), a, b)
    if a.fp8_data.dtype == b.fp8_data.dtype == E5M2.dtype:
        raise unsupported(op, "FP8 hardware cannot multiply E5M2 by E5M2", "make one operand E4M3")
    return gemm(_operand(op, a, 1), _operand(op, b, 0), dtype, a.fast_accum and b.fast_accum, bias)


@implements(aten.mm.default, aten.mm.dtype)
def _mm(op: Any, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    return _gemm(op, a, b, out_dtype)


@implements(aten.addmm.default, aten.addmm.dtype)
def _addmm(
    op: Any, bias: Tensor, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    bias = dense(bias)
    if alpha == 1 and beta == 1 and bias.shape == b.shape[1:]:
        return _gemm(op, a, b, out_dtype, bias)
    product = _gemm(op, a, b, torch.float32).mul_(alpha)
    bias = bias.expand_as(product)
    # As in torch, a zero beta also hides any NaN in the bias.
    total = product if beta == 0 else product.add_(bias, alpha=beta)
    return total.to(out_dtype or torch.promote_types(a.dtype, b.dtype))


@implements(aten.bmm.default)
def _bmm(op: Any, a: Tensor, b: Tensor) -> Tensor:
    if a.dim() != 3 or b.dim() != 3 or a.shape[0] != b.shape[0]:
        raise InputError(f"{op} cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}; pass equal batches.")
    if not a.shape[0]:
        return op(dense(a), dense(b))
    return torch.stack([_gemm(op, a[index], b[index]) for index in range(a.shape[0])])


@implements(aten.mv.default, aten.dot.default)
def _with_vector(op: Any, a: Tensor, b: Tensor) -> Tensor:
    return _gemm(op, a if a.dim() == 2 else a.unsqueeze(0), b.unsqueeze(1)).reshape(a.shape[:-1])


@implements(aten.sum.default, aten.sum.dim_IntList)
def _sum(op: Any, x: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Tensor:
    return op(dense(x, torch.float32), *args, dtype=dtype).to(dtype or x.dtype)
