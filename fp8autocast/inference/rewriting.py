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

MANTISSA_BITS = 3
SEED = 0x5EED_E4A3  # not one that the weights themselves may have been drawn with
UNUSED_RANGE = 16  # a scale stays as it is until its values have shrunk by this much


def _amax_for_each_scale(values: Tensor, scale: Tensor) -> Tensor:
    granularity, sizes = stored_granularity(values, scale), values.abs()
    if granularity != Granularity.BLOCK_128X128:
        return sizes.amax(-1, keepdim=True) if granularity == Granularity.ROW else sizes.max().reshape(1)
    return F.max_pool2d(sizes[None], TILE, ceil_mode=True)[0]


def _rounded(values: Tensor, before: Tensor) -> Tensor:
    """The same draws serve every call, and count from `before`. So taking a change back restores most values."""
    generator = torch.Generator(values.device).manual_seed(SEED)
    draws = torch.rand(values.shape, generator=generator, device=values.device)
    _, exponent = values.abs().clamp(min=E4M3.min_normal).frexp()
    step = torch.exp2(exponent - 1.0 - MANTISSA_BITS) * torch.where(values >= before, 1, -1)
    steps = values / step
    return ((steps.floor() + (draws < steps - steps.floor())) * step).to(E4M3.dtype)


def rewritten(data: Tensor, scale: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """New data and scales for finite values. Scales move by powers of two, so that unchanged values stay exact."""
    before, exact = data.float(), decode(data, scale)
    after = before.where(values == exact.to(values.dtype), values.float() / scale_of_each(data, scale))
    used = _amax_for_each_scale(after, scale) / E4M3.max
    fits = (used == 0) | ((used <= 1) & (used * UNUSED_RANGE > 1))
    new_scale = scale.where(fits, (scale * used.log2().ceil().exp2()).clamp(MIN_SCALE, MAX_SCALE))
    factor = scale_of_each(data, scale / new_scale)
    return _rounded((after * factor).clamp(-E4M3.max, E4M3.max), before * factor), new_scale
