"""FSDP2's all-gather of weights, in FP8."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import Tensor, nn

from ..errors import ConversionError, StateError
from ..nn.grouped import ExpertWeight, GroupedLayer
from ..nn.layers import scaled_weights
from ..tensor.weights import ShardedWeight
from ..torch_private import bookkeeping, local_tensor
from ..torch_private.fsdp import is_managed
from .gatherer import Gatherer
from .weight_scale import WeightScale, measure

Model = TypeVar("Model", bound=nn.Module)


def _with_local(tensor: Any, wrapped: bool, name: str = "weight") -> Tensor:
    """An alias of a tensor or a DTensor, whose local tensor is a ShardedWeight or is plain."""
    local = local_tensor(tensor)
    plain = (local.plain if isinstance(local, ShardedWeight) else local).detach()
    new = ShardedWeight(plain, None, name if plain.dim() == 3 else None) if wrapped else plain
    if local is tensor:
        return new
    return type(tensor).from_local(
        new, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
    )


def _save_plain(layer: nn.Module, saved: dict[str, Any], prefix: str, _metadata: Any) -> None:
    for name in _travelling(layer):
        if not isinstance(weight := saved[prefix + name], nn.Parameter):  # not with keep_vars=True
            saved[prefix + name] = _with_local(weight, False)


def _assign_wrapped(layer: nn.Module, loaded: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    for name in _travelling(layer) if metadata.get("assign_to_params_buffers") else ():
        if isinstance(weight := loaded.get(prefix + name), Tensor):
            loaded[prefix + name] = _with_local(weight, True, name)


def _travelling(module: nn.Module) -> list[str]:
    """The names of its weights that have a gatherer."""
    weights = module._fp8.weights if isinstance(module, GroupedLayer) else {"weight": module}
    return [name for name, weight in weights.items() if weight._fp8.gatherer is not None]  # type: ignore[union-attr]


def enable_fp8_all_gather(model: Model, *, recompute_weight: bool = True) -> Model:
    """Makes FSDP2 gather the converted layers' weights in FP8, in blocks whose recipe has one scale per tensor.

    Call it after `convert` and before `fully_shard`. In place; returns the model. Tied weights, Conv1D's, and experts
    whose widths are no multiples of 16 go on travelling in high precision. Backward needs each weight transposed:
    `recompute_weight=False` keeps that copy, unsharded, from forward, where the default makes it from the weight that
    FSDP2 gathers again.
    """
    if not isinstance(recompute_weight, bool):
        raise ConversionError(f"recompute_weight={recompute_weight!r} is not valid; pass True or False.")
    layers = scaled_weights(model)
    if not layers:
        raise ConversionError("The model has no FP8 layer; call fp8autocast.convert(model) first.")
    if sharded := [name for name, layer in layers.items() if is_managed(layer._home()[0])]:
        raise ConversionError(
            f"Layer {sharded[0]!r} is sharded already; call enable_fp8_all_gather before fully_shard."
        )
    owners = collections.Counter(
        id(parameter) for module in model.modules() for parameter in module._parameters.values()
    )
    for layer in layers.values():
        module, name = layer._home()
        aligned_stack = isinstance(layer, ExpertWeight) and not any(size % 16 for size in layer.weight.shape[1:])
        if (isinstance(layer, nn.Linear) or aligned_stack) and owners[id(layer.weight)] == 1:
            if not _travelling(module):
                module.register_state_dict_post_hook(_save_plain)
                module.register_load_state_dict_pre_hook(_assign_wrapped)
            if layer._fp8.gatherer is None:
                wrapped = _with_local(layer.weight.detach(), True, name)
                setattr(module, name, nn.Parameter(wrapped, layer.weight.requires_grad))
            layer._fp8.gatherer = Gatherer(recompute_weight)
    return model


def precompute_fp8_scales_for_fsdp(model: nn.Module | Iterable[nn.Module]) -> None:
    """Measures all weights that travel in FP8 with one all-reduce, in place of one for each at its next gather.

    Call it on every rank after the optimizer step, with the model or a list of its pipeline parts.
    A weight that changes afterwards is measured again.
    """
    parts = list(model) if isinstance(model, (list, tuple)) else [model]
    converted: list[Any] = [layer for part in parts for layer in scaled_weights(part).values()]  # type: ignore[arg-type]
    layers = [layer for layer in converted if layer._fp8.gatherer is not None]
    if converted and not layers:
        raise StateError("No weight of this model travels in FP8; call enable_fp8_all_gather before fully_shard.")
    by_group: dict[object, list[WeightScale]] = {}
    for scale in dict.fromkeys(layer._fp8.gatherer.attach(layer).scale for layer in layers):
        by_group.setdefault(scale.group, []).append(scale)
    with bookkeeping():
        for scales in by_group.values():
            measure(scales)
            for scale in scales:
                scale.finish_precomputing()
