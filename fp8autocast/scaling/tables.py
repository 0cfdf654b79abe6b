"""Flat storage for a model's scaling state, so that one launch can update all of it.

A model has one ModelScales, with a DeviceScales on each device that it uses. That has a forward and a backward
ScaleTable, with a row for every layer. None of them holds a module, so the state is freed with the model.
"""

from __future__ import annotations

import weakref
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..hardware import is_capturing
from ..kernels.enums import BACKWARD_SLOTS, FORWARD_SLOTS, SLOT_WIDTH, Slot
from ..process import require_movable, require_not_capturing
from ..quantizers.base import LinearQuantizers
from ..recipe import DelayedScaling
from ..torch_private import bookkeeping, storage_users
from ..torch_private.dynamo import static_address, static_shape
from . import optimizer_steps
from .weight_cache import WeightCache

MAX_SPARES = 4
DEFAULT_HISTORY = DelayedScaling().amax_history_len


def _real(device: torch.device) -> torch.device:
    """State is real even while the weights are on the meta device."""
    return torch.device("cpu") if device.type == "meta" else device


def with_length(history: Tensor, length: int) -> Tensor:
    """Position 0 holds the step under way and the last one the newest step, so the oldest go or come between."""
    resized = history.new_zeros(*history.shape[:-1], length)
    resized[..., 0] = history[..., 0]
    if kept := min(length, history.shape[-1]) - 1:
        resized[..., -kept:] = history[..., -kept:]
    return resized


class ScaleTable:
    """`slots` [layers, slots, SLOT_WIDTH] is what casts read and write, and never moves.
    `history` [layers, slots, length] belongs to the update, and moves when its length changes."""

    def __init__(self, layers: int, slots: int, device: torch.device, length: int = DEFAULT_HISTORY) -> None:
        with bookkeeping():
            self.slots = torch.zeros(layers, slots, SLOT_WIDTH, dtype=torch.float32, device=device)
            self.slots[..., Slot.SCALE : Slot.SCALE_INV + 1] = 1
            self.history = self.slots.new_zeros(layers, slots, length)
        self.is_sized = False  # the default length stands only until a recipe or a file names one
        self._spares: list[Tensor] = []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_spares": []}

    def snapshot(self) -> Tensor:
        """A copy whose scales stay as they are now."""
        with bookkeeping():
            return static_shape(self.slots.clone() if is_capturing() else self._free_spare().copy_(self.slots))

    def _free_spare(self) -> Tensor:
        """Snapshots keep to a few addresses, because mode="reduce-overhead" records a graph for each."""
        for spare in self._spares:
            if storage_users(spare) == 1:
                return spare.data
        spare = torch.empty_like(self.slots)
        if len(self._spares) < MAX_SPARES:
            self._spares.append(spare)
        return spare.data

    @property
    def length(self) -> int:
        return self.history.shape[-1]

    def require_resizable(self, length: int) -> None:
        if length != self.length:
            what = f"Changing the amax history's length from {self.length} to {length}"
            (require_movable if self.is_sized else require_not_capturing)(what)

    def resize(self, length: int) -> None:
        if length != self.length:
            self.require_resizable(length)
            with bookkeeping():
                self.history = with_length(self.history, length)
        self.is_sized = True

    def copy_row(self, row: int, source: ScaleTable, source_row: int) -> None:
        if source.is_sized:
            self.resize(max(self.length, source.length) if self.is_sized else source.length)
        with bookkeeping():
            self.slots[row] = source.slots[source_row]
            self.history[row] = with_length(source.history[source_row], self.length)


class DeviceScales:
    def __init__(self, layers: int, device: torch.device) -> None:
        self.forward = ScaleTable(layers, FORWARD_SLOTS, device)
        self.backward = ScaleTable(layers, BACKWARD_SLOTS, device)
        self.residents = 0  # the layers on this device
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {"forward": self.forward, "backward": self.backward, "residents": self.residents}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.device = self.forward.slots.device
        self.subsets: dict[frozenset[int], Tensor] = {}  # rows that had a recipe of their own, on the device
        with bookkeeping():
            self.false_and_true = [self.forward.slots.new_full((1,), flag, dtype=torch.int32) for flag in (0, 1)]

    def resize(self, length: int) -> None:
        self.forward.resize(length)
        self.backward.resize(length)


class ModelScales:
    live: ClassVar[weakref.WeakSet[ModelScales]] = weakref.WeakSet()
    measured_at = 0  # when amaxes were last recorded or loaded; see inference/staleness.py
    calibrated_on: dict[str, Tensor] | None = None  # a sample of each parameter, while the amaxes are `calibrate`'s

    def __init__(self, layout: list[tuple[str, int, int]]) -> None:
        self.layout = layout  # each layer's name and weight shape
        self.devices: list[DeviceScales] = []
        self.recipe: DelayedScaling | None = None  # of the last update
        self.ran_in_foreign_function = False  # see runtime/checkpointing.py
        self.from_convert = False
        self.roundings: dict[int, torch.dtype] = {}  # by row, what the last call made of a float32 weight
        ModelScales.live.add(self)

    def note_new_amaxes(self) -> None:
        self.measured_at, self.calibrated_on = optimizer_steps.now(), None

    def on(self, device: torch.device) -> DeviceScales:
        for tables in self.devices:
            if tables.device == device:
                return tables
        self.devices.append(DeviceScales(len(self.layout), device))
        return self.devices[-1]

    def __getstate__(self) -> dict[str, Any]:
        # A recipe's callables need not pickle.
        return self.__dict__ | {"recipe": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"roundings": {}} | state)
        ModelScales.live.add(self)


class SharedCast:
    """The layers whose input, weights and gradients are each cast as one tensor: one layer, or a stack of siblings."""

    def __init__(self, rows: tuple[int, ...], device: torch.device) -> None:
        self.rows, self.size = rows, len(rows)
        self.layers: dict[int, weakref.ref[nn.Module]] = {}  # by position
        self.move(device)

    def __reduce__(self) -> Any:
        return SharedCast, (self.rows, torch.device("cpu")), {"rows_on_device": self.rows_on_device}

    def move(self, device: torch.device) -> None:
        with bookkeeping():
            self.rows_on_device = static_address(torch.tensor(self.rows, dtype=torch.int32, device=device))
        self.cache = WeightCache()


class LayerScales:
    """Where one layer's state lies, and how the layer was converted."""

    low_memory = False  # the user asked for it
    recast_if_sharded = False  # or else its FP8 transpose would be held whole

    def __init__(self, model: ModelScales, row: int, device: torch.device) -> None:
        self.model, self.row, self.tables = model, row, model.on(_real(device))
        self.tables.residents += 1
        self.alone = SharedCast((row,), self.tables.device)
        self.stack: SharedCast | None = None
        self.position = 0  # within the stack
        self.recast_in_backward = False  # rebuild FP8 operands in backward, where that saves memory
        self.quantizers: LinearQuantizers | None = None  # override the block's recipe

    def take_state(self, tables: DeviceScales, row: int) -> None:
        self.tables.forward.copy_row(self.row, tables.forward, row)
        self.tables.backward.copy_row(self.row, tables.backward, row)

    def casts(self) -> list[SharedCast]:
        return [self.alone] if self.stack is None else [self.alone, self.stack]

    def require_can_follow(self, device: torch.device) -> None:
        if _real(device) != self.tables.device and self.tables.forward.is_sized:
            require_movable(f"Moving a layer from {self.tables.device} to {device}")

    def follow(self, device: torch.device) -> None:
        """Moves the layer's state to its weight's device."""
        old, device = self.tables, _real(device)
        if device == old.device:
            return
        self.require_can_follow(device)
        self.tables = self.model.on(device)
        self.take_state(old, self.row)
        self.tables.residents += 1
        old.residents -= 1
        if not old.residents:
            self.model.devices.remove(old)
        for cast in self.casts():
            cast.move(device)
