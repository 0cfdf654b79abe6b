"""The block: `with fp8_autocast(recipe):`."""

from __future__ import annotations

import contextlib
import threading
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import state
from .errors import FP8Warning, RecipeError, StateError
from .recipe import Recipe, as_recipe
from .scaling.block import Block
from .scaling.storage import Bank
from .state import Level, local
from .torch_private import bookkeeping, never_traced


def _one_of(**spellings: Any) -> Any:
    given = {name: value for name, value in spellings.items() if value is not None}
    if len(given) > 1:
        raise RecipeError(f"{' and '.join(given)} name the same argument; pass one of them.")
    return next(iter(given.values()), None)


def _flag(name: str, value: object, remedy: str = "pass True or False") -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise RecipeError(f"{name}={value!r} is not valid; {remedy}.")
    return bool(value)


def as_process_group(group: Any) -> Any:
    if hasattr(group, "get_group") and getattr(group, "ndim", 0) == 1:
        return group.get_group()
    if not (torch.distributed.is_available() and isinstance(group, torch.distributed.ProcessGroup)):
        raise RecipeError(f"group={group!r} is not valid; pass a ProcessGroup that has this rank, or a 1-D DeviceMesh.")
    return group


class fp8_autocast(contextlib.ContextDecorator):
    """Runs converted layers in FP8. When the outermost block exits, it updates their scales.

    `enabled` defaults to `not calibrating`. Calibrating records amaxes, in high precision unless also enabled.
    `group` reduces amaxes across ranks. `is_first_microbatch=True` casts each weight and keeps it, `False` reuses it,
    and a one-element tensor decides on the device. A nested block inherits the recipe, group and flag it does not give.
    The remaining arguments, and a leading bool for `enabled`, are Transformer Engine's spellings.
    """

    @never_traced
    def __init__(
        self,
        recipe: Any = None,
        *,
        enabled: bool | None = None,
        calibrating: bool = False,
        group: Any = None,
        is_first_microbatch: bool | Tensor | None = None,
        fp8_recipe: Any = None,
        fp8_group: Any = None,
        amax_reduction_group: Any = None,
    ) -> None:
        if isinstance(recipe, bool):
            recipe, enabled = None, _one_of(**{"a leading bool": recipe, "enabled": enabled})
        if fp8_recipe is not None or fp8_group is not None or amax_reduction_group is not None:
            recipe = _one_of(recipe=recipe, fp8_recipe=fp8_recipe)
            group = _one_of(group=group, fp8_group=fp8_group, amax_reduction_group=amax_reduction_group)
        self._recipe: Recipe | None = None if recipe is None else as_recipe(recipe)
        self._calibrating = _flag("calibrating", calibrating)
        self._enabled = not calibrating if enabled is None else _flag("enabled", enabled)
        self._group = None if group is None else as_process_group(group)
        first = is_first_microbatch
        if first is not None and not (isinstance(first, Tensor) and first.numel() == 1):
            first = _flag("is_first_microbatch", first, "pass True, False, None or a tensor of one element")
        self._first = first
        # Per thread: the level to return to, and the forward amaxes gathered before this one.
        self._entered: dict[int, list[tuple[Level, dict[Bank, Tensor]]]] = {}

    def _level_within(self, outer: Level, block: Block) -> Level:
        recipe = self._recipe or outer.recipe
        first = outer.first_microbatch if self._first is None else self._first
        if isinstance(self._first, Tensor):
            with bookkeeping():
                first = self._first.ne(0).to(torch.int32).reshape(1)
        return Level(
            recipe=recipe,
            scheme=recipe.scheme,
            updating=recipe.delayed or state.OUTSIDE.updating,
            enabled=self._enabled,
            calibrating=self._calibrating,
            recording=self._calibrating or (self._enabled and block.recording and recipe.delayed is not None),
            group=outer.group if self._group is None else self._group,
            first_microbatch=first,
            keeps_weights=first is not None,
            depth=outer.depth + 1,
            block=block,
        )

    @never_traced
    def __enter__(self) -> None:
        outer = local.level
        state.settle_compiled()
        block = outer.block or _open_block()
        level = self._level_within(outer, block)
        block.expected_fp8 |= level.enabled or level.calibrating
        records = level.recording and local.replay is None
        if records and level.group is not None and level.updating.reduce_amax:
            block.groups.setdefault(level.group, level.updating)
        earlier = block.forward_amaxes() if records and block.uses else {}
        local.level = level
        try:
            state.expose_to_compiled()
        except BaseException:
            local.level = outer
            raise
        self._entered.setdefault(threading.get_ident(), []).append((outer, earlier))

    @never_traced
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        outer, earlier = self._entered[threading.get_ident()].pop()
        level, block = local.level, local.level.block
        try:
            state.settle_compiled()
        finally:
            local.level = outer
        state.expose_to_compiled()
        if block is None or local.replay is not None:
            return
        if kind is not None and (level.recording or outer.block is None):
            block.discard_forward_amaxes(earlier)
        if kind is None and outer.block is None:
            self._finish(block)

    def _finish(self, block: Block) -> None:
        block.update()
        if block.expected_fp8 and not block.saw_fp8 and not block.uses:
            message = "No FP8 layer ran in this block; call fp8autocast.convert(model) first, and see its summary."
            warnings.warn(message, FP8Warning, stacklevel=3)


def _open_block() -> Block:
    if local.replay is None:
        block = Block(recording=state.gradients_on())
        state.count_block()
    elif (block := next(local.replay, None)) is None:  # type: ignore[assignment]
        raise StateError(
            "A checkpointed function opened more fp8_autocast blocks when recomputed than it did at first, so the "
            "original scales are unknown. Make it take the same path both times."
        )
    for region in local.regions:
        region.blocks.append(block)
    return block
