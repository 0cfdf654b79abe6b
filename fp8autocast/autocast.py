"""The block: `with fp8_autocast(recipe):`."""

from __future__ import annotations

import contextlib
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .errors import FP8Warning, RecipeError, StateError
from .frames import DEFAULT_RECIPE, AutocastFrame, local
from .process import process
from .recipe import Recipe, as_recipe
from .runtime import checkpointing
from .scaling.weight_cache import as_refresh_flag, invalidate_missed
from .torch_private.dynamo import never_traced

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def _one_of(**spellings: Any) -> Any:
    given = {name: value for name, value in spellings.items() if value is not None}
    if len(given) > 1:
        raise RecipeError(f"{' and '.join(given)} name the same argument; pass one of them.")
    return next(iter(given.values()), None)


def _flag(name: str, value: object, remedy: str = "pass True or False") -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise RecipeError(f"{name}={value!r} is not valid; {remedy}.")
    return bool(value)


def as_process_group(group: Any) -> ProcessGroup:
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
        self._frames: list[AutocastFrame] = []  # a block may be open several times, and on several threads

    @never_traced
    def __enter__(self) -> None:
        checkpointing.watch_checkpoints()  # the fused loss needs no layer
        outer, first = local.frame, self._first
        recipe, update = self._recipe or outer.recipe, outer.update or checkpointing.open_update()
        frame = AutocastFrame(
            recipe=recipe,
            quantizers=recipe.quantizers,
            enabled=self._enabled,
            calibrating=self._calibrating,
            recording=self._calibrating or (self._enabled and update.recording and recipe.delayed is not None),
            group=outer.group if self._group is None else self._group,
            first_microbatch=outer.first_microbatch if first is None else as_refresh_flag(first),
            caches_weights=outer.caches_weights or first is not None,
            refreshed=outer.refreshed if first is None else set(),
            depth=outer.depth + 1,
            update=update,
            outer=outer,
            thread=vars(local),
        )
        update.expected_fp8 |= frame.enabled or frame.calibrating
        if frame.recording and local.recomputing is None:
            frame.earlier_amaxes = update.begin_recording(frame.group, recipe.delayed or DEFAULT_RECIPE)
        self._frames.append(frame)
        local.frame = frame
        process.forget_compiled_inputs()

    @never_traced
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        in_order = local.frame in self._frames
        frame = local.frame if in_order else self._stray_frame()
        self._frames.remove(frame)
        frame.close()
        if not in_order and kind is None:
            raise StateError(
                "An fp8_autocast block was left on another thread, or before one that was opened inside it, as when "
                "asyncio tasks or generators overlap. Do not await or yield inside a block."
            )
        if local.recomputing is not None or (update := frame.update) is None:
            return
        outermost = in_order and local.frame.update is None
        if self._first is not None and self._first is not False:
            invalidate_missed(frame.refreshed, frame.first_microbatch)
        if kind is not None and (frame.recording or outermost):
            update.discard_forward_amaxes(frame.earlier_amaxes)
        elif outermost:
            update.apply()
            process.training_blocks += update.recording
            if update.expected_fp8 and not update.ran and not update.recorded:
                message = "No FP8 layer ran in this block; call fp8autocast.convert(model) first, and see its summary."
                warnings.warn(message, FP8Warning, stacklevel=2)

    def _stray_frame(self) -> AutocastFrame:
        return next((frame for frame in self._frames[::-1] if frame.thread is vars(local)), self._frames[-1])


class autocast(fp8_autocast):
    """The same block, with the arguments and defaults of Transformer Engine's `autocast`, in its order."""

    @never_traced
    def __init__(
        self, enabled: bool = True, calibrating: bool = False, recipe: Any = None, amax_reduction_group: Any = None
    ) -> None:
        enabled = _flag("enabled", enabled, "pass True or False, and a recipe as recipe=")
        super().__init__(recipe, enabled=enabled, calibrating=calibrating, group=amax_reduction_group)
