"""FP8TensorMeta: the scaling state of one layer in one direction."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import MetaError, RecipeError, StateError
from ..kernels.enums import BACKWARD_SLOTS, FORWARD_SLOTS, SLOT_WIDTH, Slot
from ..process import require_movable
from ..recipe import MAX_HISTORY, DelayedScaling, as_recipe
from ..torch_private import bookkeeping
from .tables import LayerScales, ScaleTable, with_length
from .update import update_tables

REQUIRED = ("scale", "scale_inv", "amax_history")
FLOAT_COLUMNS = {
    "scale": Slot.SCALE,
    "scale_inv": Slot.SCALE_INV,
    "scale_target": Slot.TARGET,
    "calibration_amax": Slot.PEAK,
}
COUNTERS = ("casts", "overflows", "underflows", "nonfinite")
FIELDS = (*FLOAT_COLUMNS, "amax_history", *COUNTERS)
MAX_GEMMS = 1024
Arrays = dict[str, np.ndarray]


def check_form(name: str, shape: tuple[int, ...], dtype: np.dtype, slots: int) -> None:
    """What can be checked of a field before its data is read."""
    if dtype.kind not in ("iu" if name in COUNTERS else "f"):
        raise MetaError(f"{name} has type {dtype}; expected {'integers' if name in COUNTERS else 'float32'}.")
    if name != "amax_history":
        if shape != (slots,):
            raise MetaError(f"{name} has shape {shape}; expected ({slots},).")
    elif len(shape) != 2 or shape[1] != slots or not 1 <= shape[0] <= MAX_HISTORY:
        raise MetaError(f"amax_history has shape {shape}; expected (1 to {MAX_HISTORY}, {slots}).")


def validated(data: Mapping[str, Any], slots: int | None) -> Arrays:
    """Every field, checked, as float32 or uint32. Those beyond REQUIRED get defaults."""
    if not isinstance(data, Mapping):
        raise MetaError(f"Expected a dict of arrays as to_numpy() gives, got {type(data).__name__}.")
    if missing := [name for name in REQUIRED if name not in data]:
        raise MetaError(f"{', '.join(missing)} is missing; expected the arrays that to_numpy() gives.")
    try:
        arrays = {name: np.asarray(data[name]) for name in FIELDS if name in data}
    except (ValueError, TypeError, RuntimeError) as error:
        raise MetaError(f"Expected numpy arrays as to_numpy() gives: {error}") from error
    slots = arrays["scale"].size if slots is None else slots
    for name, array in arrays.items():
        check_form(name, array.shape, array.dtype, slots)
        with np.errstate(all="ignore"):
            arrays[name] = array.astype(np.uint32 if name in COUNTERS else np.float32)
            usable = np.isfinite(arrays[name]) & (arrays[name] > 0 if name in ("scale", "scale_inv") else True)
            usable &= array >= (-1 if name == "scale_target" else 0)
        if name in COUNTERS and array.size and array.max() > np.iinfo(np.uint32).max:
            raise MetaError(f"{name} holds {array.max()}; a counter has 32 bits.")
        if not usable.all():
            bound = "positive" if name in ("scale", "scale_inv") else "not negative"
            raise MetaError(f"{name} holds {array[~usable][0]}; its values must be finite and {bound}.")
    if not np.allclose(arrays["scale"].astype(np.float64) * arrays["scale_inv"], 1, rtol=1e-3):
        raise MetaError(f"scale_inv {arrays['scale_inv']} is not the inverse of scale {arrays['scale']}.")
    has_run = (arrays["scale"] != 1) | (arrays["amax_history"][1:] > 0).any(0)
    arrays.setdefault("scale_target", -has_run.astype(np.float32))
    arrays.setdefault("calibration_amax", np.zeros(slots, np.float32))
    return {name: np.zeros(slots, np.uint32) for name in COUNTERS} | arrays


def as_arrays(slots: np.ndarray, history: np.ndarray) -> Arrays:
    """One row of a table, already on the host, as `to_numpy` shows it."""
    arrays = {name: slots[:, column].copy() for name, column in FLOAT_COLUMNS.items()}
    arrays["amax_history"] = history.T.copy()
    arrays["amax_history"][0] = np.maximum(history[:, 0], slots[:, Slot.AMAX])
    return arrays | {name: slots[:, Slot.CASTS + i].copy().view(np.uint32) for i, name in enumerate(COUNTERS)}


def write_row(table: ScaleTable, row: int, arrays: Arrays) -> None:
    slots = np.zeros((len(arrays["scale"]), SLOT_WIDTH), np.float32)
    for name, column in FLOAT_COLUMNS.items():
        slots[:, column] = arrays[name]
    for i, name in enumerate(COUNTERS):
        slots.view(np.uint32)[:, Slot.CASTS + i] = arrays[name]
    with bookkeeping():
        table.slots[row] = torch.from_numpy(slots)
        table.history[row] = with_length(torch.from_numpy(arrays["amax_history"].T.copy()), table.length)


class FP8TensorMeta:
    """Scales and amax history, with slots input, weight, output (forward) or grad_output, grad_input (backward).

    A layer's metas are live views of its model's storage. One made directly owns its storage after `prepare`.
    """

    def __init__(self, is_forward: bool) -> None:
        self.is_forward = bool(is_forward)
        self._layer: LayerScales | None = None
        self._own: ScaleTable | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _layer=state.get("_layer") or state.get("_site"))  # its name until 0.1.1

    @classmethod
    def _of(cls, layer: LayerScales, is_forward: bool) -> FP8TensorMeta:
        meta = cls(is_forward)
        meta._layer = layer
        return meta

    def _place(self) -> tuple[ScaleTable, int]:
        if self._layer is not None:
            return self._layer.tables.forward if self.is_forward else self._layer.tables.backward, self._layer.row
        if self._own is None:
            raise StateError("This FP8TensorMeta has no storage yet; call prepare(num_gemms, amax_history_len) first.")
        return self._own, 0

    @property
    def _slots_per_gemm(self) -> int:
        return FORWARD_SLOTS if self.is_forward else BACKWARD_SLOTS

    @property
    def is_initialized(self) -> bool:
        """Whether it has storage."""
        return self._layer is not None or self._own is not None

    @property
    def scale(self) -> Tensor:
        table, row = self._place()
        return table.slots[row, :, Slot.SCALE]

    @property
    def scale_inv(self) -> Tensor:
        table, row = self._place()
        return table.slots[row, :, Slot.SCALE_INV]

    @property
    def amax_history(self) -> Tensor:
        """[length, slots]. Row 0 takes in the casts since the last update when this property is read."""
        table, row = self._place()
        with bookkeeping():
            table.history[row, :, 0].clamp_(min=table.slots[row, :, Slot.AMAX])
            table.slots[row, :, Slot.AMAX].zero_()
        return table.history[row].t()

    def prepare(self, num_gemms: int, amax_history_len: int, *, device: torch.device | str | None = None) -> None:
        """Allocates the slots, or changes the history's length and keeps its newest values."""
        length = DelayedScaling(amax_history_len=amax_history_len).amax_history_len
        if isinstance(num_gemms, bool) or not isinstance(num_gemms, int) or not 1 <= num_gemms <= MAX_GEMMS:
            raise RecipeError(f"num_gemms={num_gemms!r} is not valid; pass an integer from 1 to {MAX_GEMMS}.")
        slots = num_gemms * self._slots_per_gemm
        if not self.is_initialized:
            self._own = ScaleTable(1, slots, torch.device(device or torch.get_default_device()), length)
        table, _ = self._place()
        if table.slots.shape[1] != slots:
            if self._own is None:
                raise RecipeError(f"num_gemms={num_gemms} is not valid for a layer's meta, which has one; pass 1.")
            require_movable(f"Changing num_gemms to {num_gemms}")
            self._own, shared = ScaleTable(1, slots, table.slots.device, table.length), min(slots, table.slots.shape[1])
            self._own.slots[:, :shared], self._own.history[:, :shared] = (
                table.slots[:, :shared],
                table.history[:, :shared],
            )
        self._place()[0].resize(length)

    def to_numpy(self) -> Arrays:
        """A copy of the state: `scale`, `scale_inv`, `amax_history`, and the fields that docs/recipes.md lists."""
        table, row = self._place()
        return as_arrays(table.slots[row].cpu().numpy(), table.history[row].cpu().numpy())

    def from_numpy(self, data: Mapping[str, Any]) -> None:
        """Copies `data` in place, after checking all of it."""
        arrays = validated(data, self._place()[0].slots.shape[1] if self.is_initialized else None)
        length, slots = arrays["amax_history"].shape
        if not self.is_initialized:
            if not slots or slots % self._slots_per_gemm:
                raise MetaError(f"scale has {slots} slots; expected a multiple of {self._slots_per_gemm}.")
            self.prepare(slots // self._slots_per_gemm, length)
        table, row = self._place()
        # Other layers share the table, and must not lose history.
        table.resize(max(length, table.length) if table.is_sized and len(table.slots) > 1 else length)
        write_row(table, row, arrays)


def amax_and_scale_update(meta: FP8TensorMeta, recipe: DelayedScaling) -> None:
    """Updates one meta in place, as a block's exit does for a whole model."""
    if not isinstance(meta, FP8TensorMeta):
        raise MetaError(f'meta is a {type(meta).__name__}; pass an FP8TensorMeta, such as fp8_meta["scaling_fwd"].')
    delayed = as_recipe(recipe).delayed
    if delayed is None:
        raise RecipeError(f"recipe={recipe!r} keeps no history; pass a DelayedScaling.")
    table, row = meta._place()
    table.resize(delayed.amax_history_len)
    absent = ScaleTable(len(table.slots), 0, table.slots.device)
    with bookkeeping():
        # The caller writes row 0 here, with no cast in between to keep out what is not finite.
        table.history[row, :, 0].nan_to_num_(0.0, 0.0, 0.0).clamp_(min=0)
        rows = torch.full((1,), row, dtype=torch.int32, device=table.slots.device)
        forward, backward = (table, absent) if meta.is_forward else (absent, table)
        update_tables(forward, backward, rows, delayed, calibrating=False)
