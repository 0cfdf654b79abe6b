"""Casts with one scale per tensor.

`after` is never read. It keeps a compiler from moving a backward op into forward, which would then hold its result.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats import E4M3, ENCODINGS, encode
from . import guard
from .enums import Granularity, Policy, ProducerKind, Stat, Status
from .library import define, in_place
from .producers import Activation, Producer
from .quantized import CastOutputs, CastResult, Quantized, empty_data, joined_bytes, padded, round_up

PRODUCER = "Tensor[] inputs, int producer, int variant"
OUTPUTS = "bool want_data, bool want_data_t, bool want_sums, bool want_hidden_t"
NO_OUTPUTS = CastOutputs(data=False)


class ScaleAccess(NamedTuple):
    """Where a cast reads its scale, and where it reports its amax.

    Compiled forward passes read a snapshot of the table, and report to the table itself.
    """

    table: Tensor
    amax_out: Tensor | None  # None records nothing
    rows: Tensor  # int32: the layers that share the cast
    may_rerun: bool = False  # a compiler may repeat the cast in backward, so a separate op reports its amax


class CastCall(NamedTuple):
    """The arguments of cast_tensor."""

    inputs: list[Tensor]
    producer: int
    variant: int
    want_data: bool
    want_data_t: bool
    want_sums: bool
    want_hidden_t: bool
    encoding: int
    policy: int
    target: float
    table: Tensor | None
    rows: Tensor | None
    role: int
    amax_out: Tensor | None


def _orientations(values: Tensor, stats: Tensor, encoding: int, plain: bool, transposed: bool) -> tuple[Any, Any]:
    data = encode(values, stats[Stat.SCALE], ENCODINGS[encoding]) if plain or transposed else values
    return padded(data) if plain else None, padded(data.t()) if transposed else None


def _cast(*args: Any) -> tuple[Any, ...]:
    call = CastCall(*args)
    x = Producer(call.inputs, call.producer, call.variant)
    values, hidden = x.reference()
    slots = None if call.table is None else call.table[call.rows, call.role]
    stats = guard.judge(values, ENCODINGS[call.encoding], call.policy, call.target, slots)
    if call.amax_out is not None and call.rows is not None:
        guard.record(call.amax_out, call.rows, call.role, stats)
    data, data_t = _orientations(values, stats, call.encoding, call.want_data, call.want_data_t)
    hidden_t = None
    if hidden is not None and call.want_hidden_t:
        _, hidden_t = _orientations(hidden, call.inputs[-1], E4M3.code, False, True)
    return data, data_t, stats, x.sums(values) if call.want_sums else None, hidden_t


def fake_cast(inputs: list[Tensor], producer: int, variant: int, *rest: Any) -> tuple[Any, ...]:
    want_data, want_data_t, want_sums, want_hidden_t, encoding, *_ = rest
    x, (rows, cols) = inputs[0], Producer(inputs, producer, variant).shape()
    return (
        empty_data(x, want_data, rows, cols, encoding),
        empty_data(x, want_data_t, cols, rows, encoding),
        x.new_empty(4, dtype=torch.float32),
        x.new_empty(rows if producer == ProducerKind.ROUTED_GRAD else cols, dtype=torch.float32) if want_sums else None,
        empty_data(x, want_hidden_t, cols // 2 if Activation.of(variant).gated else cols, rows),
    )


def _cast_fixed(
    inputs: list[Tensor], producer: int, variant: int, transposed: bool, encoding: int, stats: Tensor, after: object
) -> Tensor:
    values, _ = Producer(inputs, producer, variant).reference()
    return _orientations(values, stats, encoding, not transposed, transposed)[transposed]


def _fake_cast_fixed(inputs: list[Tensor], producer: int, variant: int, transposed: bool, *rest: Any) -> Tensor:
    (encoding, *_), (rows, cols) = rest, Producer(inputs, producer, variant).shape()
    return empty_data(inputs[0], True, *((cols, rows) if transposed else (rows, cols)), encoding)


def _record(table: Tensor, rows: Tensor, roles: list[int], stats: list[Tensor]) -> None:
    for role, own_stats in zip(roles, stats, strict=True):
        guard.record(table, rows, role, own_stats)


def _record_rows(table: Tensor, rows: Tensor, role: int, inverses: Tensor) -> None:
    amax = torch.cat([inverses, inverses.new_zeros(1)]).max() * E4M3.max
    status = torch.where(amax.isfinite(), Status.CLEAN, Status.NON_FINITE)
    guard.record(table, rows, role, torch.stack([amax, amax, amax, status]))


def _record_gradient(table: Tensor, rows: Tensor, role: int, stats: Tensor) -> Tensor:
    guard.record(table, rows, role, stats)
    return stats.clone()


def _fill_cache(weights: list[Tensor], variant: int, *rest: Any) -> None:
    *settings, refresh, data, data_t, stats = rest
    fresh = _cast(weights, ProducerKind.ROWS, variant, *CastOutputs(data_t=True), E4M3.code, *settings, None)
    replace = (refresh.reshape(()) != 0) | (stats[Stat.SCALE] == 0)
    stats[Stat.STATUS].fill_(Status.SKIPPED)
    for cached, new in zip((data, data_t, stats), fresh, strict=False):
        cached.view(torch.uint8).copy_(torch.where(replace, new.view(torch.uint8), cached.view(torch.uint8)))


def _transpose(parts: list[Tensor], cols: int, after: object) -> Tensor:
    return padded(joined_bytes(parts)[:, :cols].t())


def _fake_transpose(parts: list[Tensor], cols: int, after: object) -> Tensor:
    return parts[0].new_empty(cols, round_up(sum(part.shape[0] for part in parts)))


# The next two add to amaxes and counters, which no graph reads, without declaring it.
# Declared, each compiled call bumps the table's version, and torch then refuses it in the backward pass of any layer
# whose checkpoint recomputes a random op, attention included.
cast_op = define(
    f"cast_tensor({PRODUCER}, {OUTPUTS}, int encoding, int policy, float target, Tensor? table, Tensor? rows, int role,"
    " Tensor? amax_out) -> (Tensor? data, Tensor? data_t, Tensor stats, Tensor? sums, Tensor? hidden_t)",
    _cast,
    fake_cast,
)
# Returns a copy of `stats`. Use that from there on, or a compiler drops the call.
record_gradient_op = define(
    "record_gradient(Tensor table, Tensor rows, int role, Tensor stats) -> Tensor",
    _record_gradient,
    lambda table, rows, role, stats: torch.empty_like(stats),
)
record_op = define("record(Tensor(a!) table, Tensor rows, int[] roles, Tensor[] stats) -> ()", _record, in_place)
# For an E4M3 matrix whose rows have these inverse scales.
record_rows_op = define(
    "record_rows(Tensor(a!) table, Tensor rows, int role, Tensor inverses) -> ()", _record_rows, in_place
)
cast_fixed_op = define(
    f"cast_fixed({PRODUCER}, bool transposed, int encoding, Tensor stats, Tensor? after) -> Tensor",
    _cast_fixed,
    _fake_cast_fixed,
)
# Casts into the given buffers, unless int32 `refresh` holds zero and `stats` already has a scale.
fill_cache_op = define(
    "fill_cache(Tensor[] weights, int variant, int policy, float target, Tensor? table, Tensor? rows, int role,"
    " Tensor refresh, Tensor(a!) data, Tensor(b!) data_t, Tensor(c!) stats) -> ()",
    _fill_cache,
    in_place,
)
# Of the first `cols` columns of FP8 matrices, stacked by rows. All but the last have a multiple of 16 rows.
transpose_op = define("transpose(Tensor[] parts, int cols, Tensor? after) -> Tensor", _transpose, _fake_transpose)


def record(scales: ScaleAccess | None, role: int, stats: Tensor) -> None:
    """Reports a cast's amax and the guard's verdict, if the call records."""
    if scales is not None and scales.amax_out is not None:
        record_op(scales.amax_out, scales.rows, [role], [stats])


def cast_tensor(
    x: Producer,
    outputs: CastOutputs,
    encoding: int,
    policy: int,
    target: float,
    scales: ScaleAccess | None = None,
    role: int = 0,
) -> CastResult:
    """Two launches: the cast, and the guard, which returns at once or casts again. `target` is the amax's new size."""
    table, amax_out, rows, may_rerun = scales or (None, None, None, False)
    slots = table, rows, role, None if may_rerun else amax_out
    data, data_t, stats, sums, hidden_t = cast_op(*x, *outputs, encoding, policy, target, *slots)
    if may_rerun:
        record(scales, role, stats)
    hidden = Quantized(hidden_t, x.tensors[-1] if outputs.hidden_t else stats, Granularity.TENSOR)
    return CastResult(Quantized(data, stats, Granularity.TENSOR, data_t, stats), sums, hidden)


def cast_fixed(
    x: Producer, stats: Tensor, encoding: int = E4M3.code, *, transposed: bool = False, after: Tensor | None = None
) -> Quantized:
    """One launch with the scale in `stats`: no measuring and no guard."""
    return Quantized(cast_fixed_op(*x, transposed, encoding, stats, after), stats, Granularity.TENSOR)


def measure(matrix: Tensor) -> Tensor:
    """The stats of a cast that writes nothing, with a scale of one."""
    return cast_tensor(Producer([matrix]), NO_OUTPUTS, E4M3.code, Policy.UNGUARDED, 448.0).matrix.scale
