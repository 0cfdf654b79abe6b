"""Finding a model's FP8 layers, and giving them one table of scales."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from ..errors import InputError
from ..scaling.tables import LayerScales, ModelScales, SharedCast
from .base import LinearLayer, weight_shape
from .class_swap import Mixin, mix_in, set_class
from .expert_forms import is_experts
from .grouped import GroupedLayer
from .layer_state import LayerState
from .linear import FP8Layer, Linear
from .scaled import ScaledWeight

# What torch.compile, checkpoint_wrapper and FSDP1 put into a path.
_WRAPPER_SEGMENTS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Every module under each of its names, as it is called in the model without wrappers."""
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected a torch.nn.Module, got {type(model).__name__}.")
    found: list[tuple[str, nn.Module]] = []

    def visit(module: nn.Module, path: tuple[str, ...], above: tuple[nn.Module, ...]) -> None:
        found.append((".".join(path), module))
        for name, child in module._modules.items():
            if child is not None and not any(child is ancestor for ancestor in (*above, module)):
                hidden = name in _WRAPPER_SEGMENTS or isinstance(module, _DATA_PARALLEL)
                visit(child, path if hidden else (*path, name), (*above, module))

    visit(model, (), ())
    return found


def is_pretrained(model: nn.Module) -> bool:
    """Whether it is a model of transformers, which this does not import."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def has_fp8_layers(model: nn.Module) -> bool:
    """Converted or frozen ones."""
    ours = (module for _, module in named_modules(model) if isinstance(module, Mixin))
    return any(isinstance(module, LinearLayer) or is_experts(module) for module in ours)


def fp8_layers(model: nn.Module) -> dict[str, FP8Layer]:
    """Each converted layer once, under its first name."""
    first: dict[FP8Layer, str] = {}
    for name, module in named_modules(model):
        if isinstance(module, FP8Layer):
            first.setdefault(module, name)
    return {name: layer for layer, name in first.items()}


def scaled_weights(model: nn.Module) -> dict[str, Any]:
    """All that has a row of scales, once: converted layers, and stacks of experts under their parameters' names."""
    first: dict[ScaledWeight, str] = {}
    for name, module in named_modules(model):
        if isinstance(module, FP8Layer):
            first.setdefault(module, name)
        for weight in module._fp8.weights.values() if isinstance(module, GroupedLayer) else ():
            first.setdefault(weight, f"{name}.{weight.name}".removeprefix("."))
    return {name: weight for weight, name in first.items()}


def model_scales_of(model: nn.Module) -> list[ModelScales]:
    return list(dict.fromkeys(layer._fp8.scales.model for layer in scaled_weights(model).values()))


def stack(layers: list[FP8Layer]) -> None:
    """Lets layers of one model and one input width share their casts."""
    cast = SharedCast(tuple(layer._fp8.scales.row for layer in layers), layers[0]._fp8.scales.tables.device)
    for position, layer in enumerate(layers):
        layer._fp8.scales.stack, layer._fp8.scales.position = cast, position
        layer._fp8.link(layer)


def assign_scale_rows(layers: dict[str, Any]) -> None:
    """Converts the layers that are not yet, and gives all a row in one new table, so that one launch updates them."""
    model = ModelScales([(name, *weight_shape(layer)) for name, layer in layers.items()])
    stacks: dict[SharedCast, dict[int, Any]] = {}
    for row, layer in enumerate(layers.values()):
        scales = LayerScales(model, row, layer.weight.device)
        if isinstance(layer, ScaledWeight) and "_fp8" in vars(layer):
            old, layer._fp8.scales = layer._fp8.scales, scales
            scales.take_state(old.tables, old.row)
            scales.quantizers, scales.recast_in_backward = old.quantizers, old.recast_in_backward
            scales.recast_if_sharded, scales.low_memory = old.recast_if_sharded, old.low_memory
            if old.stack is not None:
                stacks.setdefault(old.stack, {})[old.position] = layer
        else:
            if isinstance(layer, nn.Module):
                set_class(layer, Linear) if type(layer) is nn.Linear else mix_in(layer, FP8Layer)
            vars(layer)["_fp8"] = LayerState(scales)
        vars(layer)["_fp8"].link(layer)
    for cast, members in stacks.items():
        if len(members) == cast.size:
            stack([members[position] for position in range(cast.size)])
