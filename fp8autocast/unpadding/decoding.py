"""One new token for each row, on a KV cache of fixed size. Nothing here reads the number of tokens on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_FLASH_WIDTH = 256


class FixedCache:
    """Takes the place of the model's cache, and travels as its attention mask too.

    `states` are each layer's keys and then its values, [rows, heads, capacity, width]. `length` has the tokens so far,
    and `starts` each row's padding.
    """

    def __init__(self, states: Sequence[Tensor], length: Tensor, starts: Tensor) -> None:
        self.states, self.length, self.starts = states, length, starts
        self._runs: dict[tuple[int, int], tuple[Tensor, ...]] = {}  # the layers share them

    def get_seq_length(self, *_: Any, **__: Any) -> Tensor:
        return self.length[0]

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.states[2 * layer_idx : 2 * layer_idx + 2]
        return keys.index_copy_(2, self.length, key.to(keys)), values.index_copy_(2, self.length, value.to(values))

    def _find_runs(self, heads: int, capacity: int) -> tuple[Tensor, ...]:
        """Each head of each row as a sequence: where its query lies, where its keys begin, and how many they are."""
        starts = self.starts[:, None].expand(-1, heads).flatten()
        places = torch.arange(len(starts) + 1, device=starts.device)
        return places.int(), (places * capacity + F.pad(starts, (0, 1))).int(), (self.length + 1 - starts).int()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        """Gives [rows, 1, heads, width]. FlashAttention reads only the tokens that there are, and each of them once."""
        rows, heads, capacity, width = key.shape
        query, key = query.to(value.dtype).reshape(rows, heads, -1, width), key.to(value.dtype)
        fits = width == value.shape[3] and width % 8 == 0 and width <= MAX_FLASH_WIDTH
        if query.is_cuda and query.itemsize == 2 and fits and not dropout:
            runs = self._runs.get((heads, capacity)) or self._find_runs(heads, capacity)
            queries, firsts, counts = self._runs[heads, capacity] = runs
            operands = query.flatten(0, 1), key.reshape(-1, 1, width), value.reshape(-1, 1, width)
            out = torch.ops.aten._flash_attention_forward(
                *operands, queries, firsts, 1, capacity, 0.0, False, False, scale=scale, seqused_k=counts
            )[0]
        else:
            places = torch.arange(capacity, device=key.device)
            sees = (places >= self.starts[:, None]) & (places <= self.length)
            out = F.scaled_dot_product_attention(query, key, value, sees[:, None, None], dropout, scale=scale)
        return out.reshape(rows, 1, -1, value.shape[3])
