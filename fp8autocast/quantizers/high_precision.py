"""No quantisation, for a backward GEMM that stays in high precision."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ..kernels.cast import ScaleAccess
from ..kernels.enums import Granularity
from ..kernels.producers import Producer
from ..kernels.quantized import CastOutputs, CastResult, Quantized, as_matrix
from .base import Quantizer


@dataclass(frozen=True)
class HighPrecision(Quantizer):
    """Takes a plain matrix only, since recipes that use it are not fused."""

    granularity = Granularity.NONE

    def quantize(
        self, x: Producer, outputs: CastOutputs, scales: ScaleAccess | None = None, role: int = 0
    ) -> CastResult:
        values = as_matrix(x.tensors[0])
        no_scale = torch.empty(0, dtype=torch.float32, device=values.device)
        matrix = Quantized(values, no_scale, self.granularity, values.t(), no_scale)
        return CastResult(matrix, values.sum(0) if outputs.sums else no_scale, matrix)
