"""A prompt, or one new token for each row, on a KV cache of fixed size. Nothing here is read on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_FLASH_WIDTH = 256


class FixedCache:
    """Takes the place of the model's cache, and travels as its attention mask too.

    `states` are each layer's keys and then its values, [rows, heads, capacity, width]. `places` are those of the new
    tokens, and `starts` has each row's padding. Several new tokens are a prompt, and so come first.
    """

    def __init__(self, states: Sequence[Tensor], places: Tensor, starts: Tensor) -> None:
        self.states, self.places, self.starts = states, places, starts
        self._found: dict[tuple[Any, ...], Any] = {}  # what the layers share

    def get_seq_length(self, *_: Any, **__: Any) -> Tensor:
        return self.places[0]

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.states[2 * layer_idx : 2 * layer_idx + 2]
        return keys.index_copy_(2, self.places, key.to(keys)), values.index_copy_(2, self.places, value.to(values))

    def _find_runs(self, heads: int, capacity: int) -> tuple[Tensor, ...]:
        """Each head of each row as a sequence: where its query lies, where its keys begin, and how many they are."""
        starts = self.starts[:, None].expand(-1, heads).flatten()
        runs = torch.arange(len(starts) + 1, device=starts.device)
        return runs.int(), (runs * capacity + F.pad(starts, (0, 1))).int(), (self.places + 1 - starts).int()

    def _find_mask(self, groups: int, keys: int, dtype: torch.dtype) -> Tensor:
        """For the queries of each group, one after another. Padding sees itself, so that no row is empty."""
        own, others = self.places.repeat(groups)[:, None], torch.arange(keys, device=self.places.device)
        sees = (others == own) | ((others < own) & (others >= self.starts[:, None, None, None]))
        return torch.where(sees, 0.0, -torch.inf).to(dtype)

    def _shared(self, find: Callable[..., Any], *arguments: Any) -> Any:
        if arguments not in self._found:
            self._found[arguments] = find(*arguments)
        return self._found[arguments]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        """Gives [rows, tokens, heads, width]. The queries that share a key become its tokens, so no key is copied."""
        (rows, heads, capacity, width), tokens = key.shape, query.shape[2]
        query, key = query.to(value.dtype).reshape(rows, heads, -1, width), key.to(value.dtype)
        fits = width == value.shape[3] and width % 8 == 0 and width <= MAX_FLASH_WIDTH
        if tokens == 1 and query.is_cuda and query.itemsize == 2 and fits and not dropout:
            queries, firsts, counts = self._shared(self._find_runs, heads, capacity)
            operands = query.flatten(0, 1), key.reshape(-1, 1, width), value.reshape(-1, 1, width)
            out = torch.ops.aten._flash_attention_forward(
                *operands, queries, firsts, 1, capacity, 0.0, False, False, scale=scale, seqused_k=counts
            )[0]
        else:
            seen = capacity if tokens == 1 else tokens
            mask = self._shared(self._find_mask, query.shape[2] // tokens, seen, query.dtype)
            out = F.scaled_dot_product_attention(
                query, key[:, :, :seen], value[:, :, :seen], mask, dropout, scale=scale
            )
        return out.reshape(rows, -1, tokens, value.shape[3]).transpose(1, 2).contiguous()
