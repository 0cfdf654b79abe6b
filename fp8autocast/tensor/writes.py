"""Ops that put new values into a Float8Tensor. Each refits the scales on the device, so that nothing is clipped."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats import encode, inverse_for, scale_for
from .float8 import Float8Tensor, dense, encoding_of, quantized, scale_shape
from .table import implements, unsupported
from .views import has_scales_along

aten = torch.ops.aten


def amax_of(values: Tensor, axis: int | None) -> Tensor:
    if not values.numel():
        return values.new_zeros(scale_shape(values.shape, axis))
    return values.abs().amax() if axis is None else values.abs().amax(axis, keepdim=True)


def refit(values: Tensor, amax: Tensor, old_inverse: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Moves the scale by a power of two only, which keeps values that had the old one exact unless they underflow."""
    encoding = encoding_of(dtype)
    mantissa = (old_inverse.view(torch.int32) & 0x007FFFFF | 0x3F800000).view(torch.float32)
    # A little over the maximum, so that a value which was the maximum still fits after two float32 roundings.
    power = scale_for(amax / mantissa, encoding.max * (1 + 2**-10), pow2=True)
    return encode(values / mantissa, power, encoding), inverse_for(amax, power) * mantissa


def _require_writable(op: Any, x: Float8Tensor) -> None:
    if x._read_only or x._agreed_in:
        reason = "this is part of a tensor, and new values would change the scale of the rest"
        raise unsupported(op, reason, "write to the whole tensor, with index_put_ or copy_")


def _overwrite(x: Float8Tensor, data: Tensor, scale_inv: Tensor, non_blocking: bool = False) -> Tensor:
    x.fp8_data.copy_(data, non_blocking)
    x.scale_inv.copy_(scale_inv, non_blocking)
    return x


@implements(aten.copy_.default)
def _copy(op: Any, x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(x, Float8Tensor):
        return op(x, dense(source), non_blocking)
    _require_writable(op, x)
    form = x.shape, x.axis, x.fp8_data.dtype
    if isinstance(source, Float8Tensor) and (source.shape, source.axis, source.fp8_data.dtype) == form:
        return _overwrite(x, source.fp8_data, source.scale_inv, non_blocking)
    values = dense(source).to(x.device, torch.float32).expand(x.shape)
    return _overwrite(x, *quantized(values, encoding_of(x.fp8_data.dtype), x.axis))


@implements(aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default)
def _fill(op: Any, x: Tensor, value: Any = 0) -> Tensor:
    if not isinstance(x, Float8Tensor):
        return op(x, dense(value))
    _require_writable(op, x)
    scalar = x.scale_inv.new_empty(()).fill_(dense(value))
    return _overwrite(x, *quantized(scalar, encoding_of(x.fp8_data.dtype), None))


@implements(aten.index_put_.default)
def _index_put(op: Any, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Tensor:
    if not isinstance(x, Float8Tensor):
        return op(x, indices, dense(values), accumulate)
    _require_writable(op, x)
    whole = op(dense(x, torch.float32), indices, dense(values, torch.float32).float(), accumulate)
    return _overwrite(x, *refit(whole, amax_of(whole, x.axis), x.scale_inv, x.fp8_data.dtype))


@implements(aten.cat.default)
def _cat(op: Any, parts: Sequence[Any], dim: int = 0) -> Tensor:
    forms = {(part.dtype, part.fp8_data.dtype, part.axis) if isinstance(part, Float8Tensor) else None for part in parts}
    if len(forms) > 1:
        raise unsupported(op, "its parts are not all Float8Tensors of one dtype, FP8 type and axis")
    first = parts[0]
    if has_scales_along(first, dim):
        scale_inv = op([part.scale_inv for part in parts], dim)
    elif all(part.scale_inv is first.scale_inv for part in parts):
        scale_inv = first.scale_inv.clone()
    else:
        whole = op([dense(part, torch.float32) for part in parts], dim)
        coarsest = torch.stack([part.scale_inv for part in parts]).amax(0)
        fitted = refit(whole, amax_of(whole, first.axis), coarsest, first.fp8_data.dtype)
        return first._with(*fitted, _read_only=False, _agreed_in="")
    data = op([part.fp8_data.view(torch.uint8) for part in parts], dim).view(first.fp8_data.dtype)
    return first._with(data, scale_inv, _read_only=False)
