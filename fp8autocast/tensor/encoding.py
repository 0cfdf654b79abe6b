"""A frozen layer's tensors, as the compressed-tensors layout stores them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..formats import E4M3, encode, scale_for
from ..kernels import stored
from ..kernels.enums import TILE, Granularity

STATIC, ROWWISE, BLOCKWISE = SCHEMES = "static", "rowwise", "blockwise"
# The eight largest E4M3 numbers. On any of them a row's amax stays exact, while its other values round differently.
# They span an octave, and smaller ones would repeat the same roundings.
ROW_TARGETS = 448.0, 416.0, 384.0, 352.0, 320.0, 288.0, 256.0, 240.0
VALUES_AT_ONCE = 1 << 22


class Encoded(NamedTuple):
    """Scales are float32, and multiply to dequantise."""

    weight: Tensor  # E4M3 [out, in]
    weight_scale: Tensor  # static: [1]; row-wise: [out, 1]; blockwise: one for each 128 x 128
    input_scale: Tensor | None  # static: [1]

    def to(self, device: torch.device, **options: Any) -> Encoded:
        return Encoded(*[tensor if tensor is None else tensor.to(device, **options) for tensor in self])  # type: ignore[arg-type]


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


def _chunks(weight: Tensor) -> tuple[Tensor, ...]:
    """Whole blocks of rows, few enough for their float32 copies to be small beside the weight."""
    values = VALUES_AT_ONCE // (16 if weight.is_cpu else 1)  # there, they then fit the cache
    return weight.detach().split(max(1, values // weight.shape[1] // TILE) * TILE)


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
    return torch.cat([_best_scales(chunk.float()) for chunk in _chunks(weight)])


def _block_scales(weight: Tensor) -> Tensor:
    amaxes = [F.max_pool2d(chunk.abs().float()[None], TILE, ceil_mode=True)[0] for chunk in _chunks(weight)]
    return scale_for(torch.cat(amaxes), E4M3.max)


def scales_for(weight: Tensor, scheme: str, search: bool = True) -> Tensor:
    """Of a matrix, for the schemes that need no calibration. Without `search`, as the training recipes find them."""
    if scheme != ROWWISE:
        return _block_scales(weight)
    return row_scales(weight) if search else scale_for(weight.detach().abs().amax(1, keepdim=True).float(), E4M3.max)


def encode_weight(weight: Tensor, scale: Tensor, input_scale: Tensor | None) -> Encoded:
    """In plain torch, so that any device can export."""
    data, chunks = weight.new_empty(weight.shape, dtype=E4M3.dtype), _chunks(weight)
    in_blocks = stored.stored_granularity(weight, scale) == Granularity.BLOCK_128X128
    scales = (
        [scale] * len(chunks) if scale.dim() == 1 else scale.split(-(-len(chunks[0]) // (TILE if in_blocks else 1)))
    )
    for chunk, part, its_scale in zip(chunks, _chunks(data), scales, strict=True):
        part.copy_(encode(chunk.float(), stored.scale_of_each(chunk, its_scale), E4M3))
    return Encoded(data, scale.reciprocal(), input_scale)


def encode_as(weight: Tensor, scheme: str, search: bool = True) -> Encoded:
    """For the schemes that need no calibration. The weight is [out, in], or a stack of such."""
    if weight.dim() == 2:
        return encode_weight(weight, scales_for(weight, scheme, search), None)
    data, scales = weight.new_empty(weight.shape, dtype=E4M3.dtype), []
    for index, matrix in enumerate(weight.detach()):
        data[index], scale, _ = encode_as(matrix, scheme, search)
        scales.append(scale)
    return Encoded(data, torch.stack(scales), None)


def stats_for(input_scale: Tensor | None) -> Tensor | None:
    """A static scale in the form that the cast reads."""
    if input_scale is None:
        return None
    return torch.cat([input_scale, input_scale.reciprocal(), input_scale.new_zeros(2)])
