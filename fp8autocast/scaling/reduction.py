"""Amax reduction over a process group. The layout follows the bound models, never what ran on this rank."""

from __future__ import annotations

import gc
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

    @classmethod
    def of(cls, store: Store) -> Binding:
        return cls(weakref.ref(store), len(store.layout))


_bindings: weakref.WeakKeyDictionary[Any, list[Binding]] = weakref.WeakKeyDictionary()


def wire_device(group: Any) -> torch.device:
    on_gpu = "nccl" in dist.get_backend(group) and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def bound_stores(group: Any) -> list[Store]:
    return [store for binding in _bindings.get(group, ()) if (store := binding.store()) is not None]


def groups_of(store: Store) -> list[Any]:
    """The groups that the model is bound to, in the order of binding."""
    return [group for group in list(_bindings) if store in bound_stores(group)]


def from_every_rank(mine: Any, group: Any) -> list[Any]:
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, mine, group=group)
    return everyone


def _identity(store: Store) -> tuple[int, str]:
    return len(store.layout), hashlib.sha256(repr(store.layout).encode()).hexdigest()


def _different_models(everyone: list[list[tuple[int, str]]]) -> StateError:
    counts = [sum(layers for layers, _ in identities) for identities in everyone]
    return StateError(
        f"The ranks of this group hold different models, with {counts} FP8 layers. "
        "Convert the same model the same way on each, or pass a group of the ranks that hold the same layers."
    )


def require_same_layout(stores: Sequence[Store], group: Any) -> None:
    mine = [_identity(store) for store in stores]
    everyone = from_every_rank(mine, group)
    if any(theirs != mine for theirs in everyone):
        raise _different_models(everyone)


def _agree_on(ran: list[Store], group: Any) -> list[Store]:
    """This rank's copy of every model that ran on any rank, in one order."""
    mine = [_identity(store) for store in ran]
    everyone = from_every_rank(mine, group)
    if all(theirs == mine for theirs in everyone):
        return ran
    gc.collect()  # a deleted model must not pass for one that was idle here
    idle = [store for store in Store.live if store not in ran and store not in bound_stores(group)]
    agreed, complete = [], True
    for identity in sorted({identity for theirs in everyone for identity in theirs}):
        count = max(theirs.count(identity) for theirs in everyone)
        found = [store for store in ran if _identity(store) == identity]
        if len(found) < count:
            found += [store for store in idle if _identity(store) == identity]
        complete &= len(found) == count
        agreed += found
    if not all(from_every_rank(complete, group)):
        raise _different_models(everyone)
    return agreed


def bind(stores: Sequence[Store], group: Any) -> None:
    """At a group's first exit all ranks take part, even one on which nothing ran."""
    bound = bound_stores(group)
    new = [store for store in stores if store not in bound]
    if new or group not in _bindings:
        require_not_capturing("A model's first block with a group")
        agreed = _agree_on(new, group)
        _bindings.setdefault(group, []).extend(Binding.of(store) for store in agreed)


def reduce_pending(bindings: Sequence[Binding], group: Any) -> None:
    """One MAX all-reduce of every amax gathered since the last update."""
    buffer = torch.zeros(sum(b.layers for b in bindings), SLOTS, dtype=torch.float32, device=wire_device(group))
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
