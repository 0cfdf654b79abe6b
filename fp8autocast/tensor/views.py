"""Ops that rearrange a Float8Tensor. The scales go through the same op as the values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats import HIGH_PRECISION
from .float8 import Float8Tensor, scale_shape
from .table import implements, unsupported

aten = torch.ops.aten


def on_bytes(function: Callable[..., Tensor], data: Tensor, *args: Any) -> Tensor:
    """For the kernels, gloo's among them, that refuse FP8 types."""
    return function(data.view(torch.uint8), *args).view(data.dtype)


@implements(aten.detach.default, aten.alias.default)
def _alias(op: Any, x: Float8Tensor) -> Tensor:
    return x._with(op(x.fp8_data), op(x.scale_inv))


@implements(aten.clone.default)
def _clone(op: Any, x: Float8Tensor, memory_format: Any = None) -> Tensor:
    scale_inv = op(x.scale_inv, memory_format=None if x.axis is None else memory_format)
    return x._with(op(x.fp8_data, memory_format=memory_format), scale_inv, _read_only=False)


@implements(aten._to_copy.default)
def _to_copy(op: Any, x: Float8Tensor, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    if dtype is not None and dtype not in HIGH_PRECISION:
        raise unsupported(op, f"it stands for bfloat16, float16 or float32, not {dtype}")
    scale_inv = op(x.scale_inv, **(options | {"memory_format": None} if x.axis is None else options))
    return x._with(op(x.fp8_data, **options), scale_inv, dtype=dtype or x.dtype, _read_only=False)


@implements(aten.is_same_size.default)
def _is_same_size(op: Any, a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape


def _reshaped(op: Any, x: Float8Tensor, data: Tensor) -> Tensor:
    if x.axis is None:
        return x._with(data, x.scale_inv)
    from_end = x.dim() - x.axis
    before, after = math.prod(x.shape[: x.axis]), math.prod(x.shape[x.axis + 1 :])
    # Next to dimensions of size 1 several places fit; GEMMs count the axis from the end.
    for axis in sorted(range(data.dim()), key=lambda at: abs(data.dim() - at - from_end)):
        found = math.prod(data.shape[:axis]), data.shape[axis], math.prod(data.shape[axis + 1 :])
        if found == (before, x.shape[x.axis], after):
            return x._with(data, x.scale_inv.view(scale_shape(data.shape, axis)), axis=axis)
    shapes = f"{tuple(x.shape)} to {tuple(data.shape)}"
    raise unsupported(op, f"going from {shapes} does not keep dimension {x.axis}, along which values share a scale")


@implements(aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)
@implements(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _view(op: Any, x: Float8Tensor, *args: Any) -> Tensor:
    return _reshaped(op, x, op(x.fp8_data, *args))


@implements(aten.unsqueeze.default)
def _unsqueeze(op: Any, x: Float8Tensor, dim: int) -> Tensor:
    data = op(x.fp8_data, dim)
    if x.axis is None:
        return x._with(data, x.scale_inv)
    return x._with(data, op(x.scale_inv, dim), axis=x.axis + (dim % data.dim() <= x.axis))


@implements(aten.permute.default)
def _permute(op: Any, x: Float8Tensor, dims: list[int]) -> Tensor:
    data = x.fp8_data.permute(dims)
    if x.axis is None:
        return x._with(data, x.scale_inv)
    return x._with(data, x.scale_inv.permute(dims), axis=[dim % x.dim() for dim in dims].index(x.axis))


@implements(aten.transpose.int, aten.t.default)
def _transpose(op: Any, x: Float8Tensor, *dims: int) -> Tensor:
    data = op(x.fp8_data, *dims)
    if x.axis is None:
        return x._with(data, x.scale_inv)
    first, second = (dim % x.dim() for dim in dims or (0, -1))
    return x._with(data, op(x.scale_inv, *dims), axis={first: second, second: first}.get(x.axis, x.axis))


@implements(aten.expand.default)
def _expand(op: Any, x: Float8Tensor, size: Sequence[int], implicit: bool = False) -> Tensor:
    data = op(x.fp8_data, size)
    axis = None if x.axis is None else x.axis + data.dim() - x.dim()
    read_only = x._read_only or bool(data.numel() != x.numel())
    return x._with(data, op(x.scale_inv, scale_shape(data.shape, axis)), axis=axis, _read_only=read_only)


@implements(aten.as_strided.default)
def _as_strided(op: Any, x: Float8Tensor, *args: Any) -> Tensor:
    data, old = op(x.fp8_data, *args), x.fp8_data
    if (data.shape, data.stride(), data.storage_offset()) == (old.shape, old.stride(), old.storage_offset()):
        return x._with(data, x.scale_inv)
    if x.axis is not None:
        raise unsupported(op, f"new strides lose track of dimension {x.axis}, along which values share a scale")
    return x._with(data, x.scale_inv, _read_only=True)


def has_scales_along(x: Float8Tensor, dim: int) -> bool:
    return x.axis is not None and dim % x.dim() != x.axis


def _part(x: Float8Tensor, data: Tensor) -> Tensor:
    """Some of the values under unchanged scales."""
    return x._with(data, x.scale_inv, _read_only=x._read_only or bool(data.numel() != x.numel()))


@implements(aten.slice.Tensor)
def _slice(op: Any, x: Float8Tensor, dim: int = 0, *bounds: Any) -> Tensor:
    data = op(x.fp8_data, dim, *bounds)
    return x._with(data, op(x.scale_inv, dim, *bounds)) if has_scales_along(x, dim) else _part(x, data)


@implements(aten.select.int)
def _select(op: Any, x: Float8Tensor, dim: int, index: int) -> Tensor:
    data = op(x.fp8_data, dim, index)
    if x.axis is None:
        return _part(x, data)
    if not has_scales_along(x, dim):
        raise unsupported(op, f"it would remove dimension {x.axis}, along which values share a scale", "take a slice")
    return x._with(data, op(x.scale_inv, dim, index), axis=x.axis - (dim % x.dim() < x.axis))


@implements(aten.split.Tensor, aten.split_with_sizes.default)
def _split(op: Any, x: Float8Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    parts = op(x.fp8_data, sizes, dim)
    if has_scales_along(x, dim):
        return [x._with(*pair) for pair in zip(parts, op(x.scale_inv, sizes, dim), strict=True)]
    return [_part(x, data) for data in parts]


@implements(aten.constant_pad_nd.default)
def _pad(op: Any, x: Float8Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    if value != 0:
        raise unsupported(op, f"only zero is the same under every scale, and the value is {value}")
    if x.axis is None:
        scale_inv = x.scale_inv.clone()
    else:
        scale_inv = op(x.scale_inv, [0 if x.dim() - 1 - at // 2 == x.axis else n for at, n in enumerate(pad)], 1.0)
    return x._with(on_bytes(op, x.fp8_data, pad), scale_inv, _read_only=False)
