"""High-precision tensors that have no storage. Each op decodes their values, and each change is written back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..errors import StateError
from ..torch_private import NO_TORCH_FUNCTION, forbid_data_pointer, tensors_in, tree_flatten, tree_map_only, written_by


@dataclass(frozen=True)
class NoAddress:
    """Tells weights apart, as libraries do to find ties. A kernel that was given a number would read FP8 as bf16."""

    identity: int

    def __index__(self) -> NoReturn:
        raise StateError("A frozen FP8 weight has no data pointer to its values; pass weight.clone().")


class Decoded(Tensor):
    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def _without_storage(cls, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Any:
        with torch.inference_mode(False):
            self = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        if not torch.compiler.is_compiling():
            forbid_data_pointer(self)
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def read(self) -> Tensor:
        raise NotImplementedError

    def write(self, values: Tensor) -> None:
        raise StateError("A view of a frozen FP8 weight cannot be changed; change the whole weight, as with copy_.")

    def data_ptr(self) -> Any:
        return NoAddress(id(self))

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def tolist(self) -> Any:
        return self.read().tolist()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return on_values(op, args, kwargs or {})


class DecodedView(Decoded):
    """It is computed at its first use, since FSDP2 keeps a flat view of each shard that it never reads."""

    _values: Callable[[], Tensor]

    @staticmethod
    def __new__(cls: Any, like: Tensor, device: torch.device, values: Callable[[], Tensor]) -> DecodedView:
        self = cls._without_storage(like.shape, like.stride(), like.dtype, device)
        self._values = values
        return self

    def read(self) -> Tensor:
        return self._values()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.read().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DecodedView({self.read()!r})"


def plain(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, Decoded) else tensor


def _views(op: Any, base: Decoded, args: Any, kwargs: dict[str, Any]) -> Any:
    likes = op(torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta"), *args, **kwargs)
    views = functools.cache(lambda: tree_flatten(op(base.read(), *args, **kwargs))[0])

    def view_at(place: int, like: Tensor) -> DecodedView:
        return DecodedView(like, base.device, lambda: views()[place])

    return view_at(0, likes) if isinstance(likes, Tensor) else [view_at(*each) for each in enumerate(likes)]


def _collective(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Their schemas do not say what they write to. DDP and DeepSpeed broadcast all parameters at the start."""
    values = {id(tensor): tensor.read() for tensor in tensors_in(args) if isinstance(tensor, Decoded)}
    result = op(*tree_map_only(Decoded, lambda tensor: values[id(tensor)], args), **kwargs)
    torch.distributed.Work.unbox(tree_flatten(result)[0][-1]).wait()
    for tensor in tensors_in(args):
        if id(tensor) in values and not torch.equal(values[id(tensor)], tensor.read()):  # type: ignore[attr-defined]
            tensor.write(values[id(tensor)])  # type: ignore[attr-defined]
    return result


def on_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # Under inference mode, composite ops such as `to` and `reshape` arrive whole.
    if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if op.namespace == "c10d":
        return _collective(op, args, kwargs)
    if op.is_view and not torch.compiler.is_compiling():
        return _views(op, args[0], args[1:], kwargs)
    changed = [tensor for tensor in written_by(op, args, kwargs) if isinstance(tensor, Decoded)]
    values = {id(tensor): tensor.read().clone() for tensor in changed}
    args, kwargs = tree_map_only(
        Decoded, lambda tensor: values[id(tensor)] if id(tensor) in values else tensor.read(), (args, kwargs)
    )
    result = op(*args, **kwargs)
    for tensor in changed:
        tensor.write(values[id(tensor)])
    return changed[0] if changed and result is values[id(changed[0])] else result
