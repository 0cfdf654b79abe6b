"""Where the tokens of a mixture of experts go, and the sum that brings them back.

Each of a token's choices is a *slot*. Slots are sorted by expert into *rows*, and each expert's rows are padded with
zeros to whole tiles, so that no tile of a GEMM has two experts. There is room for any routing, so no shape depends
on it, and the host never learns it.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import E4M3
from .cast import PRODUCER
from .enums import TILE, Granularity, ProducerKind
from .library import define
from .line_cast import cast_values
from .producers import Producer
from .quantized import empty_data, padded, round_up


class Routing(NamedTuple):
    """All are int32, with -1 for none."""

    rows: Tensor  # [tokens, choices]: each slot's row
    slots: Tensor  # each row's slot
    tokens: Tensor  # each row's token
    experts: Tensor  # each tile's expert
    starts: Tensor  # each expert's first tile, and then the number of tiles in use

    def per_slot(self) -> Routing:
        """As if each slot were a token."""
        return Routing(self.rows.view(-1, 1), self.slots, self.slots, self.experts, self.starts)

    def per_row(self, of_slots: Tensor, factors: Tensor | None = None) -> Tensor:
        """A float32 for each slot, by rows, and times the rows' factors."""
        return take_op(of_slots, self.slots, factors)

    def per_choice(self, of_rows: Tensor) -> Tensor:
        """A float32 for each row, by slots."""
        return take_op(of_rows, self.rows, None)


def _tiles(slots: int, experts: int) -> int:
    return slots // TILE + torch.sym_min(experts, slots) + 1


def _route(choices: Tensor, experts: int) -> tuple[Tensor, ...]:
    flat, tiles, device = choices.flatten(), _tiles(choices.numel(), experts), choices.device
    keys = flat.where((flat >= 0) & (flat < experts), experts)
    keys, order = keys.sort(stable=True)
    firsts = torch.searchsorted(keys, torch.arange(experts + 1, dtype=keys.dtype, device=device))
    starts = torch.constant_pad_nd(((firsts.diff() + (TILE - 1)) // TILE).cumsum(0), (1, 0))
    places = torch.arange(len(flat), device=device) + (starts * TILE - firsts)[keys]
    places = places.where(keys < experts, -1)
    rows = torch.empty_like(places).scatter_(0, order, places).int()
    slots = rows.new_full((tiles * TILE,), -1).index_put_((places,), order.int())
    slots[-1:] = -1  # the spare tile's last row, which the skipped slots wrote to
    owners = torch.searchsorted(starts[1:], torch.arange(tiles, device=device), right=True, out_int32=True)
    tokens = slots.div(max(choices.shape[1], 1), rounding_mode="floor")
    return rows.view(choices.shape), slots, tokens, owners.where(owners < experts, -1), starts.int()


def _fake_route(choices: Tensor, experts: int) -> tuple[Tensor, ...]:
    tiles = _tiles(choices.numel(), experts)
    shapes = choices.shape, (tiles * TILE,), (tiles * TILE,), (tiles,), (experts + 1,)
    return tuple(choices.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _combine(matrix: Tensor, rows: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    total = matrix.new_zeros(len(rows), matrix.shape[1], dtype=torch.float32)
    for choice in range(rows.shape[1]):
        factor = None if weights is None else weights[:, choice]
        total += gathered(matrix, rows[:, choice], factor).reference()[0]
    return total.to(dtype)


def _take(values: Tensor, places: Tensor, factors: Tensor | None) -> Tensor:
    return gathered(values.reshape(-1, 1), places.flatten(), factors).reference()[0].view(places.shape)


def _cast_hidden(inputs: list[Tensor], producer: int, variant: int) -> tuple[Tensor, Tensor]:
    values, _ = Producer(inputs, producer, variant).reference()
    data, scale = cast_values(values, E4M3, Granularity.ROW, False)
    return data, scale.where(values.any(1), 0)


def _fake_cast_hidden(inputs: list[Tensor], producer: int, variant: int) -> tuple[Tensor, Tensor]:
    rows, cols = Producer(inputs, producer, variant).shape()
    return empty_data(inputs[0], True, rows, cols), inputs[0].new_empty(rows, dtype=torch.float32)


def _gather_bytes(data: Tensor, places: Tensor, transposed: bool, after: object) -> Tensor:
    rows = gathered(data.view(torch.uint8), places).reference()[0].to(torch.uint8).view(data.dtype)
    return padded(rows.t() if transposed else rows)


def _fake_gather_bytes(data: Tensor, places: Tensor, transposed: bool, after: object) -> Tensor:
    rows, cols = (data.shape[1], places.shape[0]) if transposed else (places.shape[0], data.shape[1])
    return data.new_empty(rows, round_up(cols))


# A choice that is no expert's index is skipped. An expert's rows keep the order of their slots.
route_op = define(
    "route(Tensor choices, int experts) -> (Tensor rows, Tensor slots, Tensor tokens, Tensor experts, Tensor starts)",
    _route,
    _fake_route,
)
# For each token, the sum of its rows times their float32 weights, in float32 and in the order of its choices.
combine_op = define(
    "combine(Tensor matrix, Tensor rows, Tensor? weights, ScalarType dtype) -> Tensor",
    _combine,
    lambda matrix, rows, weights, dtype: matrix.new_empty(rows.shape[0], matrix.shape[1], dtype=dtype),
)
# `values.flatten()[places] * factors` in float32, with zeros for places outside them.
take_op = define(
    "take(Tensor values, Tensor places, Tensor? factors) -> Tensor",
    _take,
    lambda values, places, factors: values.new_empty(places.shape, dtype=torch.float32),
)
# E4M3 with an inverse scale for each row. That of a row of zeros is zero, so that it can also serve as a weight.
cast_hidden_op = define(f"cast_hidden({PRODUCER}) -> (Tensor data, Tensor scale)", _cast_hidden, _fake_cast_hidden)
# `gathered` for a matrix that is in FP8 with one scale. Casting each token once and copying it takes half the time.
gather_bytes_op = define(
    "gather_bytes(Tensor data, Tensor places, bool transposed, Tensor? after) -> Tensor",
    _gather_bytes,
    _fake_gather_bytes,
)


def gathered(matrix: Tensor, rows: Tensor, weights: Tensor | None = None) -> Producer:
    """Those rows of the matrix, each times a float32 weight; zeros for a row that it does not have."""
    return Producer([matrix, rows] if weights is None else [matrix, rows, weights], ProducerKind.GATHER)
