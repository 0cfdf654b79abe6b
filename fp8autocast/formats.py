"""The two FP8 encodings, and the arithmetic of scales."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import torch
from torch import Tensor

# Within these bounds a scale and its inverse are both normal float32 numbers.
MIN_SCALE, MAX_SCALE = 2.0**-126, 2.0**126
HIGH_PRECISION = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Encoding:
    code: int  # its index in ENCODINGS, by which ops take it
    dtype: torch.dtype
    max: float
    min_normal: float


E4M3 = Encoding(0, torch.float8_e4m3fn, 448.0, 2.0**-6)
E5M2 = Encoding(1, torch.float8_e5m2, 57344.0, 2.0**-14)
ENCODINGS = (E4M3, E5M2)


class Format(enum.Enum):
    """Which encoding gradients take. Activations and weights are always E4M3."""

    E4M3 = "E4M3"
    HYBRID = "HYBRID"

    @property
    def gradients(self) -> Encoding:
        return E5M2 if self is Format.HYBRID else E4M3


def scale_for(amax: Tensor, target: float, pow2: bool = False) -> Tensor:
    """The float32 scale that maps `amax` to `target`; 1 where `amax` is zero or not finite."""
    # `target / amax` would multiply by a reciprocal, which rounds twice.
    scale = torch.div(torch.full_like(amax, target), amax).clamp(MIN_SCALE, MAX_SCALE)
    if pow2:
        scale = (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
    return torch.where((amax > 0) & amax.isfinite(), scale, 1.0)


def inverse_for(amax: Tensor, scale: Tensor) -> Tensor:
    """NaN for data that was not finite, so that every product of it is NaN too."""
    return torch.where(amax.isfinite(), scale.reciprocal(), torch.nan)


def encode(values: Tensor, scale: Tensor, encoding: Encoding) -> Tensor:
    """`saturate(values * scale)` for float32 values. An infinity becomes NaN, not a plausible number."""
    return (values * scale).clamp_(-encoding.max, encoding.max).add_(values * 0).to(encoding.dtype)


def widened(data: Tensor) -> Tensor:
    """FP8 data in float32. torch converts it value by value on the CPU, but float16 by vectors."""
    if not data.is_cpu or torch.compiler.is_compiling() or data.numel() < 2**14:
        return data.float()
    bits = data.view(torch.int8).to(torch.int16)
    if data.dtype == E5M2.dtype:  # float16's upper byte
        return (bits << 8).view(torch.float16).float()
    # One exponent bit fewer, and so 2**8 times too small. The largest pattern, NaN, would read as 480.
    values = ((bits << 7) & ~0x4000).view(torch.float16).float().mul_(256)
    return values if values.max() < 480 and values.min() > -480 else data.float()
