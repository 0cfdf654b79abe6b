"""`convert` and `set_recipe`. Both check everything before they change anything."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from ..errors import ConversionError, RecipeError
from ..fusions.experts import convert_experts
from ..fusions.linear_map import LinearMap
from ..fusions.loss import plan_fused_loss
from ..fusions.planning import FusionPlan, fuse_around_frozen, plan_fusions
from ..nn.encoder import close_fast_paths
from ..nn.grouped import ExpertWeight, GroupedLayer
from ..nn.layers import assign_scale_rows, has_fp8_layers, named_modules, scaled_weights, stack
from ..nn.linear import FP8Layer
from ..nn.lora_layer import follow_wrappers
from ..process import require_movable
from ..recipe import as_recipe
from ..runner.generation import speed_up_generation
from ..runner.runner import ALWAYS
from ..runner.setup import check_options, configure
from . import cost
from .roles import OUTSIDE_BLOCKS, in_a_block, left_in_diffusion_models
from .selection import (
    Candidate,
    FilterFn,
    as_patterns,
    has_own_class_forward,
    is_linear,
    matching,
    require_usable_weight,
    select_layers,
)
from .unsharded import unsharded_shapes
from .unused import expect_blocks

Model = TypeVar("Model", bound=nn.Module)


def _is_new(layer: nn.Module) -> bool:
    """Not yet converted, or built as a Linear and never seen by `convert`."""
    return not isinstance(layer, FP8Layer) or not (layer._fp8.scales.model.from_convert or layer._fp8.scales.stack)


def _leave_small(chosen: list[Candidate], fusions: FusionPlan) -> None:
    stacks = {layer: layers for layers in fusions.stacks() for layer in layers}
    for candidate in chosen:
        if not isinstance(candidate.module, FP8Layer) and cost.is_small(
            stacks.get(candidate.module, [candidate.module])
        ):
            candidate.reason = "too small to gain (skip_small)"


def convert(
    model: Model,
    *,
    skip: str | Iterable[str] = (),
    filter_fn: FilterFn | None = None,
    skip_small: bool = False,
    fuse: bool = True,
    low_memory: bool = False,
    fuse_loss: bool | None = False,
    blocks_only: bool | None = None,
    unpad: bool | None = False,
    cuda_graphs: bool | None = False,
    recompute: str = ALWAYS,
) -> Model:
    """Makes the model's linear layers and experts run in FP8 inside `fp8_autocast`. In place; returns the model.

    Output heads, MoE routers and LoRA adapters stay as they are, unless `filter_fn(module, name)` is given, which
    then decides alone among the linear layers. `skip` takes whole segments of dotted names, or globs. `blocks_only`
    leaves the layers outside the numbered blocks; it is the default for diffusion transformers.
    `skip_small` leaves layers that FP8 is expected to slow down. `low_memory` keeps the pre-activations of fused
    feed-forward blocks and experts in FP8.
    With `fuse_loss`, a Hugging Face language model that trains inside a block computes its loss without its logits.
    With `unpad` its decoder computes only the tokens that `attention_mask` keeps. `cuda_graphs` replays the training
    calls whose shapes recur. For these three, None means wherever it is safe. With `recompute="if_needed"`, a
    checkpointed layer keeps its activations when they fit.
    Layers that an earlier call converted stay as that call left them, and what it turned on stays on.
    """
    for name, value in dict(skip_small=skip_small, fuse=fuse, low_memory=low_memory).items():
        if not isinstance(value, bool):
            raise ConversionError(f"{name}={value!r} is not valid; pass True or False.")
    check_options(
        fuse_loss=fuse_loss, blocks_only=blocks_only, unpad=unpad, cuda_graphs=cuda_graphs, recompute=recompute
    )
    if low_memory and not fuse:
        raise ConversionError("low_memory=True acts on fused feed-forward blocks; drop it, or leave fuse=True.")
    with unsharded_shapes(model):
        _convert(model, skip, filter_fn, skip_small, fuse, low_memory, fuse_loss, blocks_only)
    if scaled_weights(model):
        expect_blocks(model)
        speed_up_generation(model)
    wanted = dict(unpad=unpad, cuda_graphs=cuda_graphs, recompute=recompute)
    if has_fp8_layers(model):
        configure(model, **{name: value for name, value in wanted.items() if value not in (False, ALWAYS)})
    return model


def _convert(
    model: nn.Module,
    skip: str | Iterable[str],
    filter_fn: FilterFn | None,
    skip_small: bool,
    fuse: bool,
    low_memory: bool,
    fuse_loss: bool | None,
    blocks_only: bool | None,
) -> None:
    everything = select_layers(model, skip, filter_fn, experts=True)
    candidates = [candidate for candidate in everything if is_linear(candidate.module)]
    apply_fused_loss = None if fuse_loss is False else plan_fused_loss(model, fuse_loss)
    by_default = blocks_only is None and filter_fn is None
    left = left_in_diffusion_models(named_modules(model)) if by_default else {}
    for candidate in everything:
        is_outside = blocks_only and not in_a_block(candidate.name)
        candidate.reason = candidate.reason or (OUTSIDE_BLOCKS if is_outside else left.get(candidate.module))
    # Without a filter, a later call respects what an earlier one left out.
    for candidate in everything:
        if filter_fn is None or not is_linear(candidate.module):
            candidate.reason = candidate.reason or candidate.module.__dict__.get("_fp8_reason")

    def chosen() -> list[Candidate]:
        return [
            candidate for candidate in candidates if isinstance(candidate.module, FP8Layer) or candidate.reason is None
        ]

    def plan() -> FusionPlan:
        return (
            plan_fusions(model, {candidate.module for candidate in chosen() if _is_new(candidate.module)})
            if fuse
            else FusionPlan()
        )

    for candidate in chosen():
        if not isinstance(candidate.module, FP8Layer):
            require_usable_weight(candidate)
    fusions = plan()
    if skip_small:
        _leave_small(chosen(), fusions)
        fusions = plan()
    layers = {candidate.name: candidate.module for candidate in chosen()}
    grouped = [candidate for candidate in everything if not is_linear(candidate.module)]
    fresh = [
        candidate.module
        for candidate in grouped
        if candidate.reason is None and not isinstance(candidate.module, GroupedLayer)
    ]
    known = [weight._fp8.scales for weight in scaled_weights(model).values()]
    settled = not fresh and all(isinstance(layer, FP8Layer) for layer in layers.values())
    settled = settled and all(scales.model is known[0].model and scales.model.from_convert for scales in known)
    if not settled and any(scales.tables.forward.is_sized for scales in known):
        require_movable("Converting more layers of a model that has run")

    for candidate in everything:
        if candidate.reason is not None and not isinstance(candidate.module, (FP8Layer, GroupedLayer)):
            candidate.module.__dict__["_fp8_reason"] = candidate.reason
    if not settled:
        new = {layer for layer in layers.values() if _is_new(layer)}
        subclassed: list[Any] = [
            module for module in new if not isinstance(module, FP8Layer) and has_own_class_forward(module)
        ]
        for module in fresh:
            convert_experts(module, fuse, low_memory)
        stacks = {name: weight for name, weight in scaled_weights(model).items() if isinstance(weight, ExpertWeight)}
        assign_scale_rows(layers | stacks)
        for layer in subclassed:
            layer._fp8.own_forward = LinearMap()
        recast = low_memory or cost.should_recompute((layers | stacks).values())
        for siblings in fusions.stacks():
            stack(siblings)
        fusions.apply(low_memory, recast)
        for layer in scaled_weights(model).values():
            layer._fp8.scales.model.from_convert = True
            layer._fp8.scales.recast_in_backward |= low_memory or (recast and cost.is_cheap_to_recast(layer))
            layer._fp8.scales.recast_if_sharded |= recast
            layer._fp8.scales.low_memory |= low_memory
            layer._fp8.fuse &= fuse or layer not in new
    if fuse:
        fuse_around_frozen(model, low_memory)
    follow_wrappers(model)
    close_fast_paths(model)
    if apply_fused_loss is not None:
        apply_fused_loss()


def set_recipe(model: Model, layers: str | Iterable[str], recipe: Any) -> Model:
    """Gives the layers that match a name or glob their own recipe in every block. `None` takes it away again."""
    chosen = None if recipe is None else as_recipe(recipe)
    if chosen is not None and chosen.delayed is not None:
        raise RecipeError(
            f"recipe={recipe!r} keeps a history, which is the block's to update. Pass it to fp8_autocast, "
            "and give the other layers a recipe that scales from the tensor itself."
        )
    converted = [
        candidate
        for candidate in select_layers(model, experts=True)
        if isinstance(candidate.module, (FP8Layer, GroupedLayer))
    ]
    if not converted:
        raise ConversionError("The model has no FP8 layer; call fp8autocast.convert(model) first.")
    matched: list[Any] = [
        candidate.module for name in as_patterns(layers, "layers") for candidate in matching(converted, name, "layers")
    ]
    for layer in [weight for module in matched for weight in scaled_weights(module).values()]:
        layer._fp8.scales.quantizers = None if chosen is None else chosen.quantizers
    return model


def ensure_converted(model: nn.Module) -> bool:
    """Converts a model that has no FP8 layer yet. Returns whether it has any now."""
    if not has_fp8_layers(model):
        convert(model)
    elif scaled_weights(model):
        expect_blocks(model)
    else:
        fuse_around_frozen(model)
    return has_fp8_layers(model)
