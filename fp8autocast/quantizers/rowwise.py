"""A scale for each row, from the row itself."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ..kernels.cast import ScaleAccess
from ..kernels.enums import Granularity
from ..kernels.line_cast import cast_lines
from ..kernels.producers import Producer
from ..kernels.quantized import CastOutputs, CastResult, Quantized
from .base import Quantizer


@dataclass(frozen=True)
class RowwiseQuantizer(Quantizer):
    pow2: bool = True

    granularity = Granularity.ROW

    def quantize(
        self, x: Producer, outputs: CastOutputs, scales: ScaleAccess | None = None, role: int = 0
    ) -> CastResult:
        return cast_lines(x, outputs, self.encoding, self.granularity, self.pow2)

    def recast_transposed(self, x: Producer, stats: Tensor | None, after: Tensor) -> Quantized:
        outputs = CastOutputs(data=False, data_t=True)
        return cast_lines(x, outputs, self.encoding, self.granularity, self.pow2, after).matrix.t()

    def slice_rows(self, matrix: Quantized, start: int, stop: int) -> Quantized:
        return Quantized(matrix.data[start:stop], matrix.scale[start:stop], self.granularity)
