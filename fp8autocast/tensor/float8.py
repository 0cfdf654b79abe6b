"""Float8Tensor: FP8 values with their inverse scales, standing in for a high-precision tensor."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..formats import E4M3, ENCODINGS, HIGH_PRECISION, Encoding
from ..kernels.cast import cast_tensor
from ..kernels.enums import Granularity, Policy, Stat
from ..kernels.line_cast import cast_lines
from ..kernels.producers import Producer
from ..kernels.quantized import CastOutputs
from ..torch_private import NO_TORCH_FUNCTION
from .table import HANDLERS, unsupported


def encoding_of(dtype: torch.dtype) -> Encoding:
    for encoding in ENCODINGS:
        if encoding.dtype == dtype:
            return encoding
    raise InputError(f"{dtype!r} is not an FP8 type; use torch.float8_e4m3fn or torch.float8_e5m2.")


def _require_high_precision(name: str, dtype: torch.dtype) -> None:
    if dtype not in HIGH_PRECISION:
        raise InputError(f"{name} is {dtype!r}; use torch.bfloat16, torch.float16 or torch.float32.")


def _checked_axis(axis: int | None, dims: int) -> int | None:
    if axis is not None and (isinstance(axis, bool) or not isinstance(axis, int) or not -dims <= axis < dims):
        raise InputError(f"axis={axis!r} is not valid; pass None or one of the tensor's {dims} dimensions.")
    return None if axis is None else axis % dims


def wrapper_like(cls: Any, inner: Tensor, dtype: torch.dtype) -> Any:
    if torch.is_inference_mode_enabled() and not inner.is_inference():
        with torch.inference_mode(False):  # a view of a normal tensor must be a normal tensor
            return wrapper_like(cls, inner, dtype)
    layout = inner.shape, inner.stride(), inner.storage_offset()
    return Tensor._make_wrapper_subclass(cls, *layout, dtype=dtype, device=inner.device)


def scale_shape(shape: Any, axis: int | None) -> tuple[int, ...]:
    return () if axis is None else (*shape[:axis], 1, *shape[axis + 1 :])


def quantized(x: Tensor, encoding: Encoding, axis: int | None) -> tuple[Tensor, Tensor]:
    """FP8 values and inverse scales. They are contiguous, unless x's lines along the axis are."""
    lines = x if axis is None else x.movedim(axis, -1)
    cols = lines.shape[-1] if lines.dim() else 1
    matrix = Producer([lines.reshape(math.prod(lines.shape[:-1]), cols)])
    if axis is None:
        data, stats, *_ = cast_tensor(matrix, CastOutputs(), encoding.code, Policy.CURRENT, encoding.max).matrix
        return data[:, :cols].contiguous().view(x.shape), stats[Stat.SCALE_INV].clone()
    data, scale_inv, *_ = cast_lines(matrix, CastOutputs(), encoding.code, Granularity.ROW, pow2=False).matrix
    data = data[:, :cols].contiguous().view(lines.shape).movedim(-1, axis)
    return data if lines.is_contiguous() else data.contiguous(), scale_inv.view(scale_shape(x.shape, axis))


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, axis: int | None, fast_accum: bool) -> Tensor:
        data, scale_inv = quantized(x, encoding_of(dtype), axis)
        return Float8Tensor(data, scale_inv, x.dtype, axis, fast_accum)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Float8Tensor, dtype: torch.dtype) -> Tensor:
        return dense(x, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None


def dense(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The values of a Float8Tensor, below autograd. Any other tensor is returned as it is."""
    if not isinstance(x, Float8Tensor):
        return x
    values, dtype = x.fp8_data.float() * x.scale_inv, dtype or x.dtype
    # Under torch 2.11's compiler, a `.to` that changes nothing would zero an autograd function's gradient.
    return values if dtype == torch.float32 else values.to(dtype)


class Float8Tensor(Tensor):
    """Stands for `fp8_data * scale_inv` in `dtype`.

    With `axis=None`, `scale_inv` has no dimensions. Otherwise the values along `axis` share a scale, and `scale_inv`
    has the tensor's shape with 1 in that place.
    """

    fp8_data: Tensor
    scale_inv: Tensor
    axis: int | None
    fast_accum: bool
    _read_only: bool  # its scales also serve values that it does not hold
    _agreed_in: str  # the name of a process group whose ranks all have this scale

    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(
        cls: Any,
        fp8_data: Tensor,
        scale_inv: Tensor,
        dtype: torch.dtype = torch.bfloat16,
        axis: int | None = None,
        fast_accum: bool = False,
        _read_only: bool = False,
        _agreed_in: str = "",
    ) -> Float8Tensor:
        if not isinstance(fp8_data, Tensor) or not isinstance(scale_inv, Tensor):
            raise InputError("Float8Tensor(fp8_data, scale_inv) takes two tensors; to quantise one, call from_tensor.")
        encoding_of(fp8_data.dtype)
        _require_high_precision("dtype", dtype)
        axis = _checked_axis(axis, fp8_data.dim())
        expected = torch.float32, scale_shape(fp8_data.shape, axis), fp8_data.device
        if (found := (scale_inv.dtype, tuple(scale_inv.shape), scale_inv.device)) != expected:
            raise InputError(f"scale_inv has the type, shape and device {found}; axis={axis} needs {expected}.")
        self = wrapper_like(cls, fp8_data, dtype)
        self.fp8_data, self.scale_inv, self.axis, self.fast_accum = fp8_data, scale_inv, axis, fast_accum
        self._read_only, self._agreed_in = _read_only, _agreed_in
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @staticmethod
    def from_tensor(
        tensor: Tensor, fp8_dtype: torch.dtype = E4M3.dtype, *, axis: int | None = None, fast_accum: bool = False
    ) -> Float8Tensor:
        """Scales the largest magnitude, of the tensor or of each line along `axis`, to the format's maximum.

        Gradients pass through unchanged. A GEMM accumulates fast if both its operands ask for it.
        """
        # Dynamo refuses to read a layout in a backward pass, and takes only dense tensors anyway.
        is_dense = torch.compiler.is_dynamo_compiling() or getattr(tensor, "layout", None) == torch.strided
        if not isinstance(tensor, Tensor) or not is_dense:
            raise InputError(f"Expected a dense tensor, got {getattr(tensor, 'layout', type(tensor).__name__)}.")
        _require_high_precision("The tensor", tensor.dtype)
        encoding_of(fp8_dtype)
        if not isinstance(fast_accum, bool):
            raise InputError(f"fast_accum={fast_accum!r} is not valid; pass True or False.")
        tensor = tensor.dequantize() if isinstance(tensor, Float8Tensor) else tensor
        return _Quantize.apply(tensor, fp8_dtype, _checked_axis(axis, tensor.dim()), fast_accum)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """A plain tensor of the values, in `dtype` or else the tensor's own."""
        if dtype is not None and dtype != torch.float64:
            _require_high_precision("dtype", dtype)
        return _Dequantize.apply(self, dtype or self.dtype)

    def _with(self, data: Tensor, scale_inv: Tensor, **changes: Any) -> Float8Tensor:
        return Float8Tensor(data, scale_inv, **(dict(self.__tensor_flatten__()[1]) | changes))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[tuple[str, Any], ...]]:
        names = "dtype", "axis", "fast_accum", "_read_only", "_agreed_in"
        return ["fp8_data", "scale_inv"], tuple((name, getattr(self, name)) for name in names)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], fields: Any, size: Any, stride: Any) -> Float8Tensor:
        return Float8Tensor(inner["fp8_data"], inner["scale_inv"], **dict(fields))

    def _stable_hash_for_caching(self) -> str:
        parts = [
            (tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in (self.fp8_data, self.scale_inv)
        ]
        return repr((parts, self.requires_grad, self.__tensor_flatten__()[1]))

    def __repr__(self) -> str:  # type: ignore[override]
        stored = f"stored as {self.fp8_data.dtype}, axis={self.axis}, device={self.device}"
        return f"Float8Tensor(shape={tuple(self.shape)}, dtype={self.dtype}, {stored})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(hasattr(kind, "__tensor_flatten__") and kind is not cls for kind in types):
            return NotImplemented  # a DTensor or a pending collective unwraps itself first
        if handler := HANDLERS.get(op) or HANDLERS.get(str(op)):
            return handler(op, *args, **(kwargs or {}))
        # Under inference mode, composite ops such as linear and reshape arrive whole.
        result = op.decompose(*args, **(kwargs or {}))
        if result is NotImplemented:
            raise unsupported(op, "it has no FP8 form")
        return result


torch.serialization.add_safe_globals([Float8Tensor])
