"""The scale update at the exit of a block: one launch for each model, after at most one all-reduce."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..formats import E4M3
from ..hardware import is_capturing
from ..kernels.enums import Slot
from ..kernels.update import update_op
from ..process import process
from ..recipe import DelayedScaling
from ..torch_private import bookkeeping
from . import reduction
from .callables import update_with_callables
from .tables import DeviceScales, LayerScales, ModelScales, ScaleTable
from .weight_cache import CacheBuffers

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def update_tables(
    forward: ScaleTable, backward: ScaleTable, rows: Tensor | None, recipe: DelayedScaling, calibrating: bool
) -> None:
    """Rolls the amax histories of `rows`, or of all layers, and sets their next scales."""
    if callable(recipe.amax_compute_algo) or recipe.scaling_factor_compute_algo:
        return update_with_callables(forward, backward, rows, recipe, calibrating)
    targets = [encoding.max / 2**recipe.margin for encoding in (E4M3, recipe.fp8_format.gradients)]
    most_recent = recipe.amax_compute_algo == "most_recent"
    update_op(
        forward.slots, forward.history, backward.slots, backward.history, rows, *targets, most_recent, calibrating
    )


@dataclass
class Recorded:
    """How a block recorded amaxes into one device's tables."""

    model: ModelScales
    recipes: list[tuple[DelayedScaling, set[int]]] = field(default_factory=list)  # each with the rows that it served
    group: ProcessGroup | None = None
    calibrating: bool = False

    def update(self, tables: DeviceScales) -> None:
        """Layers that ran under a later recipe follow it; all others follow the first. All keep the longest history."""
        (first, _), *later = self.recipes
        tables.resize(max(recipe.amax_history_len for recipe, _ in self.recipes))
        # An update clears the pending amaxes, so the last, whole-table launch passes over the rows that are done.
        for recipe, rows in reversed(later):
            if key := frozenset(rows):
                if key not in tables.subsets:
                    tables.subsets[key] = torch.tensor(sorted(rows), dtype=torch.int32, device=tables.device)
                update_tables(tables.forward, tables.backward, tables.subsets[key], recipe, self.calibrating)
        update_tables(tables.forward, tables.backward, None, first, self.calibrating)
        self.model.recipe = first
        self.model.note_new_amaxes()


class PendingUpdate:
    """What one outermost block has seen so far."""

    def __init__(self, recording: bool) -> None:
        self.recording = recording
        self.expected_fp8 = False
        self.ran: dict[ModelScales, bool] = {}  # each model that ran, and whether it did so to train or calibrate
        self.recorded: dict[DeviceScales, Recorded] = {}
        self.rounded: dict[LayerScales, torch.dtype] = {}  # the float32 weights that were cast, for replays to tell
        self.groups: dict[ProcessGroup, DelayedScaling] = {}  # in order of entry, each with its block's recipe
        self.under_join = False  # of DistributedDataParallel
        # What recomputation needs once the scales have moved on.
        self.snapshots: dict[DeviceScales, Tensor] = {}
        self.cached: dict[tuple[Any, ...], CacheBuffers | None] = {}  # by the cast, and where its weights lie
        self.fusion_matches: dict[int, dict[Any, list[Any]]] = {}  # by the module's id; see runtime/checkpointing.py

    def record(self, model: ModelScales, tables: DeviceScales, recipe: DelayedScaling, rows: Iterable[int]) -> Recorded:
        recorded = self.recorded.get(tables)
        if recorded is None:
            tables.forward.require_resizable(recipe.amax_history_len)
            recorded = self.recorded[tables] = Recorded(model)
        for known, served in recorded.recipes:
            if known is recipe or known == recipe:
                served.update(rows)
                return recorded
        recorded.recipes.append((recipe, set(rows)))
        return recorded

    def snapshot(self, tables: DeviceScales) -> Tensor:
        if tables not in self.snapshots:
            self.snapshots[tables] = tables.forward.snapshot()
        return self.snapshots[tables]

    def begin_recording(self, group: ProcessGroup | None, recipe: DelayedScaling) -> dict[DeviceScales, Tensor]:
        """For a block that opens. Returns the forward amaxes that the blocks before it have recorded."""
        if group is not None and recipe.reduce_amax:
            self.groups.setdefault(group, recipe)
        if not self.recorded:
            return {}
        with bookkeeping():
            return {tables: tables.forward.slots[..., Slot.AMAX].clone() for tables in self.recorded}

    def discard_forward_amaxes(self, earlier: dict[DeviceScales, Tensor]) -> None:
        with bookkeeping():
            for tables in self.recorded:
                tables.forward.slots[..., Slot.AMAX] = earlier.get(tables, 0.0)
                tables.forward.history[..., 0] = 0.0

    def _only_evaluated(self, group: ProcessGroup) -> bool:
        """Whether the group's models ran without gradients alone, which one rank may do without the others."""
        bound = reduction.bound_models(group)
        return not any(self.ran.values()) and any(model in bound or not bound for model in self.ran)

    def _reduce(self, group: ProcessGroup, recipe: DelayedScaling) -> None:
        mine = {tables: usage.model for tables, usage in self.recorded.items() if usage.group is group}
        if self.under_join:  # ranks may stop early, so each keeps its own scales
            return
        if self._only_evaluated(group):
            for tables in mine:  # their amaxes wait for the next reduction, so that the ranks' scales stay equal
                del self.recorded[tables]
        else:
            reduction.bind(list(dict.fromkeys(mine.values())), group)
            for model in reduction.reduce_bound(group):
                for tables in model.devices:
                    if tables not in self.recorded:  # it ran only on other ranks
                        self.record(model, tables, model.recipe or recipe, ())

    def apply(self) -> None:
        process.pinned |= is_capturing()
        with bookkeeping():
            for group, recipe in self.groups.items():
                self._reduce(group, recipe)
            for tables, recorded in self.recorded.items():
                recorded.update(tables)
