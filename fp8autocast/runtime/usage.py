"""What the open block must learn of a layer's call, whether that call is eager, compiled or replayed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import StateError
from ..frames import DEFAULT_RECIPE, local
from ..recipe import DelayedScaling
from ..scaling.tables import DeviceScales, LayerScales, ModelScales, SharedCast
from ..scaling.update import PendingUpdate
from ..scaling.weight_cache import CacheBuffers, WeightCache, places_of
from ..torch_private import under_ddp_join
from .checkpointing import from_first_pass


class CacheAccess(NamedTuple):
    buffers: CacheBuffers
    refresh: Tensor  # int32: whether to cast again even if the buffers are valid


def note_run(model: ModelScales, with_gradients: bool) -> PendingUpdate:
    frame = local.frame
    if frame.update is None:
        raise StateError("FP8 GEMMs run only inside `with fp8_autocast():`.")
    frame.update.ran[model] = with_gradients or frame.calibrating or frame.update.ran.get(model, False)
    return frame.update


def note_recording(
    update: PendingUpdate,
    model: ModelScales,
    tables: DeviceScales,
    rows: Iterable[int],
    recipe: DelayedScaling | None = None,
) -> None:
    frame = local.frame
    recipe = recipe or frame.recipe.delayed or DEFAULT_RECIPE  # a recipe without history records only while calibrating
    recorded = update.record(model, tables, recipe, rows)
    recorded.calibrating |= frame.calibrating
    if frame.group is not None and recipe.reduce_amax:
        recorded.group = frame.group
        update.under_join |= under_ddp_join()


def note_rounding(scales: LayerScales, dtype: torch.dtype) -> None:
    """Of a float32 weight before its cast, so that `export_tensors` can round alike."""
    note_run(scales.model, False).rounded[scales] = scales.model.roundings[scales.row] = dtype


def cache_access(
    update: PendingUpdate, tables: DeviceScales, cast: SharedCast, parameters: Sequence[Tensor], shape: tuple[int, int]
) -> CacheAccess | None:
    frame, key = local.frame, (cast, *places_of(parameters))
    first = frame.first_microbatch
    if local.recomputing is not None:
        buffers, first = from_first_pass(update.cached, key), False
    else:
        renew = first is True and cast.cache not in frame.refreshed
        buffers = update.cached[key] = cast.cache.buffers_for(parameters, shape, renew)
        frame.refreshed.add(cast.cache)
    WeightCache.filled.add(cast.cache)
    refresh = first.to(tables.device) if isinstance(first, Tensor) else tables.false_and_true[bool(first)]
    return None if buffers is None else CacheAccess(buffers, refresh)
