"""Casts with a scale per row or per block, and the layouts of those scales."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from ...formats import E4M3, ENCODINGS, Encoding, encode, inverse_for, scale_for
from .. import layout as L
from .producers import produce
from .tensor_cast import padded

BLOCKS = {L.BLOCK_1X128: (1, L.TILE), L.BLOCK_128X128: (L.TILE, L.TILE), L.MX: (1, L.MX_BLOCK)}


def _spread(grid: Tensor, granularity: int, rows: int, cols: int) -> Tensor:
    height, width = BLOCKS[granularity]
    return grid.repeat_interleave(height, 0)[:rows].repeat_interleave(width, 1)[:, :cols]


def _to_layout(grid: Tensor, granularity: int, rows: int) -> Tensor:
    if granularity == L.BLOCK_1X128:
        return grid[:rows].t().clone(memory_format=torch.contiguous_format)
    if granularity == L.BLOCK_128X128:
        return F.pad(grid, (0, -grid.shape[1] % 4), value=1.0)
    # E8M0 exponents in tiles of 128 rows by 4 scales, with the rows interleaved by 32.
    exponents = (grid.view(torch.int32) >> 23).to(torch.uint8)
    return exponents.reshape(grid.shape[0] // L.TILE, 4, 32, grid.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def _mx_grid(scale: Tensor, rows: int, cols: int) -> Tensor:
    down, across = L.ceil_div(rows, L.TILE), L.ceil_div(cols, L.TILE)
    exponents = scale.reshape(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(down * L.TILE, across * 4)
    return torch.where(exponents == 255, torch.nan, (exponents.int() << 23).view(torch.float32))


def mx_in_bfloat16(data: Tensor, scale: Tensor) -> Tensor:
    """An MX operand's values. bfloat16 has the bits and the range of any FP8 number times a power of two."""
    rows, cols = data.shape
    # Operands are padded to 16 columns, which is half a block.
    halves = _mx_grid(scale, rows, cols)[:rows].bfloat16().repeat_interleave(2, 1)[:, : cols // 16, None]
    return data.bfloat16().reshape(rows, cols // 16, 16).mul_(halves).reshape(rows, cols)


def inverse_scales(scale: Tensor, granularity: int, rows: int, cols: int) -> Tensor:
    """An operand's inverse scales in float32, broadcastable to [rows, cols]."""
    if granularity == L.TENSOR:
        return scale.flatten()[0]
    if granularity == L.ROW:
        return scale.reshape(rows, 1)
    if granularity == L.MX:
        scale = _mx_grid(scale, rows, cols)
    return _spread(scale.t() if granularity == L.BLOCK_1X128 else scale, granularity, rows, cols)


def _cast(values: Tensor, encoding: Encoding, granularity: int, pow2: bool) -> tuple[Tensor, Tensor]:
    rows, cols = values.shape
    if granularity == L.ROW:
        amax = values.abs().amax(1) if cols else values.new_zeros(rows)
        scale = scale_for(amax, encoding.max, pow2)
        return padded(encode(values, scale[:, None], encoding)), inverse_for(amax, scale)
    height, width = BLOCKS[granularity]
    tiles = F.pad(values.abs(), (0, -cols % L.TILE, 0, -rows % L.TILE))
    amax = tiles.reshape(tiles.shape[0] // height, height, tiles.shape[1] // width, width).amax((1, 3))
    scale = scale_for(amax, encoding.max, pow2 or granularity == L.MX)
    data = encode(values, _spread(scale, granularity, rows, cols), encoding)
    return padded(data), _to_layout(inverse_for(amax, scale), granularity, rows)


def cast_lines(
    inputs: list[Tensor],
    producer: int,
    variant: int,
    wants: int,
    encoding: int,
    granularity: int,
    pow2: bool,
    after: Tensor | None,
) -> tuple[Tensor, ...]:
    values, hidden = produce(inputs, producer, variant)

    def cast_if(wanted: int, matrix: Tensor, into: Encoding) -> tuple[Tensor, Tensor]:
        return _cast(matrix, into, granularity, pow2) if wants & wanted else (L.nothing(values), L.nothing(values))

    return (
        *cast_if(L.WANT_ROW, values, ENCODINGS[encoding]),
        *cast_if(L.WANT_COL, values.t(), ENCODINGS[encoding]),
        values.sum(0) if wants & L.WANT_SUMS else L.nothing(values),
        *cast_if(L.WANT_HIDDEN, (values if hidden is None else hidden).t(), E4M3),
    )
