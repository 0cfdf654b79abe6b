"""Power-of-two scales for blocks of 1 x 128 values, or of 128 x 128. They are cast like rows, a block at a time."""

from __future__ import annotations

from dataclasses import dataclass

from ..kernels.enums import TILE, Granularity
from ..kernels.quantized import Quantized
from .rowwise import RowwiseQuantizer


@dataclass(frozen=True)
class BlockQuantizer(RowwiseQuantizer):
    granularity = Granularity.BLOCK_1X128
    alignment = TILE

    def slice_rows(self, matrix: Quantized, start: int, stop: int) -> Quantized:
        return Quantized(matrix.data[start:stop], matrix.scale[:, start:stop], self.granularity)


@dataclass(frozen=True)
class TileQuantizer(BlockQuantizer):
    granularity = Granularity.BLOCK_128X128

    def slice_rows(self, matrix: Quantized, start: int, stop: int) -> Quantized:
        return Quantized(matrix.data[start:stop], matrix.scale[start // TILE : stop // TILE], self.granularity)
