"""Casts with one scale per tensor, and the guard. Nothing here reads a device value on the host."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from ...formats import E4M3, ENCODINGS, MAX_SCALE, MIN_SCALE, Encoding, encode, inverse_for, scale_for
from .. import layout as L
from .producers import produce

Five = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def padded(data: Tensor) -> Tensor:
    """A contiguous copy of an FP8 matrix, with zero columns up to a multiple of 16."""
    out = data.new_zeros(data.shape[0], L.round_up(data.shape[1]), dtype=torch.uint8)
    out[:, : data.shape[1]] = data.view(torch.uint8)
    return out.view(data.dtype)


def _orientations(values: Tensor, scale: Tensor, encoding: Encoding, wants: int) -> tuple[Tensor, Tensor]:
    data = encode(values, scale, encoding) if wants & (L.WANT_ROW | L.WANT_COL) else values
    return (
        padded(data) if wants & L.WANT_ROW else L.nothing(values),
        padded(data.t()) if wants & L.WANT_COL else L.nothing(values),
    )


def _stored_scale(slots: Tensor, target: float) -> tuple[Tensor, Tensor]:
    """The smallest scale of the layers that share the cast, moved to today's margin and format; and if it is set."""
    if not len(slots):
        return slots.new_ones(()), slots.new_zeros((), dtype=torch.bool)
    scales, targets = slots[:, L.SCALE], slots[:, L.TARGET]
    moved = torch.where(targets > 0, scales * torch.div(torch.full_like(targets, target), targets), scales)
    return moved.clamp(MIN_SCALE, MAX_SCALE).min(), (targets != 0).all()


def _underflows(magnitudes: Tensor, scale: Tensor, encoding: Encoding) -> Tensor:
    """Whether over an eighth of the non-zero values are subnormal, among those with row = column modulo 4."""
    rows, cols = magnitudes.shape
    if rows % 4 or cols % 4:
        magnitudes = F.pad(magnitudes, (0, -cols % 4, 0, -rows % 4))
    sample = magnitudes.reshape(L.ceil_div(rows, 4), 4, L.ceil_div(cols, 4), 4).diagonal(dim1=1, dim2=3)
    nonzero = sample != 0
    return 8 * (nonzero & (sample * scale < encoding.min_normal)).sum() > nonzero.sum()


def _judge(values: Tensor, encoding: Encoding, policy: int, target: float, slots: Tensor | None) -> Tensor:
    magnitudes = values.abs()
    amax = magnitudes.max() if values.numel() else values.new_zeros(())
    right = scale_for(amax, target, policy == L.CURRENT_POW2)
    stored, status = torch.ones_like(amax), torch.full_like(amax, L.FIRST)
    if slots is not None:
        stored, is_set = _stored_scale(slots, target)
        too_low = (right > 1.25 * stored) & _underflows(magnitudes, stored, encoding)
        clipped = amax * stored > 17 / 16 * encoding.max
        status = torch.where(
            is_set, torch.where(clipped, L.OVERFLOW, torch.where(too_low, L.UNDERFLOW, L.CLEAN)), status
        )
    status = torch.where(amax.isfinite(), torch.where(amax == 0, L.CLEAN, status), L.NONFINITE)
    if policy == L.GUARDED:
        scale = torch.where((status == L.CLEAN) | (status == L.NONFINITE), stored, right)
    else:
        scale = stored if policy == L.UNGUARDED else right
    return torch.stack([inverse_for(amax, scale), scale, amax, status])


def cast_tensor(
    inputs: list[Tensor],
    producer: int,
    variant: int,
    wants: int,
    encoding: int,
    policy: int,
    target: float,
    table: Tensor | None,
    layers: Tensor | None,
    role: int,
) -> Five:
    values, hidden = produce(inputs, producer, variant)
    info = _judge(values, ENCODINGS[encoding], policy, target, None if table is None else table[layers, role])
    row, col = _orientations(values, info[L.INFO_SCALE], ENCODINGS[encoding], wants)
    sums = values.sum(0) if wants & L.WANT_SUMS else L.nothing(values)
    if hidden is None or not wants & L.WANT_HIDDEN:
        return row, col, info, sums, L.nothing(values)
    return row, col, info, sums, padded(encode(hidden, inputs[-1][L.INFO_SCALE], E4M3).t())


def _record(table: Tensor, layers: Tensor, role: int, info: Tensor) -> None:
    # As bits, the counters survive the copies, and non-negative floats keep their order.
    # Through `data`, which like the kernel leaves the table's version alone; ops.py says why that matters.
    bits, status = table.data.view(torch.int32), info[L.INFO_STATUS]
    slots = bits[layers, role]
    amax = torch.where((status == L.SKIPPED) | (status == L.NONFINITE), 0.0, info[L.INFO_AMAX])
    slots[:, L.AMAX].clamp_(min=amax.view(torch.int32))
    events = [status != L.SKIPPED, status == L.OVERFLOW, status == L.UNDERFLOW, status == L.NONFINITE]
    slots[:, L.CASTS :] += torch.stack(events)
    bits[layers, role] = slots


def record(table: Tensor, layers: list[Tensor], roles: list[int], infos: list[Tensor]) -> None:
    for cast in zip(layers, roles, infos, strict=True):
        _record(table, *cast)


def record_gradient(table: Tensor, layers: Tensor, role: int, info: Tensor) -> Tensor:
    _record(table, layers, role, info)
    return info.clone()


def cast_and_record(
    inputs: list[Tensor],
    producer: int,
    variant: int,
    wants: int,
    encoding: int,
    policy: int,
    target: float,
    table: Tensor,
    layers: Tensor,
    role: int,
) -> Five:
    result = cast_tensor(inputs, producer, variant, wants, encoding, policy, target, table, layers, role)
    _record(table, layers, role, result[2])
    return result


def cast_fixed(
    inputs: list[Tensor], producer: int, variant: int, wants: int, encoding: int, info: Tensor, after: Tensor | None
) -> tuple[Tensor, Tensor]:
    return _orientations(produce(inputs, producer, variant)[0], info[L.INFO_SCALE], ENCODINGS[encoding], wants)


def keep_weight(
    weights: list[Tensor],
    policy: int,
    target: float,
    table: Tensor | None,
    layers: Tensor | None,
    role: int,
    refresh: Tensor,
    row: Tensor,
    col: Tensor,
    info: Tensor,
) -> None:
    fresh = cast_tensor(weights, L.ROWS, 0, L.WANT_ROW | L.WANT_COL, E4M3.code, policy, target, table, layers, role)
    replace = (refresh.reshape(()) != 0) | (info[L.INFO_SCALE] == 0)
    info[L.INFO_STATUS].fill_(L.SKIPPED)
    for kept, new in zip((row, col, info), fresh, strict=False):
        kept.view(torch.uint8).copy_(torch.where(replace, new.view(torch.uint8), kept.view(torch.uint8)))


def transpose(data: Tensor, cols: int, after: Tensor | None) -> Tensor:
    return padded(data[:, :cols].t())
