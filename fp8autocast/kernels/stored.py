"""FP8 weights as checkpoints store them: E4M3 [..., out, in], and float32 scales that multiply to dequantise.

The scales' shape tells their kind: [1], or [..., out, 1], or one for each block of 128 x 128, without padding.
"""

from __future__ import annotations

from torch import Tensor

from .enums import TILE, Granularity


def stored_granularity(data: Tensor, scale: Tensor) -> int:
    if scale.dim() == 1:
        return Granularity.TENSOR
    return Granularity.ROW if scale.shape[-2] == data.shape[-2] else Granularity.BLOCK_128X128


def scale_of_each(data: Tensor, scale: Tensor) -> Tensor:
    """Broadcastable to the data."""
    if stored_granularity(data, scale) != Granularity.BLOCK_128X128:
        return scale
    rows, cols = data.shape[-2:]
    return scale.repeat_interleave(TILE, -2)[..., :rows, :].repeat_interleave(TILE, -1)[..., :cols]


def decode(data: Tensor, scale: Tensor) -> Tensor:
    """In float32."""
    return data.float() * scale_of_each(data, scale)
