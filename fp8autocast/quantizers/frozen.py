"""A frozen layer's input, in one launch: with the scale that calibration chose, or with one for each token."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..formats import E4M3, encode, inverse_for, scale_for
from ..kernels.cast import ScaleAccess, cast_fixed
from ..kernels.enums import Granularity, Stat
from ..kernels.line_cast import cast_lines
from ..kernels.producers import Producer
from ..kernels.quantized import CastOutputs, CastResult, Quantized
from .base import FastAccum, LinearQuantizers, Quantizer
from .high_precision import HighPrecision


def _in_plain_torch(x: Tensor, stats: Tensor | None) -> Quantized:
    values = x.float()
    if stats is not None:
        # Inductor simplifies away the arithmetic by which `encode` turns an infinity into NaN.
        values = torch.where(values.isinf(), torch.nan, values)
        return Quantized(encode(values, stats[Stat.SCALE], E4M3), stats, Granularity.TENSOR)
    amax = values.abs().amax(1)
    scale = scale_for(amax, E4M3.max)
    return Quantized(encode(values, scale[:, None], E4M3), inverse_for(amax, scale), Granularity.ROW)


@dataclass(frozen=True)
class FrozenQuantizer(Quantizer):
    """A static scale arrives as `scales.table`, in the form of a cast's stats. Without it, each token gets its own."""

    inline: bool = False  # in plain torch, which Inductor folds into the kernel that makes x: no launch at all

    granularity = Granularity.ROW

    def quantize(
        self, x: Producer, outputs: CastOutputs, scales: ScaleAccess | None = None, role: int = 0
    ) -> CastResult:
        stats = None if scales is None else scales.table
        if self.inline:
            matrix = _in_plain_torch(x.tensors[0], stats)
        elif stats is not None:
            matrix = cast_fixed(x, stats)
        else:
            return cast_lines(x, outputs, self.encoding, Granularity.ROW, False)
        return CastResult(matrix, matrix.scale, matrix)


def _frozen(inline: bool) -> LinearQuantizers:
    forward, backward = FrozenQuantizer(inline=inline), HighPrecision()
    return LinearQuantizers(forward, forward, backward, backward, backward, backward, FastAccum(fprop=True), False)


FROZEN, FROZEN_INLINE = _frozen(False), _frozen(True)
