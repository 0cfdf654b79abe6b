"""Keeps one of transformers' KV caches at fixed addresses during `generate`, and up to date after each step.

A static cache is used where it lies. A dynamic one moves into a buffer with room to grow, and becomes views of that.
"""

from __future__ import annotations

import operator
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
    """How many places at the start of each row the new token does not see. `generate` only adds ones to its mask."""
    mask = next((one for one in mask.values() if one is not None), None) if isinstance(mask, dict) else mask
    if mask is None:
        return like.new_zeros(len(like), dtype=torch.long)
    if type(mask) is not Tensor or mask.is_floating_point() or mask.numel() != len(like) * mask.shape[-1]:
        raise NotCapturable("its mask is of another form")
    sees = mask.reshape(len(like), -1)[:, : length + 1] != 0
    starts = (~sees).sum(1)
    if not torch.equal(sees, torch.arange(length + 1, device=sees.device) >= starts.clamp(max=length)[:, None]):
        raise NotCapturable("its mask has holes, or padding on the right")
    return starts


class PinnedCache:
    def __init__(self, cache: Any, mask: Any) -> None:
        self.cache, self.layers = cache, list(getattr(cache, "layers", ()))
        kinds = {type(one) for one in (cache, *self.layers)}
        names = {one.__name__ if one.__module__ == "transformers.cache_utils" else "" for one in kinds}
        if not (names <= _STATIC or names <= _DYNAMIC) or cache.offloading:
            raise NotCapturable("its cache is of another kind")
        if not (self.layers and all([one.is_initialized for one in self.layers])):
            raise NotCapturable("its cache is empty")
        self.states = self._left = self._held_by_layers()
        self.length, self._buffer = int(cache.get_seq_length()), self.states[0]
        self.starts, self._is_static = _padding_of(mask, self.length, self.states[0]), names <= _STATIC
        # A sliding layer begins to drop tokens there.
        self._limit = min([getattr(one, "sliding_window", torch.inf) - 1 for one in self.layers])

    def _held_by_layers(self) -> list[Tensor]:
        return [tensor for one in self.layers for tensor in (one.keys, one.values)]

    def prepare(self) -> None:
        """Makes room for one more token."""
        if self.length >= self._limit or not all(map(operator.is_, self._held_by_layers(), self._left)):
            raise NotCapturable("its cache slides, or something else changes it, as beam search does")
        if self.length < min([one.shape[2] for one in self.states]):
            return
        first = self.states[0]
        if self._is_static or {(one.shape, one.dtype) for one in self.states} != {(first.shape, first.dtype)}:
            raise NotCapturable("its cache is full, or its layers differ")
        capacity = round_up(self.length + max(self.length // 8, GROWTH // 4), GROWTH)
        if 2 * len(self.states) * first.nbytes * capacity / max(self.length, 1) > free_bytes(first.device):
            raise NotCapturable("there is too little free memory to move its cache")
        self._buffer = first.new_zeros(len(self.states), *first.shape[:2], capacity, first.shape[3])
        torch._foreach_copy_(self._buffer[..., : self.length, :].unbind(), self.states)
        self.states = list(self._buffer.unbind())

    def advance(self) -> None:
        """After a step."""
        self.length += 1
        if self._is_static:
            torch._foreach_add_([one.cumulative_length for one in self.layers], 1)
        else:
            self._left = list(self._buffer[..., : self.length, :].unbind())
            for layer, keys, values in zip(self.layers, self._left[::2], self._left[1::2], strict=True):
                layer.keys, layer.values = keys, values
        for layer in [one for one in self.layers if one.is_sliding]:
            setattr(layer, "cumulative_length_int" if self._is_static else "cumulative_length", self.length)
