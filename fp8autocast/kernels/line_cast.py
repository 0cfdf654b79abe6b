"""Casts with a scale for each row or block. The two orientations then have different scales, and different bytes."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ..formats import E4M3, ENCODINGS, Encoding, encode, inverse_for, scale_for
from .cast import OUTPUTS, PRODUCER, fake_cast
from .enums import TILE, Granularity
from .library import define
from .producers import Producer
from .quantized import BLOCKS, CastOutputs, CastResult, Quantized, empty_scales, padded, spread, to_layout


def cast_values(values: Tensor, encoding: Encoding, granularity: int, pow2: bool) -> tuple[Tensor, Tensor]:
    rows, cols = values.shape
    if granularity == Granularity.ROW:
        amax = values.abs().amax(1) if cols else values.new_zeros(rows)
        scale = scale_for(amax, encoding.max, pow2)
        return padded(encode(values, scale[:, None], encoding)), inverse_for(amax, scale)
    height, width = BLOCKS[granularity]
    tiles = F.pad(values.abs(), (0, -cols % TILE, 0, -rows % TILE))
    amax = tiles.reshape(tiles.shape[0] // height, height, tiles.shape[1] // width, width).amax((1, 3))
    scale = scale_for(amax, encoding.max, pow2 or granularity == Granularity.MX)
    data = encode(values, spread(scale, granularity, rows, cols), encoding)
    return padded(data), to_layout(inverse_for(amax, scale), granularity, rows)


def _cast_lines(inputs: list[Tensor], producer: int, variant: int, *rest: Any) -> tuple[Any, ...]:
    want_data, want_data_t, want_sums, want_hidden_t, encoding, granularity, pow2, _after = rest
    values, hidden = Producer(inputs, producer, variant).reference()

    def cast_if(wanted: bool, matrix: Tensor, into: Encoding) -> tuple[Any, Any]:
        return cast_values(matrix, into, granularity, pow2) if wanted else (None, None)

    return (
        *cast_if(want_data, values, ENCODINGS[encoding]),
        *cast_if(want_data_t, values.t(), ENCODINGS[encoding]),
        values.sum(0) if want_sums else None,
        *cast_if(want_hidden_t, (values if hidden is None else hidden).t(), E4M3),
    )


def _fake_cast_lines(*args: Any) -> tuple[Any, ...]:
    *_, granularity, _pow2, _after = args
    data, data_t, _stats, sums, hidden_t = fake_cast(*args)

    def with_scales(matrix: Tensor) -> tuple[Any, Any]:
        return matrix, None if matrix is None else empty_scales(matrix, granularity)

    return *with_scales(data), *with_scales(data_t), sums, *with_scales(hidden_t)


cast_lines_op = define(
    f"cast_lines({PRODUCER}, {OUTPUTS}, int encoding, int granularity, bool pow2, Tensor? after) -> (Tensor? data,"
    " Tensor? scale, Tensor? data_t, Tensor? scale_t, Tensor? sums, Tensor? hidden_t, Tensor? hidden_scale)",
    _cast_lines,
    _fake_cast_lines,
)


def cast_lines(
    x: Producer, outputs: CastOutputs, encoding: int, granularity: int, pow2: bool, after: Tensor | None = None
) -> CastResult:
    data, scale, data_t, scale_t, sums, hidden_t, hidden_scale = cast_lines_op(
        *x, *outputs, encoding, granularity, pow2, after
    )
    matrix = Quantized(data, scale, granularity, data_t, scale_t)
    return CastResult(matrix, sums, Quantized(hidden_t, hidden_scale, granularity))
