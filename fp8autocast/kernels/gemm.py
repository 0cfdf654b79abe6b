"""The GEMM of two quantised matrices, on any device."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..errors import FP8Warning, InputError
from ..formats import E5M2, widened
from ..torch_private.dynamo import run_while_tracing
from . import extension
from .enums import Granularity
from .library import define, in_place
from .quantized import Quantized, inverse_scales, mx_grid

FEW_TOKENS = 64
MAX_FAST_TERMS = 4096  # as kTermsAtOnce in csrc/kernels/api.h
_BLOCK_SCALED = Granularity.BLOCK_1X128, Granularity.BLOCK_128X128, Granularity.MX


def accumulates_fast(setting: bool | None, terms: int) -> bool:
    """None means where the sum is short. Fast accumulation truncates, so its error grows with the sum's length."""
    return terms <= MAX_FAST_TERMS if setting is None else setting


def _require_what_cublas_does(a: Tensor, b: Tensor) -> None:
    if a.shape[1] != b.shape[1] or a.shape[1] % 16 or b.shape[0] % 16:
        raise InputError(f"A GEMM takes [m, k] and [n, k], n and k padded to 16; got {a.shape} and {b.shape}.")
    if a.dtype == b.dtype == E5M2.dtype:
        raise InputError("FP8 hardware cannot multiply E5M2 by E5M2; make one operand E4M3.")


@functools.cache
def _say_emulated(device: torch.device, granularity: int) -> None:
    kind = "MXFP8" if granularity == Granularity.MX else "block-scaled"
    message = f"fp8autocast: the {kind} GEMM is emulated on {torch.cuda.get_device_name(device)}, "
    warnings.warn(message + "with the right numbers but slower than bf16.", FP8Warning, stacklevel=2)


def mx_in_bfloat16(matrix: Quantized) -> Tensor:
    """An MX matrix's values. bfloat16 has the bits and the range of any FP8 number times a power of two."""
    rows, cols = matrix.data.shape
    # Rows are padded to 16 columns, which is half a block.
    halves = mx_grid(matrix.scale, rows, cols)[:rows].bfloat16().repeat_interleave(2, 1)[:, : cols // 16, None]
    return matrix.data.bfloat16().reshape(rows, cols // 16, 16).mul_(halves).reshape(rows, cols)


def _gemm(*args: Any) -> Tensor:
    a, b, (bias, dtype, fast_accum) = Quantized(*args[:3]), Quantized(*args[3:6]), args[6:]
    _require_what_cublas_does(a.data, b.data)
    device, granularity = a.data.device, a.granularity
    on_fp8_gpu = extension.backend(device).name != extension.REFERENCE and a.data.numel() and b.data.numel()
    if on_fp8_gpu and granularity in _BLOCK_SCALED:
        _say_emulated(device, granularity)
    if on_fp8_gpu and granularity not in _BLOCK_SCALED:
        data, scales = (a.data.contiguous(), b.data.contiguous().t()), (inverse_scales(a), inverse_scales(b).t())
        if granularity == Granularity.TENSOR or dtype == torch.bfloat16:
            return torch._scaled_mm(*data, *scales, bias, out_dtype=dtype, use_fast_accum=fast_accum)
        # torch's GEMM with row scales writes only bfloat16, so they are applied after one without.
        one = a.scale.new_ones(())
        out = torch._scaled_mm(*data, one, one, out_dtype=torch.float32, use_fast_accum=fast_accum)
        out.mul_(scales[0]).mul_(scales[1])
    elif on_fp8_gpu and granularity == b.granularity == Granularity.MX:
        out = torch.mm(mx_in_bfloat16(a), mx_in_bfloat16(b).t(), torch.float32)
    else:
        out = widened(a.data).mul_(inverse_scales(a)) @ widened(b.data).mul_(inverse_scales(b)).t()
    return (out if bias is None else out + bias.float()).to(dtype)


def _fake_gemm(a: Tensor, a_scale: Tensor, a_granularity: int, b: Tensor, *rest: Any) -> Tensor:
    *_, dtype, _fast_accum = rest
    return a.new_empty(a.shape[0], b.shape[0], dtype=dtype)


def gemm_flops(a: torch.Size, a_scale: torch.Size, a_granularity: int, b: torch.Size, *_: object, **__: object) -> int:
    """For torch's FlopCounterMode, which passes shapes in place of tensors."""
    return 2 * a[0] * a[1] * b[0]


_OPERANDS = "Tensor a, Tensor a_scale, int a_granularity, Tensor b, Tensor b_scale, int b_granularity"
GEMM_ARGUMENTS = f"{_OPERANDS}, Tensor? bias, ScalarType dtype, bool fast_accum"
gemm_op = define(f"gemm({GEMM_ARGUMENTS}) -> Tensor", _gemm, _fake_gemm)
# For row scales. cuBLASLt has narrow tiles only without them, so they are applied afterwards.
gemm_few_tokens_op = define(f"gemm_few_tokens({GEMM_ARGUMENTS}) -> Tensor", _gemm, _fake_gemm)
# Serves the granularities that cuBLASLt lacks on the device.
portable_gemm_op = define(f"portable_gemm({GEMM_ARGUMENTS}) -> Tensor", _gemm, _fake_gemm, has_kernel=False)


def _add_gemm(total: Tensor, *args: Any) -> None:
    *operands, fast_accum = args
    total += _gemm(*operands, None, total.dtype, fast_accum)


def add_gemm_flops(total: torch.Size, a: torch.Size, *_: object, **__: object) -> int:
    return 2 * total.numel() * a[1]


add_gemm_op = define(f"add_gemm(Tensor(a!) total, {_OPERANDS}, bool fast_accum) -> ()", _add_gemm, in_place)


@run_while_tracing
def _gemm_op_takes(granularity: int, device: torch.device) -> bool:
    """One scale on any device; otherwise what cuBLASLt has there."""
    if granularity == Granularity.TENSOR:
        return True
    if not extension.serves(device):
        return False
    major, _ = torch.cuda.get_device_capability(device)
    return major >= 10 if granularity == Granularity.MX else major == 9


def _is_ragged(a: Quantized, b: Quantized) -> bool:
    return b.data.shape[0] % 16 != 0 or (a.granularity in _BLOCK_SCALED and a.data.shape[0] % 16 != 0)


def _pad_rows(matrix: Quantized, extra: int) -> Quantized:
    data, scale = matrix.data, matrix.scale
    if matrix.granularity in (Granularity.ROW, Granularity.BLOCK_1X128):
        scale = F.pad(scale, (0, extra), value=1.0)
    return Quantized(F.pad(data.view(torch.uint8), (0, 0, 0, extra)).view(data.dtype), scale, matrix.granularity)


def _per_row(matrix: Quantized) -> Quantized:
    if matrix.granularity != Granularity.TENSOR:
        return matrix
    return Quantized(matrix.data, matrix.scale.flatten()[:1].repeat(matrix.data.shape[0]), Granularity.ROW)


def gemm(
    a: Quantized,
    b: Quantized,
    dtype: torch.dtype,
    fast_accum: bool | None = False,
    bias: Tensor | None = None,
    decoding: bool = False,
) -> Tensor:
    """`a[m, k] @ b[n, k].T + bias`, padded and cut back where the hardware needs it."""
    m, n, granularity = a.data.shape[0], b.data.shape[0], a.granularity
    by_default, fast_accum = fast_accum is None, accumulates_fast(fast_accum, a.data.shape[1])
    if granularity == Granularity.NONE:
        return (a.data @ b.data.t().to(a.data.dtype)).to(dtype)
    if granularity == Granularity.ROW or b.granularity == Granularity.ROW:
        a, b, granularity = _per_row(a), _per_row(b), Granularity.ROW
        if decoding and m <= FEW_TOKENS:
            return gemm_few_tokens_op(*a[:3], *b[:3], bias if bias is None else bias.to(dtype), dtype, fast_accum)
    in_blocks, ragged = granularity in _BLOCK_SCALED, _is_ragged(a, b)
    if ragged:
        a, b = _pad_rows(a, -m % 16) if in_blocks else a, _pad_rows(b, -n % 16)
    inside = None
    if bias is not None and not ragged and not in_blocks and dtype != torch.float32:
        inside, bias = bias.to(dtype), None
    op = gemm_op if _gemm_op_takes(granularity, a.data.device) else portable_gemm_op
    # With row scales and a bias, cuBLASLt's precise kernel is an eighth slower. So the extension takes a long sum in
    # short parts, each with fast accumulation.
    sums_in_parts = granularity == Granularity.ROW and inside is not None and op is gemm_op
    fast_accum = fast_accum or (by_default and sums_in_parts)
    out = op(a.data, a.scale, granularity, b.data, b.scale, b.granularity, inside, dtype, fast_accum and not in_blocks)
    if ragged:
        out = out[:m, :n].clone(memory_format=torch.contiguous_format)
    # Not in place: Dynamo 2.11 gives zero gradients to an autograd function whose output aliases an intermediate.
    return out if bias is None else out + bias.to(dtype)


def add_gemm(total: Tensor, a: Quantized, b: Quantized, fast_accum: bool = False) -> None:
    """`total += a[m, k] @ b[n, k].T`, within the GEMM where the hardware can."""
    if a.granularity == Granularity.ROW or b.granularity == Granularity.ROW:
        a, b = _per_row(a), _per_row(b)
    if _is_ragged(a, b) or not _gemm_op_takes(a.granularity, a.data.device):
        total += gemm(a, b, total.dtype, fast_accum)
    else:
        add_gemm_op(total, *a[:3], *b[:3], fast_accum and a.granularity not in _BLOCK_SCALED)
