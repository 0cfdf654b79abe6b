"""Chooses `is_first_microbatch` for a trainer, from what it sees of the training loop and of the model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..errors import RecipeError
from ..frames import gradients_on
from ..nn.layers import scaled_weights
from ..process import is_pinned, process
from ..scaling.weight_cache import watch_optimizers
from ..torch_private.dynamo import never_traced

# Smaller layers are bound by the host when their tokens are few enough for the weights' casts to matter.
KEEP_FROM_WEIGHTS = 2**24
FULLEST = 0.8  # of a GPU's memory, since later batches may be longer


def _fits(device: torch.device, size: int) -> bool:
    if device.type != "cuda":
        return False
    return torch.cuda.max_memory_reserved(device) + size <= FULLEST * torch.cuda.mem_get_info(device)[1]


def keeping_pays(models: Iterable[nn.Module]) -> bool:
    """For models that have trained for a step, and so have shown how much memory they need."""
    layers: list[Any] = [layer for model in models for layer in scaled_weights(model).values()]
    sizes: dict[torch.device, int] = {}
    for layer in layers:
        scales = layer._fp8.scales
        _, rows, cols = scales.model.layout[scales.row]
        # Sharding is there to avoid whole weights. Compiled code could not keep them for two forward passes at once.
        if type(layer.weight) is not nn.Parameter or layer.weight.numel() != rows * cols or layer._fp8.compiled.in_use:
            return False
        sizes[scales.tables.device] = sizes.get(scales.tables.device, 0) + rows * cols
    large = sum(sizes.values()) >= KEEP_FROM_WEIGHTS * max(len(layers), 1)
    return large and all(_fits(device, 2 * size) for device, size in sizes.items())


class WeightKeeping:
    """With `keep_weights=None`, it decides after the first optimizer step that followed several blocks."""

    def __init__(self, keep_weights: bool | None = None) -> None:
        if keep_weights is not None and not isinstance(keep_weights, bool):
            raise RecipeError(f"keep_weights={keep_weights!r} is not valid; pass True, False or None.")
        self.keeps, self.step, self.blocks = keep_weights, -1, 0

    @never_traced
    def flag(self, models: Iterable[nn.Module]) -> bool | None:
        """Call once for each outermost block."""
        if self.keeps is False or not gradients_on() or is_pinned():
            return None
        watch_optimizers()
        if self.step != process.optimizer_steps:
            if self.keeps is None and self.blocks > 1:
                self.keeps = keeping_pays(models)
            self.step, self.blocks = process.optimizer_steps, 0
        self.blocks += 1
        return self.blocks == 1 if self.keeps else None
