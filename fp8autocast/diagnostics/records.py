"""One record for each tensor of each layer, read from scaling state."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import nn

from ..kernels.enums import Role, Slot
from ..nn.layers import model_scales_of
from ..scaling.archive import Contents
from ..scaling.meta import COUNTERS, Arrays
from ..text import printable

INPUT, WEIGHT, GRAD_OUTPUT, OUTPUT = "input", "weight", "grad_output", "output"
WEIGHTED_GRAD = "weighted_grad"
_SLOTS = {
    INPUT: ("scaling_fwd", Role.INPUT),
    WEIGHT: ("scaling_fwd", Role.WEIGHT),
    GRAD_OUTPUT: ("scaling_bwd", Role.GRAD_OUTPUT),
    OUTPUT: ("scaling_fwd", Role.OUTPUT),
    WEIGHTED_GRAD: ("scaling_bwd", Role.WEIGHTED_GRAD),
}
# Repairs are frequent above this share of the casts, once there are enough of them to tell.
FREQUENT_RATE, FREQUENT_COUNT = 0.02, 5


@dataclass(frozen=True, eq=False)
class Record:
    layer: str
    tensor: str
    history: np.ndarray  # the amaxes on record, oldest first
    scale: float
    covered: float  # the amax that the scale was chosen for; zero if unknown
    casts: int
    overflows: int
    underflows: int
    nonfinite: int

    @property
    def name(self) -> str:
        return printable(self.layer) or "(root)"

    @property
    def amax(self) -> float:
        """The newest. A history of length 1 keeps none, but the scale came from it."""
        return float(self.history[-1]) if len(self.history) else self.covered

    @property
    def has_run(self) -> bool:
        return bool(self.casts or self.amax)

    @property
    def repairs(self) -> int:
        return self.overflows + self.underflows

    @property
    def repair_rate(self) -> float:
        return self.repairs / max(self.casts, self.repairs, 1)

    @property
    def is_repaired_often(self) -> bool:
        return self.repairs >= FREQUENT_COUNT and self.repair_rate > FREQUENT_RATE

    @cached_property
    def median(self) -> float:
        return float(np.median(self.history)) if len(self.history) else self.amax

    @cached_property
    def swing(self) -> float:
        """The largest amax on record over the median one."""
        return float(self.history.max()) / self.median if len(self.history) else 1.0

    @property
    def severity(self) -> tuple[float, ...]:
        if self.nonfinite:  # ties keep the model's order, which puts the source first
            return (self.nonfinite,)
        return 0, self.is_repaired_often, self.repair_rate, self.swing, self.has_run


def _record(layer: str, tensor: str, arrays: Arrays, slot: int) -> Record:
    # Row 0 is the step under way, which comes after all the others.
    history = np.roll(arrays["amax_history"][:, slot].astype(np.float64), -1)
    scale, target = float(arrays["scale"][slot]), float(arrays["scale_target"][slot])
    covered = target / scale if target > 0 and scale > 0 else 0.0
    counts = (int(arrays[name][slot]) for name in COUNTERS)
    return Record(layer, tensor, history[np.isfinite(history) & (history > 0)], scale, covered, *counts)


def records_of(contents: Contents) -> list[Record]:
    """In the model's order. What only `low_memory` or experts cast is listed only if it was."""
    found = [
        _record(layer, tensor, directions[direction], slot)
        for layer, directions in contents.items()
        for tensor, (direction, slot) in _SLOTS.items()
    ]
    return [record for record in found if record.tensor not in (OUTPUT, WEIGHTED_GRAD) or record.has_run]


def worst_first(records: list[Record]) -> list[Record]:
    return sorted(records, key=lambda record: record.severity, reverse=True)


def totals(records: list[Record]) -> dict[str, int]:
    return {name: sum(getattr(record, name) for record in records) for name in COUNTERS}


def repair_rate(records: list[Record]) -> float:
    repairs = sum(record.repairs for record in records)
    return repairs / max(totals(records)["casts"], repairs, 1)


def repair_counts(model: nn.Module) -> tuple[int, int]:
    """How many of the model's casts the guard has repaired so far, and how many there were. Waits for the device."""
    tables = [
        table
        for scales in model_scales_of(model)
        for on_device in scales.devices
        for table in (on_device.forward, on_device.backward)
    ]
    counters = [table.slots[..., Slot.CASTS : Slot.UNDERFLOWS + 1].cpu().numpy().view(np.uint32) for table in tables]
    casts, overflows, underflows = sum(
        (counts.sum((0, 1), np.int64) for counts in counters), np.zeros(3, np.int64)
    ).tolist()
    return overflows + underflows, casts
