"""The guard, in plain torch: it judges a stored scale by the tensor that was cast, and the outcome is recorded.

csrc/kernels/guard.cuh does the same on a GPU. Nothing here reads a device value on the host.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from ..formats import MAX_SCALE, MIN_SCALE, Encoding, inverse_for, scale_for
from .enums import Policy, Slot, Stat, Status
from .quantized import ceil_div


def _stored_scale(slots: Tensor, target: float) -> tuple[Tensor, Tensor]:
    """The smallest scale of the layers that share the cast, moved to today's margin and format; and if it is set."""
    if not len(slots):
        return slots.new_ones(()), slots.new_zeros((), dtype=torch.bool)
    scales, targets = slots[:, Slot.SCALE], slots[:, Slot.TARGET]
    moved = torch.where(targets > 0, scales * torch.div(torch.full_like(targets, target), targets), scales)
    return moved.clamp(MIN_SCALE, MAX_SCALE).min(), (targets != 0).all()


def _underflows(magnitudes: Tensor, scale: Tensor, encoding: Encoding) -> Tensor:
    """Whether over an eighth of the non-zero values are subnormal, among those with row = column modulo 4."""
    rows, cols = magnitudes.shape
    if rows % 4 or cols % 4:
        magnitudes = F.pad(magnitudes, (0, -cols % 4, 0, -rows % 4))
    sample = magnitudes.reshape(ceil_div(rows, 4), 4, ceil_div(cols, 4), 4).diagonal(dim1=1, dim2=3)
    nonzero = sample != 0
    return 8 * (nonzero & (sample * scale < encoding.min_normal)).sum() > nonzero.sum()


def judge(values: Tensor, encoding: Encoding, policy: int, target: float, slots: Tensor | None) -> Tensor:
    """The cast's stats, with the scale to use. That suits the finite values, whatever the others are."""
    magnitudes = values.abs()
    seen = magnitudes.max() if values.numel() else values.new_zeros(())
    amax = magnitudes.nan_to_num(0, 0).max() if values.numel() else seen
    right = scale_for(amax, target, policy == Policy.CURRENT_POW2)
    stored, status = torch.ones_like(amax), torch.full_like(amax, Status.FIRST)
    if slots is not None:
        stored, is_set = _stored_scale(slots, target)
        too_low = (right > 1.25 * stored) & _underflows(magnitudes, stored, encoding)
        clipped = amax * stored > 17 / 16 * encoding.max
        verdict = torch.where(clipped, Status.OVERFLOW, torch.where(too_low, Status.UNDERFLOW, Status.CLEAN))
        status = torch.where(is_set, verdict, status)
    status = torch.where(amax == 0, Status.CLEAN, status)
    if policy == Policy.GUARDED:
        scale = torch.where(status == Status.CLEAN, stored, right)
    else:
        scale = stored if policy == Policy.UNGUARDED else right
    return torch.stack([inverse_for(seen, scale), scale, seen, status.where(seen.isfinite(), Status.NON_FINITE)])


def record(table: Tensor, rows: Tensor, role: int, stats: Tensor) -> None:
    # As bits, the counters survive the copies, and non-negative floats keep their order.
    # Through `data`, which like the kernel leaves the table's version alone; cast.py says why that matters.
    bits, status = table.data.view(torch.int32), stats[Stat.STATUS]
    slots = bits[rows, role]
    amax = torch.where((status == Status.SKIPPED) | (status == Status.NON_FINITE), 0.0, stats[Stat.AMAX])
    slots[:, Slot.AMAX].clamp_(min=amax.view(torch.int32))
    counted = Status.OVERFLOW, Status.UNDERFLOW, Status.NON_FINITE
    slots[:, Slot.CASTS :] += torch.stack([status != Status.SKIPPED, *(status == verdict for verdict in counted)])
    bits[rows, role] = slots
