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
from ..kernels.enums import BACKWARD_SLOTS, FORWARD_SLOTS, Slot
from ..process import require_not_capturing
from .tables import ModelScales

SLOTS = FORWARD_SLOTS + BACKWARD_SLOTS


class Binding(NamedTuple):
    # A freed model keeps its place in the buffer, because ranks collect garbage at different times.
    model: weakref.ref[ModelScales]
    layers: int

    @classmethod
    def of(cls, model: ModelScales) -> Binding:
        return cls(weakref.ref(model), len(model.layout))


_bindings: weakref.WeakKeyDictionary[dist.ProcessGroup, list[Binding]] = weakref.WeakKeyDictionary()


def wire_device(group: dist.ProcessGroup) -> torch.device:
    on_gpu = "nccl" in dist.get_backend(group) and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def bound_models(group: dist.ProcessGroup) -> list[ModelScales]:
    return [model for binding in _bindings.get(group, ()) if (model := binding.model()) is not None]


def groups_of(model: ModelScales) -> list[dist.ProcessGroup]:
    """The groups that the model is bound to, in the order of binding."""
    return [group for group in list(_bindings) if model in bound_models(group)]


def from_every_rank(mine: object, group: dist.ProcessGroup | None) -> list[Any]:
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, mine, group=group)
    return everyone


def _identity(model: ModelScales) -> tuple[int, str]:
    return len(model.layout), hashlib.sha256(repr(model.layout).encode()).hexdigest()


def _different_models(everyone: list[list[tuple[int, str]]]) -> StateError:
    counts = [sum(layers for layers, _ in identities) for identities in everyone]
    return StateError(
        f"The ranks of this group hold different models, with {counts} FP8 layers. "
        "Convert the same model the same way on each, or pass a group of the ranks that hold the same layers."
    )


def require_same_layout(models: Sequence[ModelScales], group: dist.ProcessGroup) -> None:
    mine = [_identity(model) for model in models]
    everyone = from_every_rank(mine, group)
    if any(theirs != mine for theirs in everyone):
        raise _different_models(everyone)


def _agree_on(ran: list[ModelScales], group: dist.ProcessGroup) -> list[ModelScales]:
    """This rank's copy of every model that ran on any rank, in one order."""
    mine = [_identity(model) for model in ran]
    everyone = from_every_rank(mine, group)
    if all(theirs == mine for theirs in everyone):
        return ran
    gc.collect()  # a deleted model must not pass for one that was idle here
    idle = [model for model in ModelScales.live if model not in ran and model not in bound_models(group)]
    agreed, complete = [], True
    for identity in sorted({identity for theirs in everyone for identity in theirs}):
        count = max(theirs.count(identity) for theirs in everyone)
        found = [model for model in ran if _identity(model) == identity]
        if len(found) < count:
            found += [model for model in idle if _identity(model) == identity]
        complete &= len(found) == count
        agreed += found
    if not all(from_every_rank(complete, group)):
        raise _different_models(everyone)
    return agreed


def bind(models: Sequence[ModelScales], group: dist.ProcessGroup) -> None:
    """At a group's first exit all ranks take part, even one on which nothing ran."""
    bound = bound_models(group)
    new = [model for model in models if model not in bound]
    if new or group not in _bindings:
        require_not_capturing("A model's first block with a group")
        agreed = _agree_on(new, group)
        _bindings.setdefault(group, []).extend(Binding.of(model) for model in agreed)


def reduce_pending(bindings: Sequence[Binding], group: dist.ProcessGroup) -> None:
    """One MAX all-reduce of every amax gathered since the last update."""
    buffer = torch.zeros(sum(b.layers for b in bindings), SLOTS, dtype=torch.float32, device=wire_device(group))
    pairs = []
    for binding, rows in zip(bindings, buffer.split([b.layers for b in bindings]), strict=True):
        model = binding.model()
        for tables in model.devices if model else ():
            parts = rows.split([FORWARD_SLOTS, BACKWARD_SLOTS], 1)
            for table, part in zip((tables.forward, tables.backward), parts, strict=True):
                pending = torch.maximum(table.slots[..., Slot.AMAX], table.history[..., 0])
                part.clamp_(min=pending.to(part.device))
                pairs.append((table, part))
    dist.all_reduce(buffer, dist.ReduceOp.MAX, group=group)
    for table, part in pairs:
        table.slots[..., Slot.AMAX].copy_(part)


def reduce_bound(group: dist.ProcessGroup) -> list[ModelScales]:
    """Reduces all models bound to the group, and returns them."""
    if bindings := _bindings.get(group):
        reduce_pending(bindings, group)
    return bound_models(group)
