"""A module whose weights are stored only in FP8: what frozen linear layers and frozen experts share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, StateError
from ..formats import E4M3
from ..kernels.stored import decode
from ..nn.class_swap import Mixin
from ..nn.layer_state import prepare_process
from ..tensor.decoded import DecodedWeight
from .rewriting import rewritten


def _decoded(name: str) -> Any:
    def get(self: FrozenModule) -> Tensor:
        if name not in self._buffers:
            raise AttributeError(name)
        if torch.compiler.is_dynamo_compiling():  # the compiler drops it, if only its type or shape is read
            return self._values(name)
        read, write = functools.partial(self._values, name), functools.partial(self._rewrite, name)
        return DecodedWeight(self._as_unfrozen(self._buffers[name]), self.weight_dtype, read, write)

    return property(get)


class FrozenModule(Mixin):
    """The buffer of a weight's name holds E4M3, and has its scales beside it. The attribute has the real values."""

    weight_dtype = torch.float32  # that the weights had, or were last cast to
    fuse = True  # as it was frozen, for an export to pass on
    fast_accumulation: bool | None = None
    weight, gate_up_proj, up_proj, down_proj = map(_decoded, ("weight", "gate_up_proj", "up_proj", "down_proj"))

    def _frozen_names(self) -> Collection[str]:
        """Of its weights."""
        raise NotImplementedError

    def _is_frozen_buffer(self, name: str) -> bool:
        weight = name.removesuffix("_scale").removesuffix("_input")
        return weight in self._frozen_names() or name in ("input_scale", "input_info")

    def _as_unfrozen(self, matrices: Any) -> Tensor:
        """From [..., out, in] to the order that the module had, and back."""
        return matrices

    def _stored(self, name: str) -> tuple[Tensor, Tensor]:
        data: Any = self._buffers[name]
        if data.itemsize > 1:
            if "_hf_hook" not in self.__dict__:
                raise StateError(f"The buffer {name!r} is {data.dtype}, but it is frozen in FP8; give it FP8 values.")
            data = data.to(E4M3.dtype)  # Accelerate's offloading casts what it brings back to the attribute's type
        return data, self._buffers[f"{name}_scale"]  # type: ignore[return-value]

    def _values(self, name: str) -> Tensor:
        return self._as_unfrozen(decode(*self._stored(name)).to(self.weight_dtype))

    def _rewrite(self, name: str, values: Tensor) -> None:
        data, _ = self._stored(name)
        if values.shape != (shape := self._as_unfrozen(data).shape):
            raise InputError(f"The frozen {name} has the shape {tuple(shape)}, and cannot take {tuple(values.shape)}.")
        values = self._as_unfrozen(values.detach().to(data.device, copy=True))
        if not data.is_meta and not values.isfinite().all():
            raise InputError(f"The frozen {name} was given values that are not finite; it is unchanged.")
        if not data.is_meta:
            with torch.inference_mode(data.is_inference()), torch.no_grad():
                self._store(name, values)

    def _store(self, name: str, values: Tensor) -> None:
        """In place, since a stack or a CUDA graph may hold the buffers."""
        stored = self._stored(name)
        for buffer, new in zip(stored, rewritten(*stored, values), strict=True):
            buffer.copy_(new)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        prepare_process()

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._frozen_names() or name not in self._buffers:
            super().__setattr__(name, value)
        elif not isinstance(value, Tensor):
            raise InputError(f"The frozen {name} cannot become {value!r}; give it a tensor.")
        elif value.itemsize == 1:
            self._buffers[name] = value
        else:
            self._rewrite(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        own = [one for name, one in self._buffers.items() if self._is_frozen_buffer(name)]

        def keeping_types(tensor: Tensor) -> Tensor:
            if not any(tensor is one for one in own):
                return fn(tensor)
            as_bytes = tensor.view(torch.uint8)
            result = fn(as_bytes)
            if result.dtype != torch.uint8:  # Module.type() casts integers too
                return tensor.to(result.device)
            return tensor if result is as_bytes else result.view(tensor.dtype)

        device = next(one.device for one in own if one is not None)
        self.weight_dtype = fn(torch.empty(0, dtype=self.weight_dtype, device=device)).dtype
        return super()._apply(keeping_types, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        *_, errors = args
        for name in self._frozen_names():
            given = state.get(prefix + name)
            if isinstance(given, Tensor) and given.dtype != E4M3.dtype:
                errors.append(f"{prefix}{name} is {given.dtype}, but it is frozen in FP8; load before quantising.")
                return
        super()._load_from_state_dict(state, prefix, *args)
