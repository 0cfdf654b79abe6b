"""Scaling state inside a trainer's checkpoint: as files in its folder, or as tensors in its dictionary."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from ..autocast import as_process_group
from ..distributed import sync_meta
from ..errors import MetaError, log
from ..files import PathLike
from ..nn.layers import scaled_weights
from ..recipe import Recipe
from ..saving import expected_in, load_meta, save_meta
from ..scaling.archive import DIRECTIONS, Contents
from ..scaling.meta import validated
from ..text import printable


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def has_state(model: nn.Module, recipe: Recipe) -> bool:
    """Frozen layers have none."""
    return recipe.delayed is not None and bool(scaled_weights(model))


def log_fresh_state(why: str) -> None:
    log.warning("%s Scales start afresh, which the guard keeps accurate, but not the same bit for bit.", printable(why))


def synchronize(model: nn.Module, recipe: Recipe, group: Any) -> bool:
    """Makes the state equal across the group, if the recipe reduces. Returns whether all ranks now hold the same."""
    if group is None or recipe.delayed is None or not recipe.delayed.reduce_amax:
        return world_size() == 1
    group = as_process_group(group)
    sync_meta(model, group)
    return dist.get_world_size(group) == world_size()


class StateFiles:
    """STEM.npz in a checkpoint's folder and, where ranks differ, STEM_rankN.npz for each rank but the first."""

    def __init__(self, recipe: Recipe, group: Any, stem: str = "fp8_meta") -> None:
        self.recipe, self.group, self.stem = recipe, group, stem

    def _paths(self, folder: PathLike) -> tuple[Path, Path]:
        """The first rank's file, and this rank's."""
        first, rank = Path(folder, f"{self.stem}.npz"), dist.get_rank() if world_size() > 1 else 0
        return first, Path(folder, f"{self.stem}_rank{rank}.npz") if rank else first

    def save(self, model: nn.Module, folder: PathLike, *, writes_shared: bool) -> None:
        if not has_state(model, self.recipe):
            return
        first, own = self._paths(folder)
        shared = synchronize(model, self.recipe, self.group)
        if shared and own != first:
            own.unlink(missing_ok=True)  # an earlier run's, which would be preferred on loading
        if writes_shared or not shared:
            Path(folder).mkdir(parents=True, exist_ok=True)
            save_meta(model, first if shared else own)

    def load(self, model: nn.Module, folder: PathLike) -> None:
        if not has_state(model, self.recipe):
            return
        first, own = self._paths(folder)
        if own.exists() or first.exists():
            load_meta(model, own if own.exists() else first)
        else:
            log_fresh_state(f"The checkpoint has no {first}.")


def from_tensors(model: nn.Module, saved: Any) -> Contents:
    """What `saving.as_tensors` gave, checked against the model and ready to install."""
    names = set(saved if isinstance(saved, Mapping) else ())
    layers = expected_in(names, model)
    if odd := set(layers) ^ names:
        raise MetaError(
            f"The checkpoint's scaling state and the model's FP8 layers differ in {len(odd)}, such as "
            f"{min(map(str, odd))!r}; convert the model as it was when the checkpoint was saved."
        )
    contents: Contents = {layer: {} for layer in layers}
    for layer in layers:
        for key, slots in DIRECTIONS.items():
            try:
                arrays = {field: tensor.cpu().numpy() for field, tensor in saved[layer][key].items()}
                contents[layer][key] = validated(arrays, slots)
            except (MetaError, KeyError, TypeError, AttributeError) as error:
                raise MetaError(f"The checkpoint's scaling state is damaged in {layer!r}, {key}: {error}") from error
    return contents
