"""A frozen layer's tensors, as the compressed-tensors layout stores them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..formats import E4M3, encode, scale_for
from ..kernels import stored
from ..kernels.enums import TILE, Granularity

STATIC, ROWWISE = SCHEMES = "static", "rowwise"
BLOCKWISE = "blockwise"
# The eight largest E4M3 numbers. On any of them a row's amax stays exact, while its other values round differently.
# They span an octave, and smaller ones would repeat the same roundings.
ROW_TARGETS = 448.0, 416.0, 384.0, 352.0, 320.0, 288.0, 256.0, 240.0
VALUES_AT_ONCE = 1 << 22


class Encoded(NamedTuple):
    """Scales are float32, and multiply to dequantise."""

    weight: Tensor  # E4M3 [out, in]
    weight_scale: Tensor  # static: [1]; row-wise: [out, 1]; blockwise: one for each 128 x 128
    input_scale: Tensor | None  # static: [1]


def scheme_of(encoded: Encoded) -> str:
    if encoded.input_scale is not None:
        return STATIC
    in_blocks = stored.stored_granularity(encoded.weight, encoded.weight_scale) == Granularity.BLOCK_128X128
    return BLOCKWISE if in_blocks else ROWWISE


def decode(encoded: Encoded) -> Tensor:
    """In float32."""
    return stored.decode(encoded.weight, encoded.weight_scale)


def tensor_scale(amax: float, device: torch.device) -> Tensor:
    return scale_for(torch.tensor([amax], dtype=torch.float32, device=device), E4M3.max)


def stored_scale(amax: float, device: torch.device) -> Tensor:
    return tensor_scale(amax, device).reciprocal()


def _best_scales(rows: Tensor) -> Tensor:
    amax, scales, errors = rows.abs().amax(1, keepdim=True), [], []
    for target in ROW_TARGETS:
        scales.append(scale_for(amax, target))
        scaled = rows * scales[-1]
        # In units of the row's amax, so that no square overflows or vanishes.
        errors.append(scaled.to(E4M3.dtype).float().sub_(scaled).square_().sum(1) / target**2)
    return torch.cat(scales, 1).gather(1, torch.stack(errors, 1).argmin(1, keepdim=True))


def row_scales(weight: Tensor) -> Tensor:
    """[out, 1]: for each row, the one of ROW_TARGETS' scales that rounds it with the least squared error."""
    chunks = weight.detach().split(max(1, VALUES_AT_ONCE // weight.shape[1]))
    return torch.cat([_best_scales(chunk.float()) for chunk in chunks])


def encode_weight(weight: Tensor, scale: Tensor, input_scale: Tensor | None) -> Encoded:
    """In plain torch, so that any device can export."""
    return Encoded(encode(weight.detach().contiguous().float(), scale, E4M3), scale.reciprocal(), input_scale)


def encode_as(weight: Tensor, scheme: str) -> Encoded:
    """For the schemes that need no calibration. The weight is [out, in], or a stack of such."""
    if scheme == ROWWISE:
        return encode_weight(weight, row_scales(weight.flatten(0, -2)).view(*weight.shape[:-1], 1), None)
    scale = scale_for(F.max_pool2d(weight.detach().abs().float()[None], TILE, ceil_mode=True)[0], E4M3.max)
    data = encode(weight.detach().contiguous().float(), stored.scale_of_each(weight, scale), E4M3)
    return Encoded(data, scale.reciprocal(), None)


def stats_for(input_scale: Tensor | None) -> Tensor | None:
    """A static scale in the form that the cast reads."""
    if input_scale is None:
        return None
    return torch.cat([input_scale, input_scale.reciprocal(), input_scale.new_zeros(2)])
