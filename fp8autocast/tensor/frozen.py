"""FrozenTensor: a frozen weight, as the parameter that PEFT, Accelerate, diffusers and FSDP2 see.

It has the shape and the type of the weight that it replaced, and any op gets its decoded values. Only moving, copying
and sharding it keep it in FP8.
"""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import FP8Warning, InputError, StateError
from ..formats import E4M3
from ..kernels.stored import decode, scales_by_row
from ..torch_private import TENSOR_DATA
from .decoded import Decoded, NoAddress, on_values, plain
from .rewriting import rewritten

aten = torch.ops.aten


class FrozenTensor(Decoded):
    """`fp8_data` and `scale` are as kernels/stored.py describes them."""

    fp8_data: Tensor
    scale: Any  # None until its module supplies it, if the bytes came alone from Accelerate or from an all-gather
    transposed: bool  # it stands for [experts, in, out]
    is_part: bool  # a slice, a shard or a gathered copy, whose scales also serve values that it does not hold
    on_write: Callable[[], Any] | None = None  # gives a function to call after each change, or None

    @staticmethod
    def __new__(
        cls: Any,
        data: Tensor,
        scale: Tensor | None = None,
        dtype: torch.dtype | None = None,
        transposed: bool = False,
        is_part: bool = False,
        requires_grad: bool = False,
    ) -> Any:
        if dtype is None:
            return _rebuilt_by_accelerate(data)
        shape = (data.shape[0], data.shape[2], data.shape[1]) if transposed else data.shape
        self = cls._without_storage(shape, None, dtype, data.device)
        self.fp8_data, self.scale, self.transposed, self.is_part = data, scale, transposed, is_part
        return self

    def _fields(self) -> dict[str, Any]:
        return dict(
            data=self.fp8_data, scale=self.scale, dtype=self.dtype, transposed=self.transposed, is_part=self.is_part
        )

    def replaced(self, **changes: Any) -> FrozenTensor:
        return FrozenTensor(**self._fields() | changes)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> FrozenTensor:
        return self.replaced(data=function(self.fp8_data), scale=None if self.scale is None else function(self.scale))

    def stored(self) -> tuple[Tensor, Tensor]:
        if self.scale is None:
            raise StateError("These FP8 bytes were loaded without their scales; read them as `module.weight`.")
        return self.fp8_data, self.scale

    def read(self) -> Tensor:
        values = decode(*self.stored()).to(self.dtype)
        return values.mT.contiguous() if self.transposed else values

    def encoding_of(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The data and the scales that it would have after `write`."""
        if values.shape != self.shape:
            raise InputError(f"A frozen weight of shape {tuple(self.shape)} cannot take {tuple(values.shape)}.")
        values = plain(values).detach().to(self.device)
        if not values.isfinite().all():
            raise InputError("A frozen weight was given values that are not finite; it is unchanged.")
        return rewritten(*self.stored(), values.mT if self.transposed else values, self.dtype)

    def write(self, values: Tensor) -> None:
        if self.is_part:
            raise StateError(
                "A view or a shard of a frozen FP8 weight cannot be changed. Change the whole weight, as with copy_, "
                "and before fully_shard; fp8autocast.export_tensors merges adapters without changing it."
            )
        if not self.is_meta:
            self.store(*(values.stored() if self._is_stored_like(values) else self.encoding_of(values)))  # type: ignore[attr-defined]

    def store(self, data: Tensor, scale: Tensor) -> None:
        """In place, since a stack or a CUDA graph may hold the tensors."""
        with torch.inference_mode(self.fp8_data.is_inference()), torch.no_grad():
            self.fp8_data.copy_(data)
            self.scale.copy_(scale)
        if self.on_write is not None and (listener := self.on_write()) is not None:
            listener()

    def _is_stored_like(self, other: Any) -> bool:
        if not isinstance(other, FrozenTensor) or self.scale is None or other.scale is None:
            return False
        return (self.shape, self.transposed, self.scale.shape) == (other.shape, other.transposed, other.scale.shape)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.shape != self.shape:
            return self._become(values)
        new: Any = values
        if not isinstance(values, FrozenTensor) or (values.device == self.device and self._is_stored_like(values)):
            if getattr(values, "fp8_data", None) is not self.fp8_data:  # as it is after `weight.data += change`
                self.write(values)
            new = self.mapped(lambda tensor: tensor.to(values.device)).replaced(dtype=values.dtype)
        TENSOR_DATA.__set__(self, new)
        vars(self).update({name: vars(new)[name] for name in ("fp8_data", "scale", "transposed", "is_part")})

    def _become(self, values: Tensor) -> None:
        """FSDP1 and ZeRO-3 keep the values in flat buffers of their own, and point the parameter there."""
        message = "A frozen weight was flattened, as FSDP1 and ZeRO-3 do, and now runs decoded; FSDP2 keeps it in FP8."
        warnings.warn(message, FP8Warning, stacklevel=1)
        others = {name: value for name, value in vars(self).items() if name not in FrozenTensor.__annotations__}
        torch.utils.swap_tensors(self, nn.Parameter(plain(values), self.requires_grad))
        vars(self).update(others)

    def data_ptr(self) -> Any:
        return NoAddress(id(self.fp8_data))

    def fsdp_pre_all_gather(self, mesh: Any, size: Any, stride: Any, module: Any, policy: Any) -> Any:
        """Only the bytes travel. Every rank's module has all the scales, which are a thousandth of the size."""
        as_bytes, missing = self.fp8_data.view(torch.uint8), -(-size[0] // mesh.size()) - self.shape[0]
        as_bytes = F.pad(as_bytes, (0, 0) * (self.dim() - 1) + (0, missing)) if missing else as_bytes
        return (as_bytes.view(-1, *self.shape[1:]),), size[0]

    # FSDP2 inspects it at every gather, which is slow.
    fsdp_pre_all_gather.__signature__ = inspect.signature(fsdp_pre_all_gather)  # type: ignore[attr-defined]

    def fsdp_post_all_gather(self, outputs: Any, length: int, dtype: torch.dtype, *, out: Any = None) -> Any:
        if out is not None:  # it lies on the buffer that the gather has just filled again
            return None
        data = outputs[0].view(E4M3.dtype).view(-1, *self.fp8_data.shape[1:])[:length]
        return self.replaced(data=data, scale=None, dtype=dtype), ()

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["fp8_data"] + ["scale"] * (self.scale is not None), (self.dtype, self.transposed, self.is_part)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], fields: Any, size: Any, stride: Any) -> FrozenTensor:
        return FrozenTensor(inner["fp8_data"], inner.get("scale"), *fields)

    def _stable_hash_for_caching(self) -> str:
        names, fields = self.__tensor_flatten__()
        return repr(
            ([(getattr(self, name).shape, getattr(self, name).stride()) for name in names], self.device, fields)
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unpickled, (isinstance(self, nn.Parameter), *self._fields().values())

    def __deepcopy__(self, memo: Any) -> Tensor:
        return _unpickled(*copy.deepcopy(self.__reduce_ex__(None)[1], memo))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FrozenTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        handler = _IN_FP8.get(op) if isinstance(args[0], FrozenTensor) else None
        result = NotImplemented if handler is None else handler(op, *args, **(kwargs or {}))
        return on_values(op, args, kwargs or {}) if result is NotImplemented else result


def as_parameter(weight: Tensor) -> Any:
    return nn.Parameter(weight, requires_grad=False)


def _unpickled(is_parameter: bool, *fields: Any) -> Tensor:
    return as_parameter(FrozenTensor(*fields)) if is_parameter else FrozenTensor(*fields)


def _rebuilt_by_accelerate(values: Tensor) -> Tensor:
    """It calls `type(parameter)(values)`, after casting what `state_dict` gave it to the parameter's type."""
    if not isinstance(values, FrozenTensor):
        data = values.to(E4M3.dtype)
        is_from_fp8 = values.is_meta or torch.equal(data.to(values.dtype), values)
        values = FrozenTensor(data, None, values.dtype) if is_from_fp8 else values
    return as_parameter(values)


def _alias(op: Any, x: FrozenTensor, *layout: Any, **_: Any) -> Any:
    if any(list(given) != list(own) for given, own in zip(layout, (x.shape, x.stride()), strict=False)):
        return NotImplemented
    alias = x.replaced()
    alias.on_write = x.on_write
    return alias


def _moved(op: Any, x: FrozenTensor, *args: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    return x.mapped(lambda tensor: op(tensor, *args, **options)) if dtype in (None, x.dtype) else NotImplemented


def _record_stream(op: Any, x: FrozenTensor, stream: Any) -> None:
    for tensor in x.stored():
        op(tensor, stream)


def _slice(op: Any, x: FrozenTensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    if dim != 0 or step != 1:
        return NotImplemented
    data, scale = x.stored()
    scale = scales_by_row(data, scale) if x.dim() == 2 else scale
    return x.replaced(data=data[start:end], scale=scale[start:end], is_part=True)


def _split(op: Any, x: FrozenTensor, size: int, dim: int = 0) -> Any:
    if dim != 0:
        return NotImplemented
    parts = [_slice(op, x, 0, start, start + size) for start in range(0, len(x), size)]
    vars(x)["_shard"] = parts[0].shape, parts[0].scale.shape
    return parts


def _new_zeros(op: Any, x: FrozenTensor, size: Any, **_: Any) -> Any:
    """FSDP2 splits a weight, and copies its own part into new zeros. Anyone else wants an ordinary tensor."""
    shape, scale_shape = (x.shape, x.scale.shape) if x.is_part else vars(x).pop("_shard", ((), ()))
    if not shape or list(size[1:]) != list(shape[1:]) or not (x.is_part or size[0] == shape[0]):
        return NotImplemented
    data = x.fp8_data.new_zeros(size[0], *x.fp8_data.shape[1:])
    return x.replaced(data=data, scale=x.scale.new_ones(size[0], *scale_shape[1:]), is_part=True)


def _copy(op: Any, x: FrozenTensor, source: Any, non_blocking: bool = False) -> Any:
    if not x._is_stored_like(source) or (x.is_part and not _is_blank(x)):
        return NotImplemented
    x.store(*source.stored())
    return x


def _is_blank(shard: FrozenTensor) -> bool:
    return shard.is_meta or not shard.fp8_data.view(torch.uint8).any()


_IN_FP8: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.detach.default, aten.alias.default, aten.view.default, aten.as_strided.default), _alias),
    **dict.fromkeys((aten._to_copy.default, aten._pin_memory.default), _moved),
    aten.is_pinned.default: lambda op, x, *args: op(x.fp8_data, *args),
    aten.record_stream.default: _record_stream,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.new_zeros.default: _new_zeros,
    aten.copy_.default: _copy,
}
torch.serialization.add_safe_globals([_unpickled])
