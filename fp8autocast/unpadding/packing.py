"""Where the tokens of a padded batch lie in the packed row.

    sequence 0 | sequence 1 | ... | blind tokens, and zeros up to the row's bucket

A blind token is left padding whose label counts. It attends to nothing, and SDPA gives it an attention output of zero.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..kernels.enums import TILE
from ..kernels.quantized import round_up
from .attention import Sequences


class KeepsPadding(Exception):
    """Says why, in words for `summary`."""


def bucket(tokens: int) -> int:
    """The packed row's length. Few lengths mean few graphs and GEMM plans; from 2,048 on it adds at most 1/16."""
    octave = 1 << max(tokens.bit_length() - 1, 0)
    return round_up(max(tokens, 1), max(16, min(TILE, octave // 4), octave // 16))


class Packing(NamedTuple):
    shape: tuple[int, int]  # of the padded batch
    places: Tensor  # of each packed token in the flattened batch
    positions: Tensor  # [1, bucket], as in the padded call
    sequences: Sequences

    def pack(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1).index_select(0, self.places)
        return F.pad(rows, (0, 0, 0, self.positions.shape[1] - len(rows)))[None]

    def unpack(self, packed: Tensor) -> Tensor:
        """Hidden states of [1, bucket, ...] or a router's [bucket, ...], with zeros at the padding."""
        is_batched = packed.dim() > 2 and len(packed) == 1
        rows = (packed.squeeze(0) if is_batched else packed)[: len(self.places)]
        padded = rows.new_zeros(self.shape[0] * self.shape[1], *rows.shape[1:]).index_copy_(0, self.places, rows)
        return padded.unflatten(0, self.shape) if is_batched else padded


def plan_packing(
    mask: np.ndarray, positions: np.ndarray, starts: np.ndarray, scored: np.ndarray, device: torch.device
) -> Packing:
    """All are [rows, length]. `starts` marks a row's further sequences, and `scored` the outputs that count."""
    begins = mask & ~np.pad(mask[:, :-1], ((0, 0), (1, 0)))
    if (begins.sum(1) > 1).any():
        raise KeepsPadding("attention_mask has holes")
    blind = scored & ~mask
    if (blind & (mask.cumsum(1) > 0)).any():
        raise KeepsPadding("labels count on the padding after a sequence; set them to -100")
    real = np.flatnonzero(mask)
    index = np.concatenate([real, np.flatnonzero(blind)])
    # The largest position can choose RoPE's frequencies. If it is the padding's, a spare token takes it.
    needs_spare = not len(index) or positions.ravel()[index].max() < positions.max()
    length, firsts = bucket(len(index) + int(needs_spare)), np.flatnonzero((begins | starts).ravel()[real])
    count = len(mask) + 1 if len(firsts) <= len(mask) else 1 << len(firsts).bit_length()
    ends = np.concatenate([firsts, [len(real)], np.full(count - len(firsts), length)])
    in_row = np.concatenate([positions.ravel()[index], np.full(length - len(index), positions.max())])
    numbers = torch.from_numpy(np.concatenate([index, in_row, ends]).astype(np.int64))
    moved = numbers.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else numbers
    on_device = moved.split_with_sizes([len(index), length, len(ends)])
    sees = (torch.arange(length, device=device) < len(real))[:, None, None] if blind.any() else None
    # Attention launches blocks for `count` sequences of this length. Twice the mean at least, so that it seldom varies.
    longest = min(1 << int(max(np.diff(ends).max(), 2 * length // count) - 1).bit_length(), length)
    sequences = Sequences(on_device[2].int(), moved.new_empty(longest, 0), sees)
    return Packing((len(mask), mask.shape[1]), on_device[0], on_device[1].view(1, length), sequences)
