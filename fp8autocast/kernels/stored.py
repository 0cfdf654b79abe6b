"""FP8 weights as checkpoints store them: E4M3 [..., out, in], and float32 scales that multiply to dequantise.

The scales' shape tells their kind: [1], or [..., out, 1], or one for each block of 128 x 128, without padding.
"""

from __future__ import annotations

from torch import Tensor

from ..formats import widened
from .enums import TILE, Granularity


def stored_granularity(data: Tensor, scale: Tensor) -> int:
    if scale.dim() == 1:
        return Granularity.TENSOR
    return Granularity.ROW if scale.shape[-2] == data.shape[-2] else Granularity.BLOCK_128X128


def scale_of_each(data: Tensor, scale: Tensor) -> Tensor:
    """Broadcastable to the data."""
    for dim in (-2, -1) if scale.dim() > 1 else ():
        if scale.shape[dim] not in (1, data.shape[dim]):
            scale = scale.repeat_interleave(TILE, dim).narrow(dim, 0, data.shape[dim])
    return scale


def scales_by_row(data: Tensor, scale: Tensor) -> Tensor:
    """With a row of scales for each row of the data, so that both can be cut or joined anywhere."""
    if scale.dim() == 1:
        return scale.expand(*data.shape[:-1], 1)
    return scale if scale.shape[-2] == data.shape[-2] else scale.repeat_interleave(TILE, -2)[..., : data.shape[-2], :]


def decode(data: Tensor, scale: Tensor) -> Tensor:
    """In float32."""
    return widened(data) * scale_of_each(data, scale)
