"""The update of histories and scales."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..formats import MAX_SCALE, MIN_SCALE, scale_for
from .enums import Slot
from .library import define, in_place

# From histories [layers, slots, length] to amaxes, and from amaxes and present scales to new scales.
PickAmax = Callable[[Tensor], Tensor]
PickScale = Callable[[Tensor, Tensor], Tensor]


def _usable(values: Tensor) -> Tensor:
    return torch.where(values.isfinite() & (values > 0), values, 0.0)


def update_table(
    all_slots: Tensor,
    all_history: Tensor,
    rows: Tensor | None,
    target: float,
    pick_amax: PickAmax,
    pick_scale: PickScale | None,
    calibrating: bool,
    is_forward: bool,
) -> None:
    chosen = slice(None) if rows is None else rows
    slots, history = all_slots[chosen], all_history[chosen]
    newest = torch.maximum(_usable(slots[..., Slot.AMAX]), _usable(history[..., 0]))
    ran = newest > 0
    seen = torch.cat([newest[..., None], history[..., 1:]], -1)
    peak = torch.maximum(slots[..., Slot.PEAK], newest) if calibrating else torch.zeros_like(newest)
    amax = _usable(pick_amax(_usable(seen)))
    if is_forward:
        amax = torch.maximum(amax, peak)
    scale = scale_for(amax, target) if pick_scale is None else pick_scale(amax, slots[..., Slot.SCALE].clone())
    # A callable can give an unusable amax or scale; the slot then keeps its scale.
    renewed = ran & (amax > 0) & (scale > 0)
    scale = scale.clamp(MIN_SCALE, MAX_SCALE)

    rolled = seen.roll(-1, -1)
    rolled[..., 0].zero_()
    all_history[chosen] = torch.where(ran[..., None], rolled, history)
    for column, mask, value in (
        (Slot.SCALE, renewed, scale),
        (Slot.SCALE_INV, renewed, scale.reciprocal()),
        (Slot.TARGET, renewed, torch.full_like(scale, target)),
        (Slot.AMAX, ran, torch.zeros_like(scale)),
        (Slot.PEAK, ran, peak),
    ):
        all_slots[chosen, :, column] = torch.where(mask, value, slots[..., column])


def largest(history: Tensor) -> Tensor:
    return history.amax(-1)


def latest(history: Tensor) -> Tensor:
    return history[..., 0]


def _update(
    forward_slots: Tensor,
    forward_history: Tensor,
    backward_slots: Tensor,
    backward_history: Tensor,
    rows: Tensor | None,
    forward_target: float,
    backward_target: float,
    most_recent: bool,
    calibrating: bool,
) -> None:
    pick = latest if most_recent else largest
    update_table(forward_slots, forward_history, rows, forward_target, pick, None, calibrating, True)
    update_table(backward_slots, backward_history, rows, backward_target, pick, None, calibrating, False)


update_op = define(
    "update(Tensor(a!) forward_slots, Tensor(b!) forward_history, Tensor(c!) backward_slots,"
    " Tensor(d!) backward_history, Tensor? rows, float forward_target, float backward_target, bool most_recent,"
    " bool calibrating) -> ()",
    _update,
    in_place,
)
