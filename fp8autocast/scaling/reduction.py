"""Amax reduction over a process group. The layout follows the bound models, never what ran on this rank."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..errors import StateError
from ..kernels import layout as L
from .storage import Store, require_not_capturing

SLOTS = L.FORWARD_SLOTS + L.BACKWARD_SLOTS


class Binding(NamedTuple):
    # A freed model keeps its place in the buffer, because ranks collect garbage at different times.
    store: weakref.ref[Store]
    layers: int


_bindings: weakref.WeakKeyDictionary[Any, list[Binding]] = weakref.WeakKeyDictionary()


def _wire_device(group: Any) -> torch.device:
    on_gpu = "nccl" in dist.get_backend(group) and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def bound_stores(group: Any) -> list[Store]:
    return [store for binding in _bindings.get(group, ()) if (store := binding.store()) is not None]


def require_same_layout(stores: Sequence[Store], group: Any) -> None:
    digest = hashlib.sha256(repr([store.layout for store in stores]).encode()).digest()
    facts = [int.from_bytes(digest[:7], "little"), sum(len(store.layout) for store in stores)]
    mine = torch.tensor(facts, device=_wire_device(group))
    everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, mine, group=group)
    if any(theirs.tolist() != facts for theirs in everyone):
        raise StateError(
            f"The ranks of this group hold different models, with {[int(theirs[1]) for theirs in everyone]} FP8 layers. "
            "Convert the same model the same way on each, or pass a group of the ranks that hold the same layers."
        )


def bind(stores: Sequence[Store], group: Any) -> None:
    bound = bound_stores(group)
    if new := [store for store in stores if store not in bound]:
        require_not_capturing("A model's first block with a group")
        require_same_layout(new, group)
        _bindings.setdefault(group, []).extend(Binding(weakref.ref(store), len(store.layout)) for store in new)


def reduce_pending(bindings: Sequence[Binding], group: Any) -> None:
    """One MAX all-reduce of every amax gathered since the last update."""
    buffer = torch.zeros(sum(b.layers for b in bindings), SLOTS, dtype=torch.float32, device=_wire_device(group))
    pairs = []
    for binding, rows in zip(bindings, buffer.split([b.layers for b in bindings]), strict=True):
        store = binding.store()
        for bank in store.banks if store else ():
            parts = rows.split([L.FORWARD_SLOTS, L.BACKWARD_SLOTS], 1)
            for table, part in zip((bank.forward, bank.backward), parts, strict=True):
                pending = torch.maximum(table.slots[..., L.AMAX], table.history[..., 0])
                part.clamp_(min=pending.to(part.device))
                pairs.append((table, part))
    dist.all_reduce(buffer, dist.ReduceOp.MAX, group=group)
    for table, part in pairs:
        table.slots[..., L.AMAX].copy_(part)


def reduce_bound(group: Any) -> list[Store]:
    """Reduces all models bound to the group, and returns them."""
    if bindings := _bindings.get(group):
        reduce_pending(bindings, group)
    return bound_stores(group)
