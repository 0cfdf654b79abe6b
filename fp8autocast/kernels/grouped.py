"""The GEMMs of all experts at once, over rows that are laid out as routing.py says."""

from __future__ import annotations

import functools
import itertools
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import FP8Warning, StateError
from ..hardware import is_capturing
from ..torch_private.dynamo import run_while_tracing
from . import extension
from .enums import TILE, Granularity, Stacking, Stat
from .gemm import accumulates_fast, gemm
from .library import define
from .quantized import Quantized, inverse_scales
from .routing import Routing


class GroupedGemm(NamedTuple):
    """The arguments of grouped_gemm."""

    a: Tensor
    a_scale: Tensor
    a_granularity: int
    b: Tensor
    b_scale: Tensor
    b_granularity: int
    experts: Tensor
    starts: Tensor
    stacking: int
    dtype: torch.dtype
    fast_accum: bool

    def result_shape(self) -> tuple[int, ...]:
        m, n, count = self.a.shape[0], self.b.shape[0], self.starts.shape[0] - 1
        if self.stacking == Stacking.SUMMED_ROWS:
            return count, m, n
        return (m, n // count) if self.stacking == Stacking.B_BY_ROWS else (m, n)


@functools.cache
def why_one_by_one(device: torch.device) -> str | None:
    """Why the device multiplies one expert at a time, if it does."""
    if not extension.serves(device):
        return "the CUDA extension does not serve it"
    is_built = torch.cuda.get_device_capability(device) == (9, 0) and 90 in (extension.build_facts() or {})["archs"]
    return None if is_built else "the grouped kernel is for Hopper GPUs"


@run_while_tracing
def has_kernel(device: torch.device) -> bool:
    return why_one_by_one(device) is None


@functools.cache
def _say_one_by_one(reason: str) -> None:
    message = f"fp8autocast: experts are multiplied one by one, which is slow, since {reason}."
    warnings.warn(f"{message} skip=['experts'] leaves them in high precision.", FP8Warning, stacklevel=2)


def _sliceable(matrix: Quantized, on_gpu: bool) -> Quantized:
    """Blocks are multiplied as their values. bfloat16 holds those exactly if their scales are powers of two."""
    if matrix.granularity == Granularity.TENSOR:  # see `grouped_gemm`
        return matrix._replace(scale=matrix.scale[Stat.SCALE : Stat.SCALE + 1].reciprocal())
    if matrix.granularity in (Granularity.ROW, Granularity.NONE):
        return matrix
    values = matrix.data.float() * inverse_scales(matrix)
    return Quantized(values.bfloat16() if on_gpu else values, matrix.scale, Granularity.NONE)


def _part(matrix: Quantized, rows: slice, cols: slice) -> Quantized:
    scale = matrix.scale[rows].clone() if matrix.granularity == Granularity.ROW else matrix.scale
    return Quantized(matrix.data[rows, cols], scale, matrix.granularity)


def _one_by_one(call: GroupedGemm) -> Tensor:
    a, b = (_sliceable(Quantized(*fields), call.a.is_cuda) for fields in (call[:3], call[3:6]))
    out, everything = call.a.new_zeros(call.result_shape(), dtype=call.dtype), slice(None)
    n, k = out.shape[-1], call.a.shape[1]
    for expert, (first, end) in enumerate(itertools.pairwise(call.starts.tolist())):
        rows = slice(first * TILE, end * TILE)
        if first == end:
            continue
        if call.stacking == Stacking.SUMMED_ROWS:
            into, left, right = out[expert], _part(a, everything, rows), _part(b, everything, rows)
        else:
            by_rows = slice(expert * n, expert * n + n), everything
            by_columns = everything, slice(expert * k, expert * k + k)
            into, left = out[rows], _part(a, rows, everything)
            right = _part(b, *(by_rows if call.stacking == Stacking.B_BY_ROWS else by_columns))
        into.copy_(gemm(left, right, call.dtype, call.fast_accum))
    return out


def _grouped_gemm(*args: Any) -> Tensor:
    call = GroupedGemm(*args)
    reason = why_one_by_one(call.a.device) or "the grouped kernel does not have this recipe's GEMM"
    if call.a.is_cuda and is_capturing():
        raise StateError(f"A CUDA graph cannot capture these experts, since {reason}; convert with skip=['experts'].")
    if call.a.is_cuda:
        _say_one_by_one(reason)
    return _one_by_one(call)


def grouped_flops(a: torch.Size, a_scale: object, granularity: int, b: torch.Size, *rest: Any, **_: object) -> int:
    """With all the padding that a routing could need."""
    *_others, starts, stacking, _dtype, _fast_accum = rest
    return 2 * a[0] * a[1] * b[0] // (starts[0] - 1 if stacking == Stacking.B_BY_ROWS else 1)


def _fake_grouped_gemm(*args: Any) -> Tensor:
    call = GroupedGemm(*args)
    return call.a.new_empty(call.result_shape(), dtype=call.dtype)


_GROUPED_GEMM = (
    "(Tensor a, Tensor a_scale, int a_granularity, Tensor b, Tensor b_scale, int b_granularity,"
    " Tensor experts, Tensor starts, int stacking, ScalarType dtype, bool fast_accum) -> Tensor"
)
grouped_gemm_op = define(f"grouped_gemm{_GROUPED_GEMM}", _grouped_gemm, _fake_grouped_gemm)
# Serves the devices and the granularities that the kernel does not.
one_by_one_op = define(f"gemm_one_by_one{_GROUPED_GEMM}", _grouped_gemm, _fake_grouped_gemm, has_kernel=False)


def grouped_gemm(
    a: Quantized, b: Quantized, routing: Routing, stacking: int, dtype: torch.dtype, fast_accum: bool | None
) -> Tensor:
    """Rows of no expert, and the sum of an expert without rows, come out as zeros. Widths are multiples of 16.

    A cast's inverse scale is NaN if any value was. This inverts the scale itself, so that such a token spoils no other.
    """
    op = grouped_gemm_op if a.granularity < Granularity.MX and has_kernel(a.data.device) else one_by_one_op
    return op(
        *a[:3], *b[:3], routing.experts, routing.starts, stacking, dtype, accumulates_fast(fast_accum, a.data.shape[1])
    )
