"""`convert` and `set_recipe`. Both check everything before they change anything."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from ..errors import ConversionError, RecipeError
from ..fusions.loss import plan_fused_loss
from ..fusions.planning import FusionPlan, plan_fusions
from ..nn.encoder import close_fast_paths
from ..nn.layers import assign_scale_rows, fp8_layers, stack
from ..nn.linear import FP8Layer
from ..process import require_movable
from ..recipe import as_recipe
from . import cost
from .selection import Candidate, FilterFn, as_patterns, matching, require_usable_weight, select_layers

Model = TypeVar("Model", bound=nn.Module)


def _is_new(layer: nn.Module) -> bool:
    """Not yet converted, or built as a Linear and never seen by `convert`."""
    return not isinstance(layer, FP8Layer) or not (layer._fp8.scales.model.from_convert or layer._fp8.scales.stack)


def _leave_small(chosen: list[Candidate], fusions: FusionPlan) -> None:
    stacks = {layer: layers for layers in fusions.stacks() for layer in layers}
    for one in chosen:
        if not isinstance(one.module, FP8Layer) and cost.is_small(stacks.get(one.module, [one.module])):
            one.reason = "too small to gain (skip_small)"


def convert(
    model: Model,
    *,
    skip: str | Iterable[str] = (),
    filter_fn: FilterFn | None = None,
    skip_small: bool = False,
    fuse: bool = True,
    low_memory: bool = False,
    fuse_loss: bool = False,
) -> Model:
    """Makes the model's linear layers run in FP8 inside `fp8_autocast`. In place; returns the model.

    The language-model head, MoE routers and LoRA adapters stay as they are, unless `filter_fn(module, name)` is given,
    which then decides alone. `skip` takes whole segments of dotted names, or globs. `skip_small` leaves layers that
    FP8 is expected to slow down. `low_memory` keeps a fused feed-forward block's pre-activations in FP8.
    With `fuse_loss`, a Hugging Face language model that trains inside a block computes its loss without its logits.
    Layers that an earlier call converted stay as that call left them.
    """
    for name, value in dict(skip_small=skip_small, fuse=fuse, low_memory=low_memory, fuse_loss=fuse_loss).items():
        if not isinstance(value, bool):
            raise ConversionError(f"{name}={value!r} is not valid; pass True or False.")
    if low_memory and not fuse:
        raise ConversionError("low_memory=True acts on fused feed-forward blocks; drop it, or leave fuse=True.")
    candidates = select_layers(model, skip, filter_fn)
    apply_fused_loss = plan_fused_loss(model) if fuse_loss else None
    # Without a filter, a later call respects what an earlier one left out.
    for one in candidates if filter_fn is None else ():
        one.reason = one.reason or one.module.__dict__.get("_fp8_reason")

    def chosen() -> list[Candidate]:
        return [one for one in candidates if isinstance(one.module, FP8Layer) or one.reason is None]

    def plan() -> FusionPlan:
        return plan_fusions(model, {one.module for one in chosen() if _is_new(one.module)}) if fuse else FusionPlan()

    for one in chosen():
        if not isinstance(one.module, FP8Layer):
            require_usable_weight(one)
    fusions = plan()
    if skip_small:
        _leave_small(chosen(), fusions)
        fusions = plan()
    layers = {one.name: one.module for one in chosen()}
    known = [layer._fp8.scales for layer in layers.values() if isinstance(layer, FP8Layer)]
    settled = len(known) == len(layers) and all(one.model is known[0].model and one.model.from_convert for one in known)
    if not settled and any(one.tables.forward.is_sized for one in known):
        require_movable("Converting more layers of a model that has run")

    for one in candidates:
        if one.name not in layers:
            one.module.__dict__["_fp8_reason"] = one.reason
    if not settled:
        new = {layer for layer in layers.values() if _is_new(layer)}
        assign_scale_rows(layers)
        recast = low_memory or cost.should_recompute(layers.values())
        for siblings in fusions.stacks():
            stack(siblings)
        fusions.apply(low_memory, recast)
        for layer in fp8_layers(model).values():
            layer._fp8.scales.model.from_convert = True
            layer._fp8.scales.recast_in_backward |= recast
            layer._fp8.fuse &= fuse or layer not in new
    close_fast_paths(model)
    if apply_fused_loss is not None:
        apply_fused_loss()
    return model


def set_recipe(model: Model, layers: str | Iterable[str], recipe: Any) -> Model:
    """Gives the layers that match a name or glob their own recipe in every block. `None` takes it away again."""
    chosen = None if recipe is None else as_recipe(recipe)
    if chosen is not None and chosen.delayed is not None:
        raise RecipeError(
            f"recipe={recipe!r} keeps a history, which is the block's to update. Pass it to fp8_autocast, "
            "and give the other layers a recipe that scales from the tensor itself."
        )
    converted = [one for one in select_layers(model) if isinstance(one.module, FP8Layer)]
    if not converted:
        raise ConversionError("The model has no FP8 layer; call fp8autocast.convert(model) first.")
    matched: list[Any] = [
        one.module for name in as_patterns(layers, "layers") for one in matching(converted, name, "layers")
    ]
    for layer in matched:
        layer._fp8.scales.quantizers = None if chosen is None else chosen.quantizers
    return model


def ensure_converted(model: nn.Module) -> bool:
    """Converts a model that has no FP8 layer yet. Returns whether it has any now."""
    return bool(fp8_layers(model) or fp8_layers(convert(model)))
