"""PEFT's `merge` and `unmerge` on FP8 modules."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ..runtime.memory import set_aside
from ..scaling.weight_cache import invalidate_all
from ..tensor.frozen import FrozenTensor
from ..tensor.rewriting import fingerprint
from .class_swap import Mixin


class Unmerged(NamedTuple):
    """A frozen weight as it was. Subtracting the adapter again would round a second time."""

    data: Tensor
    scale: Tensor
    merged: int  # the fingerprint of what merging made of it


class Merges(Mixin):
    """Any of PEFT's wrappers. They merge through `.data`, which leaves no sign for a cached weight to notice."""

    _fp8_unmerged: Unmerged | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    def _fp8_frozen_weight(self: Any) -> FrozenTensor | None:
        weight = getattr(self.get_base_layer(), getattr(self, "parameter_name", "weight"), None)
        return weight if type(weight) is FrozenTensor and not weight.is_meta else None

    def _fp8_original_bytes(self, weight: FrozenTensor) -> list[Tensor] | None:
        """None if something else has changed the weight since it was merged."""
        kept = self._fp8_unmerged
        return list(kept[:2]) if kept is not None and kept.merged == fingerprint(*weight.stored()) else None

    @contextlib.contextmanager
    def _fp8_changing(self) -> Iterator[FrozenTensor | None]:
        try:
            yield self._fp8_frozen_weight()
        finally:
            invalidate_all()  # the weight may be tied to another layer's

    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """diffusers reads this signature."""
        with self._fp8_changing() as weight:
            original = None
            if weight is not None:
                copies = () if self.merged else set_aside(*[tensor.clone() for tensor in weight.stored()])
                original = copies or self._fp8_original_bytes(weight)
            try:
                super().merge(safe_merge=safe_merge, adapter_names=adapter_names)  # type: ignore[misc]
            finally:
                if original is not None and self.merged:
                    self._fp8_unmerged = Unmerged(original[0], original[1], fingerprint(*weight.stored()))

    def unmerge(self: Any, *args: Any, **kwargs: Any) -> None:
        with self._fp8_changing() as weight:
            original = None if weight is None else self._fp8_original_bytes(weight)
            super().unmerge(*args, **kwargs)  # type: ignore[misc]
            if original is not None:
                weight.store(*original)
            self._fp8_unmerged = None
