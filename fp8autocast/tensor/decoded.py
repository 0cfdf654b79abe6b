"""What a frozen module gives to code that asks for its weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import StateError
from ..torch_private import NO_TORCH_FUNCTION, forbid_data_pointer, tree_map_only, written_by


class DecodedWeight(Tensor):
    """A high-precision tensor without storage. Each op reads its values anew, and each change is written back.

    So its type and shape cost nothing to ask for. A view of it has no way back, and refuses changes.
    """

    read: Callable[[], Tensor]
    write: Callable[[Tensor], None] | None

    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, like: Tensor, dtype: torch.dtype, read: Any, write: Any) -> DecodedWeight:
        with torch.inference_mode(False):
            self = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=dtype, device=like.device)
        self.read, self.write = read, write
        forbid_data_pointer(self)
        return self

    def __init__(self, *args: Any) -> None:
        pass

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is not self:  # as after `weight.data += change`
            self._writer()(values)

    def _writer(self) -> Callable[[Tensor], None]:
        if self.write is None:
            raise StateError("A view of a frozen FP8 weight cannot be changed; change the whole weight, as with copy_.")
        return self.write

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def tolist(self) -> Any:
        return self.read().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.read().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DecodedWeight({self.read()!r})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return DecodedWeight(args[0], args[0].dtype, args[0].read, args[0].write)
        changed = [one for one in written_by(op, args, kwargs or {}) if isinstance(one, DecodedWeight)]
        writers, values = [one._writer() for one in changed], {id(one): one.read() for one in changed}
        plain = tree_map_only(cls, lambda one: values[id(one)] if id(one) in values else one.read(), (args, kwargs))
        result = op(*plain[0], **(plain[1] or {}))
        for one, write in zip(changed, writers, strict=True):
            write(values[id(one)])
        if not op.is_view:
            return changed[0] if changed and result is values[id(changed[0])] else result
        return tree_map_only(Tensor, lambda view: DecodedWeight(view, view.dtype, lambda: view, None), result)
