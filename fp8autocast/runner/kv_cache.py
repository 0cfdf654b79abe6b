"""Keeps one of transformers' KV caches at fixed addresses during `generate`, and up to date after each step.

A static cache is used where it lies. A dynamic one moves into a buffer with room to grow, and becomes views of that.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import Tensor

from ..graphs.capturable import NotCapturable
from ..kernels.quantized import round_up
from ..runtime.memory import free_bytes

GROWTH = 256  # tokens, or an eighth of those so far; each new size is captured
_STATIC = {"StaticCache", "StaticLayer", "StaticSlidingWindowLayer"}
_DYNAMIC = {"DynamicCache", "DynamicLayer", "DynamicSlidingWindowLayer"}


def _padding_of(mask: Any, length: int, like: Tensor) -> Tensor:
    """How many places at the start of each row the last token does not see. `generate` only adds ones to its mask."""
    mask = next((part for part in mask.values() if part is not None), None) if isinstance(mask, dict) else mask
    if mask is None:
        return like.new_zeros(len(like), dtype=torch.long)
    if type(mask) is not Tensor or mask.is_floating_point() or mask.dim() not in (2, 4) or len(mask) != len(like):
        raise NotCapturable("its mask is of another form")
    sees = (mask if mask.dim() == 2 else mask[:, 0, -1])[:, :length] != 0
    starts = (~sees).sum(1)
    if not torch.equal(sees, torch.arange(length, device=sees.device) >= starts.clamp(max=length - 1)[:, None]):
        raise NotCapturable("its mask has holes, or padding on the right")
    return starts


def states_of(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


class PinnedCache:
    def __init__(self, cache: Any, mask: Any, ids: Tensor, examples: Callable[[], list[Tensor]]) -> None:
        """`ids` are the call's new tokens. `examples` gives the states of any one token, for an empty cache."""
        self.cache, self.layers = cache, list(getattr(cache, "layers", ()))
        kinds = {type(layer) for layer in (cache, *self.layers)}
        names = {kind.__name__ if kind.__module__ == "transformers.cache_utils" else "" for kind in kinds}
        if not (self.layers and (names <= _STATIC or names <= _DYNAMIC)) or cache.offloading:
            raise NotCapturable("its cache is of another kind")
        self.length, self._is_static = int(cache.get_seq_length()), names <= _STATIC
        self.starts = _padding_of(mask, self.length + ids.shape[1], ids)
        if not self.length and not (self._is_static and self.layers[0].is_initialized):
            self._initialize([example[:, :, :0].expand(len(ids), -1, -1, -1) for example in examples()])
        self.states = self._left = states_of(cache)
        self._buffer = self.states[0]
        # A sliding layer begins to drop tokens there.
        limits = [
            layer.max_cache_len if self._is_static else getattr(layer, "sliding_window", inf) - 1
            for layer in self.layers
        ]
        self.limit = min(limits)

    def _initialize(self, empty: list[Tensor]) -> None:
        for layer, keys, values in zip(self.layers, empty[::2], empty[1::2], strict=True):
            layer.lazy_initialization(keys, values)
            if not self._is_static:
                layer.keys, layer.values = keys, values

    def prepare(self, count: int) -> None:
        """Makes room for so many more tokens."""
        needed, first = self.length + count, self.states[0]
        if needed > self.limit or not all(map(operator.is_, states_of(self.cache), self._left)):
            raise NotCapturable("its cache slides, or something else changes it, as beam search does")
        if self._is_static or needed <= first.shape[2]:
            return
        if {(state.shape, state.dtype) for state in self.states} != {(first.shape, first.dtype)}:
            raise NotCapturable("its keys and values differ in shape")
        capacity = round_up(needed + max(needed // 8, GROWTH // 4), GROWTH)
        shape = torch.Size((len(self.states), *first.shape[:2], capacity, first.shape[3]))
        if 2 * shape.numel() * first.itemsize > free_bytes(first.device):
            raise NotCapturable("there is too little free memory to move its cache")
        self._buffer = first.new_zeros(shape)
        if self.length:
            torch._foreach_copy_(self._buffer[..., : self.length, :].unbind(), self._left)
        self.states = list(self._buffer.unbind())

    def advance(self, count: int) -> None:
        """After a call."""
        self.length += count
        if self._is_static:
            torch._foreach_add_([layer.cumulative_length for layer in self.layers], count)
        else:
            self._left = list(self._buffer[..., : self.length, :].unbind())
            for layer, keys, values in zip(self.layers, self._left[::2], self._left[1::2], strict=True):
                layer.keys, layer.values = keys, values
        for layer in [layer for layer in self.layers if layer.is_sliding]:
            setattr(layer, "cumulative_length_int" if self._is_static else "cumulative_length", self.length)
