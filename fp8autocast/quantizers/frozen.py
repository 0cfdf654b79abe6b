"""A frozen layer's input, in one launch: with the scale that calibration chose, or with the token's own."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from ..formats import E4M3, encode, inverse_for, scale_for
from ..kernels.cast import ScaleAccess, cast_fixed
from ..kernels.enums import TILE, Granularity, ProducerKind, Stat
from ..kernels.line_cast import cast_lines
from ..kernels.producers import Producer
from ..kernels.quantized import CastOutputs, CastResult, Quantized, ceil_div, joined_bytes
from .base import FastAccum, LinearQuantizers, Quantizer
from .rowwise import RowwiseQuantizer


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
    in_blocks: bool = False  # each 128 values of a token get their own

    granularity = Granularity.ROW

    def quantize(
        self, x: Producer, outputs: CastOutputs, scales: ScaleAccess | None = None, role: int = 0
    ) -> CastResult:
        stats = None if scales is None else scales.table
        if self.in_blocks:
            return cast_lines(x, outputs, self.encoding, Granularity.BLOCK_1X128, False)
        if self.inline and x.kind == ProducerKind.ROWS and not outputs.data_t:
            matrix = _in_plain_torch(x.tensors[0], stats)
        elif stats is not None:
            matrix = cast_fixed(x, stats)
            if outputs.data_t:  # for an adapter's gradient
                matrix = matrix._replace(data_t=cast_fixed(x, stats, transposed=True).data, scale_t=stats)
        else:
            return cast_lines(x, outputs, self.encoding, Granularity.ROW, False)
        return CastResult(matrix, matrix.scale, matrix)

    def slice_rows(self, matrix: Quantized, start: int, stop: int) -> Quantized:
        if matrix.granularity == Granularity.BLOCK_128X128:
            scale = matrix.scale[start // TILE : ceil_div(stop, TILE)]
        else:
            scale = matrix.scale[start:stop] if matrix.granularity == Granularity.ROW else matrix.scale
        return Quantized(matrix.data[start:stop], scale, matrix.granularity)


@dataclass(frozen=True)
class _FromStored(RowwiseQuantizer):
    def recast_transposed(self, x: Producer, stats: Tensor | None, after: Tensor) -> Quantized:
        *parts, scale = x.tensors
        return super().recast_transposed(Producer([joined_bytes(parts), scale], x.kind, x.variant), stats, after)


def _frozen(inline: bool, in_blocks: bool, fast_accum: bool | None) -> LinearQuantizers:
    """A frozen layer has no scaling state, so its backward pass is the row-wise recipe's."""
    forward, backward = FrozenQuantizer(inline=inline, in_blocks=in_blocks), RowwiseQuantizer(pow2=False)
    weight_t = _FromStored(pow2=False)
    return LinearQuantizers(forward, forward, backward, backward, weight_t, backward, FastAccum(fast_accum), True)


_FROZEN = {
    settings: _frozen(*settings) for settings in itertools.product((False, True), (False, True), (False, True, None))
}


def frozen_quantizers(in_blocks: bool, fast_accum: bool | None, inline: bool = False) -> LinearQuantizers:
    return _FROZEN[inline, in_blocks, fast_accum]
