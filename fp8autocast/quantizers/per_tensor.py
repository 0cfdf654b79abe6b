"""What the quantisers with one scale per tensor share. Their bytes are the same in both orientations."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ..kernels.cast import cast_fixed, transpose_op
from ..kernels.enums import Granularity
from ..kernels.producers import Producer
from ..kernels.quantized import Quantized
from .base import Quantizer


@dataclass(frozen=True)
class PerTensorQuantizer(Quantizer):
    granularity = Granularity.TENSOR

    @property
    def policy(self) -> int:
        raise NotImplementedError

    @property
    def target(self) -> float:
        """What the amax is scaled to. From literals, which a compiler cannot make symbolic."""
        return (448.0, 57344.0)[self.encoding]

    def recast_transposed(self, x: Producer, stats: Tensor | None, after: Tensor) -> Quantized:
        if stats is None:
            return super().recast_transposed(x, stats, after)
        if x.tensors[0].itemsize == 1:  # in FP8 already, as FSDP2 gathers it
            return Quantized(transpose_op(x.tensors, x.tensors[0].shape[1], after), stats, self.granularity)
        return cast_fixed(x, stats, self.encoding, transposed=True, after=after)

    def slice_rows(self, matrix: Quantized, start: int, stop: int) -> Quantized:
        return Quantized(matrix.data[start:stop], matrix.scale, self.granularity)
