"""MXFP8: an E8M0 scale for each block of 1 x 32 values."""

from __future__ import annotations

from dataclasses import dataclass

from ..kernels.enums import TILE, Granularity
from ..kernels.quantized import Quantized
from .blockwise import BlockQuantizer


@dataclass(frozen=True)
class MXQuantizer(BlockQuantizer):
    granularity = Granularity.MX

    def slice_rows(self, matrix: Quantized, start: int, stop: int) -> Quantized:
        by_tile_row = matrix.scale.view(matrix.data.shape[0] // TILE, -1)
        return Quantized(matrix.data[start:stop], by_tile_row[start // TILE : stop // TILE].flatten(), self.granularity)
