"""Puts changed values back into a weight that is stored in FP8, as merging an adapter does.

The old values lie exactly on FP8 numbers, which are up to an eighth apart. Rounding to the nearest would undo most of a
small change, so the rounding is stochastic, which keeps it on average.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from ..formats import E4M3, MAX_SCALE, MIN_SCALE
from ..kernels.enums import TILE, Granularity
from ..kernels.stored import decode, scale_of_each, stored_granularity
from .encoding import BLOCKWISE, ROWWISE, encode_as

MANTISSA_BITS = 3
MOSTLY = 0.75  # of the values; if so many move by a whole step, the old numbers no longer matter
UNUSED_RANGE = 16  # a scale stays as it is until its values have shrunk by this much


def _amax_for_each_scale(values: Tensor, scale: Tensor) -> Tensor:
    granularity, sizes = stored_granularity(values, scale), values.abs()
    if granularity != Granularity.BLOCK_128X128:
        return sizes.amax(-1, keepdim=True) if granularity == Granularity.ROW else sizes.max().reshape(1)
    return F.max_pool2d(sizes[None], TILE, ceil_mode=True)[0]


def fingerprint(*tensors: Tensor) -> int:
    """Of their bytes, which are a multiple of four. It is quick on any device, and no defence against an attacker."""
    words = [tensor.contiguous().view(-1).view(torch.int32).sum(dtype=torch.int64) for tensor in tensors]
    return hash(tuple(torch.stack(words).tolist()))


def _rounded(values: Tensor) -> Tensor:
    """The draws follow from the values, so that all ranks round alike and no two changes do."""
    generator = torch.Generator(values.device).manual_seed(fingerprint(values))
    draws = torch.rand(values.shape, generator=generator, dtype=torch.float32, device=values.device)
    _, exponent = values.abs().clamp(min=E4M3.min_normal).frexp()
    step = torch.exp2(exponent.float() - 1 - MANTISSA_BITS)
    steps = values / step
    return ((steps.floor() + (draws < steps - steps.floor())) * step).copysign(values).to(E4M3.dtype)


def rewritten(data: Tensor, scale: Tensor, values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """New data and scales for finite values. Readers got the old ones in `dtype`.

    Scales move by powers of two, so that unchanged values stay exact, and engines can give static siblings one scale.
    """
    if data.dim() == 3:  # one expert at a time, since the temporaries are large
        experts = [rewritten(*each, dtype) for each in zip(data, scale, values, strict=True)]
        stacked = torch.stack([data.view(torch.uint8) for data, _ in experts]).view(data.dtype)
        return stacked, torch.stack([scale for _, scale in experts])
    before, granularity = decode(data, scale).to(dtype).to(values.dtype), stored_granularity(data, scale)
    moved = ((values - before).abs() > before.abs() / 2**MANTISSA_BITS).float().mean()
    if moved > MOSTLY and granularity != Granularity.TENSOR:
        return encode_as(values, ROWWISE if granularity == Granularity.ROW else BLOCKWISE)[:2]
    after = data.float().where(values == before, values.float() / scale_of_each(data, scale))
    used = _amax_for_each_scale(after, scale) / E4M3.max
    fits = (used == 0) | ((used <= 1) & (used * UNUSED_RANGE > 1))
    new_scale = scale.where(fits, (scale * used.log2().ceil().exp2()).clamp(MIN_SCALE, MAX_SCALE))
    return _rounded((after * scale_of_each(data, scale / new_scale)).clamp(-E4M3.max, E4M3.max)), new_scale
