"""FP8 data with its scales, and the layouts in which cuBLASLt reads both."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..formats import ENCODINGS
from .enums import MX_BLOCK, TILE, Granularity

BLOCKS = {Granularity.BLOCK_1X128: (1, TILE), Granularity.BLOCK_128X128: (TILE, TILE), Granularity.MX: (1, MX_BLOCK)}


class Quantized(NamedTuple):
    """A matrix in FP8, and perhaps its transpose. Rows are padded with zeros to a multiple of 16 columns."""

    data: Tensor
    scale: Tensor  # inverse scales; with one for the whole tensor, the cast's stats, which begin with it
    granularity: int
    data_t: Tensor | None = None
    scale_t: Tensor | None = None

    def t(self) -> Quantized:
        """The transpose alone, so that the other orientation can be freed."""
        if self.data_t is None or self.scale_t is None:
            raise RuntimeError("This matrix was cast without its transpose.")
        return Quantized(self.data_t, self.scale_t, self.granularity)


class CastOutputs(NamedTuple):
    """What one pass over a matrix should write."""

    data: bool = True
    data_t: bool = False
    sums: bool = False  # of each column, which is a bias's gradient
    hidden_t: bool = False  # an activation's backward can also rebuild that activation's output, transposed


class CastResult(NamedTuple):
    """What was not asked for is None."""

    matrix: Quantized
    sums: Tensor
    hidden_t: Quantized


def ceil_div(value: int, step: int) -> int:
    return (value + step - 1) // step


def round_up(value: int, step: int = 16) -> int:
    return ceil_div(value, step) * step


def matrix_shape(x: Tensor) -> tuple[int, int]:
    return math.prod(x.shape[:-1]), x.shape[-1]


def as_matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.unsqueeze(0) if x.dim() == 1 else x.flatten(0, -2)


def padded(data: Tensor) -> Tensor:
    """A contiguous copy of an FP8 matrix, with zero columns up to a multiple of 16."""
    out = data.new_zeros(data.shape[0], round_up(data.shape[1]), dtype=torch.uint8)
    out[:, : data.shape[1]] = data.view(torch.uint8)
    return out.view(data.dtype)


def joined_bytes(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, which lacks FP8 on some devices. One part is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat([part.view(torch.uint8) for part in parts]).view(parts[0].dtype)


def empty_data(like: Tensor, wanted: bool, rows: int, cols: int, encoding: int = 0) -> Any:
    return like.new_empty(rows, round_up(cols), dtype=ENCODINGS[encoding].dtype) if wanted else None


def empty_scales(data: Tensor, granularity: int) -> Tensor:
    rows, cols = data.shape
    if granularity == Granularity.MX:
        return data.new_empty(ceil_div(rows, TILE) * ceil_div(cols, TILE) * 512, dtype=torch.uint8)
    shapes = {
        Granularity.ROW: (rows,),
        Granularity.BLOCK_1X128: (ceil_div(cols, TILE), rows),
        Granularity.BLOCK_128X128: (ceil_div(rows, TILE), round_up(ceil_div(cols, TILE), 4)),
    }
    return data.new_empty(shapes[granularity], dtype=torch.float32)


def spread(grid: Tensor, granularity: int, rows: int, cols: int) -> Tensor:
    """From a number for each block to a number for each value."""
    height, width = BLOCKS[granularity]
    return grid.repeat_interleave(height, 0)[:rows].repeat_interleave(width, 1)[:, :cols]


def to_layout(grid: Tensor, granularity: int, rows: int) -> Tensor:
    """From a number for each block to the scales as cuBLASLt reads them."""
    if granularity == Granularity.BLOCK_1X128:
        return grid[:rows].t().clone(memory_format=torch.contiguous_format)
    if granularity == Granularity.BLOCK_128X128:
        return F.pad(grid, (0, -grid.shape[1] % 4), value=1.0)
    # E8M0 exponents in tiles of 128 rows by 4 scales, with the rows interleaved by 32.
    exponents = (grid.view(torch.int32) >> 23).to(torch.uint8)
    return exponents.reshape(grid.shape[0] // TILE, 4, 32, grid.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def mx_grid(scale: Tensor, rows: int, cols: int) -> Tensor:
    down, across = ceil_div(rows, TILE), ceil_div(cols, TILE)
    exponents = scale.reshape(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(down * TILE, across * 4)
    return torch.where(exponents == 255, torch.nan, (exponents.int() << 23).view(torch.float32))


def inverse_scales(matrix: Quantized) -> Tensor:
    """In float32, and broadcastable to the data."""
    scale, granularity, (rows, cols) = matrix.scale, matrix.granularity, matrix.data.shape
    if granularity == Granularity.TENSOR:
        return scale.flatten()[0]
    if granularity == Granularity.ROW:
        return scale.reshape(rows, 1)
    if granularity == Granularity.MX:
        scale = mx_grid(scale, rows, cols)
    return spread(scale.t() if granularity == Granularity.BLOCK_1X128 else scale, granularity, rows, cols)
