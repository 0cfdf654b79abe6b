"""FP8 weights that `is_first_microbatch` caches from one micro-batch to the next.

Whether they are valid is a number on the device, so that one CUDA graph can serve every micro-batch.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..formats import E4M3
from ..hardware import is_capturing
from ..kernels.enums import Stat
from ..kernels.quantized import round_up
from ..process import after_each_optimizer_step, is_pinned, process, require_not_capturing
from ..torch_private import bookkeeping, version
from ..torch_private.dynamo import static_address


class CacheBuffers(NamedTuple):
    data: Tensor
    data_t: Tensor
    stats: Tensor  # a scale of zero means that they hold nothing


def places_of(parameters: Sequence[Tensor]) -> list[tuple[int, Any]]:
    """By storage, since `weight.data = new` keeps both the parameter and its version."""
    return [(id(parameter.untyped_storage()), parameter.storage_offset()) for parameter in parameters]


class WeightCache:
    filled: ClassVar[weakref.WeakSet[WeightCache]] = weakref.WeakSet()  # those that may hold a valid cast

    def __init__(self) -> None:
        self.buffers: CacheBuffers | None = None
        self.has_fixed_address = False  # a CUDA graph holds it, ours or one of mode="reduce-overhead"
        self._sources: list[tuple[weakref.ref[Any], Any]] = []  # each parameter's storage, and its place there
        self._versions: list[int] = []

    def __reduce__(self) -> Any:
        return WeightCache, ()

    def buffers_for(self, parameters: Sequence[Tensor], shape: tuple[int, int], renew: bool) -> CacheBuffers | None:
        """Buffers that hold these parameters' cast, or nothing. None if they must be cast without the cache.

        New buffers leave the old ones to any backward pass that is still to come, so `renew` is honoured where it can.
        """
        old = self.buffers
        versions = [0 if parameter.is_inference() else version(parameter) for parameter in parameters]
        places = [(id(storage()), offset) for storage, offset in self._sources]
        same = old is not None and places == places_of(parameters)
        same = same and old is not None and (len(old.data), len(old.data_t)) == shape
        if old is not None and is_pinned():
            return old if same else None
        changed = versions != self._versions
        if not same or ((renew or changed) and not self.has_fixed_address):
            self._allocate(parameters, shape)
        elif changed:
            invalidate([self])
        self._versions = versions
        return self.buffers

    def _allocate(self, parameters: Sequence[Tensor], shape: tuple[int, int]) -> None:
        require_not_capturing("The first use of is_first_microbatch")
        device = parameters[0].device
        with bookkeeping():
            data = [torch.empty(m, round_up(n), dtype=E4M3.dtype, device=device) for m, n in (shape, shape[::-1])]
            self.buffers = CacheBuffers(
                *map(static_address, (*data, torch.zeros(4, dtype=torch.float32, device=device)))
            )
        self._sources = [
            (weakref.ref(parameter.untyped_storage()), parameter.storage_offset()) for parameter in parameters
        ]
        watch_optimizers()


def invalidate(caches: Iterable[WeightCache], only_if: Tensor | None = None) -> None:
    """Makes the next call cast again. A pending backward pass reads only the inverse scale, and is not disturbed."""
    with bookkeeping():
        scales = [cache.buffers.stats.data[Stat.SCALE : Stat.SCALE + 1] for cache in caches if cache.buffers]
        if is_capturing():
            process.held_by_graphs += scales
        if only_if is not None:
            for scale in scales:
                scale.masked_fill_(only_if.to(scale.device) != 0, 0)
        elif scales:
            torch._foreach_zero_(scales)


def invalidate_missed(refreshed: Container[WeightCache], first: bool | Tensor | None) -> None:
    """After a first micro-batch. Weights may have changed in layers too that it did not reach."""
    invalidate(
        [cache for cache in WeightCache.filled if cache not in refreshed], first if isinstance(first, Tensor) else None
    )


def as_refresh_flag(first: bool | Tensor) -> bool | Tensor:
    """`is_first_microbatch`, with a tensor as the kernels read it."""
    if not isinstance(first, Tensor):
        return first
    with bookkeeping():
        return first.ne(0).to(torch.int32).reshape(1)


def invalidate_all() -> None:
    process.weight_changes += 1
    invalidate(WeightCache.filled)
    if not is_pinned():  # a graph's replay fills a cache without telling the host
        WeightCache.filled.clear()  # or an optimizer for each layer would take quadratic time


def _after_step(_: object) -> None:
    # All caches, since an optimizer may hold shards or master copies, and not the parameters that were cast.
    process.optimizer_steps += 1
    invalidate_all()


def watch_optimizers() -> None:
    after_each_optimizer_step(_after_step)
