"""A module whose weights are stored only in FP8: what frozen linear layers and frozen experts share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..errors import InputError, StateError
from ..nn.class_swap import Mixin
from ..nn.layer_state import prepare_process
from ..nn.tensors import is_distributed, local_part
from ..tensor.frozen import FrozenTensor, as_parameter
from . import state_dicts


class _Weight:
    """Reads a parameter, and first gives it its scales if it came without them."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        if self.name not in module._parameters:
            raise AttributeError(self.name)
        if (weight := module._frozen(self.name)) is None:
            return module._parameters[self.name]
        return weight.read() if is_dynamo_compiling() else weight  # dropped, if only its type or shape is read


@contextlib.contextmanager
def _hiding(tensors: dict[str, Any], names: Collection[str]) -> Iterator[None]:
    """From nn.Module's own methods, which pass over None."""
    hidden = {name: tensors[name] for name in names}
    tensors.update(dict.fromkeys(names))
    try:
        yield
    finally:
        tensors.update(hidden)


class FrozenModule(Mixin):
    """Each weight is a FrozenTensor. Its scales are also the buffer `NAME_scale`, which stays whole under FSDP2.

    Where a tool has put other values in a weight's place, the module's own forward computes with those.
    """

    fuse = True  # as it was frozen, for an export to pass on
    fast_accumulation: bool | None = None
    weight, gate_up_proj, up_proj, down_proj = _Weight(), _Weight(), _Weight(), _Weight()

    def _frozen_names(self) -> Collection[str]:
        """Of its weights."""
        raise NotImplementedError

    def _is_transposed(self) -> bool:
        """Whether its weights stand for [experts, in, out]."""
        return False

    def _weights_replaced(self) -> None:
        """Or moved, or loaded."""

    def _is_frozen_buffer(self, name: str) -> bool:
        weight = name.removesuffix("_scale").removesuffix("_input")
        return weight in self._frozen_names() or name in ("input_scale", "input_info")

    def _frozen(self, name: str) -> Any:
        """The weight with its scales, or None if it is not whole and in FP8 now."""
        weight: Any = self._parameters.get(name)
        if type(weight) is not FrozenTensor:
            return None
        if not is_dynamo_compiling() and weight.scale is None:
            weight.scale = self._buffers[f"{name}_scale"].to(weight.device)  # type: ignore[union-attr]
            weight.transposed = self._is_transposed()
        return weight

    def _stored(self, name: str) -> tuple[Tensor, Tensor]:
        if (weight := self._frozen(name)) is None:
            found = type(self._parameters.get(name)).__name__
            raise StateError(f"The frozen {name} is a {found} now; load or gather the whole weights first.")
        return weight.fp8_data, weight.scale

    def _to_multiply(self, name: str) -> Any:
        """`_frozen`, for a call."""
        weight = self._frozen(name)
        if weight is not None and weight.requires_grad and torch.is_grad_enabled():
            raise StateError(
                f"A {name} that is frozen in FP8 has requires_grad=True, but cannot train. Set it to False, "
                "skip its layer when freezing, or open the checkpoint with fp8autocast.load(..., trainable=True)."
            )
        return weight

    def _install(self, name: str, data: Tensor, scale: Tensor, dtype: torch.dtype) -> None:
        self._parameters[name] = as_parameter(FrozenTensor(data, scale, dtype, self._is_transposed()))
        self._buffers[f"{name}_scale"] = scale

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        prepare_frozen()

    def __setattr__(self, name: str, value: Any) -> None:
        weight = self._frozen(name.removesuffix("_scale")) if "_parameters" in vars(self) else None
        if type(value) is FrozenTensor and value.is_part and name in self._frozen_names():  # from FSDP2's all-gather
            self._parameters[name], value.scale = value, self._buffers[f"{name}_scale"]  # type: ignore[assignment]
        elif weight is None or value is weight or (isinstance(value, Tensor) and is_distributed(value)):
            super().__setattr__(name, value)
            if weight is not None and not weight.is_part and value is not weight:  # FSDP2 has sharded it
                self._buffers[f"{name}_scale"] = weight.scale
                self._weights_replaced()
        elif not isinstance(value, Tensor):
            raise InputError(f"The frozen {name} cannot become {value!r}; give it a tensor.")
        elif name.endswith("_scale") or value.itemsize == 1:
            raise InputError(f"FP8 bytes and their scales change together; load them as a state_dict, not as {name}.")
        else:
            weight.write(value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keeping_type(tensor: Tensor) -> Tensor:
            as_bytes = tensor.view(torch.uint8)
            result = fn(as_bytes)
            if result.dtype != torch.uint8:  # Module.type() casts integers too
                return tensor.to(result.device)
            return tensor if result is as_bytes else result.view(tensor.dtype)

        moved = {}
        for name in self._frozen_names():
            weight: Any = getattr(self, name, None)
            if type(old := local_part(weight) if name in self._parameters else None) is FrozenTensor:
                dtype = fn(torch.empty(0, dtype=old.dtype, device=old.device)).dtype
                new = old.mapped(keeping_type).replaced(dtype=dtype)
                is_same = new.fp8_data is old.fp8_data and dtype == old.dtype
                moved[name] = weight if is_same else as_parameter(state_dicts.placed_like(new, weight))
        own = [buffer for name, buffer in self._buffers.items() if self._is_frozen_buffer(name)]
        with _hiding(self._parameters, moved):  # or torch would decode them to change their type
            super()._apply(
                lambda tensor: keeping_type(tensor) if any(tensor is it for it in own) else fn(tensor), recurse
            )
        self._parameters.update(moved)
        self._buffers.update(
            {f"{name}_scale": weight.scale for name, weight in moved.items() if state_dicts.is_whole(weight)}
        )
        self._weights_replaced()
        return self

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        for name in self._frozen_names():
            state_dicts.save_weight(self, name, state, prefix + name)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        _, missing, _, errors = args
        names = [name for name in self._frozen_names() if state_dicts.is_in_fp8(self, name)]
        if problems := [why for name in names if (why := state_dicts.why_unfit(self, name, state, prefix + name))]:
            return errors.extend(problems)
        for name in names:
            if prefix + name in state:
                state_dicts.load_weight(
                    self, name, state, prefix + name, metadata.get("assign_to_params_buffers", False)
                )
            else:
                missing += [prefix + name, f"{prefix}{name}_scale"]
        with (
            _hiding(self._parameters, names),
            _hiding(self._buffers, [f"{weight_name}_scale" for weight_name in self._frozen_names()]),
        ):
            super()._load_from_state_dict(state, prefix, metadata, *args)
        self._weights_replaced()


PREPARATIONS: list[Callable[[], None]] = [prepare_process]


def prepare_frozen() -> None:
    """Call whenever a frozen module is made or unpickled. The files that watch other libraries add their part."""
    for prepare in PREPARATIONS:
        prepare()
