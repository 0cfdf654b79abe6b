"""Choosing where to clip a layer's input, from a histogram of its magnitudes.

There is one bin for each non-negative bfloat16 number, so the range need not be known in advance, one pass is enough,
and histograms of several ranks add up.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..formats import E4M3, encode

MAX, PERCENTILE, MSE = OBSERVERS = "max", "percentile", "mse"
BINS = 1 << 15
_STEPS_PER_OCTAVE, _OCTAVES = 32, 8


def histogram(x: Tensor) -> Tensor:
    bits = x.to(torch.bfloat16).flatten().view(torch.int16)
    return torch.bincount(bits.int() & (BINS - 1), minlength=BINS)


def _occupied(counts: Tensor) -> tuple[Tensor, Tensor]:
    """The non-zero magnitudes seen, ascending, and how often. Zeros are exact at any scale."""
    values = torch.arange(BINS, device="cpu").to(torch.int16).view(torch.bfloat16).float()
    seen = (counts > 0) & (values > 0) & values.isfinite()
    return values[seen], counts[seen].double()


def _least_squared_error(values: Tensor, counts: Tensor, amax: float) -> float:
    limits = amax * 2 ** (-torch.arange(_OCTAVES * _STEPS_PER_OCTAVE, device="cpu") / _STEPS_PER_OCTAVE)
    scales = (E4M3.max / limits).float()[:, None]
    errors = (encode(values, scales, E4M3).double() / scales - values).square() @ counts
    return float(limits[errors.nan_to_num(torch.inf).argmin()])


def choose_amax(counts: Tensor, amax: float, observer: str, percentile: float) -> float:
    values, counts = _occupied(counts.cpu())
    if not len(values):
        return amax
    if observer == MSE:
        return _least_squared_error(values, counts, amax)
    position = int((counts.cumsum(0) < counts.sum() * (percentile / 100)).sum())
    return amax if position >= len(values) - 1 else float(values[position])
