"""A LoRA wrapper around an FP8 layer, which then takes that layer's place in a fusion."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_module_registration_hook

from ..kernels.producers import Producer
from ..torch_private import has_global_hooks
from .base import LinearLayer, TakesOutput, parameters_of, project
from .class_swap import Mixin, hides_forward, mix_in
from .expert_adapters import AdaptedExperts, is_parameter_wrapper
from .handover import take_norm
from .lora_params import Adapter, adapters_of, is_lora, is_tuner
from .merging import Merges
from .tensors import is_distributed


class Adapted(TakesOutput, Merges):
    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return super().forward(x, *args, **kwargs)
        return self._fp8_forward(x, take_norm(x, self) if is_dynamo_compiling() else None)

    def _fp8_forward(self, x: Tensor, norm: Producer | None) -> Tensor:
        stack = None if has_global_hooks() else fusable([self], 1, x)
        return super().forward(x) if stack is None else project(stack.layers, x, norm, stack.adapters)[0]


class Fusable(NamedTuple):
    """Layers that can run as one GEMM now, perhaps with one more after them."""

    layers: list[Any]
    adapters: list[Adapter]  # of the stacked ones
    last_adapters: list[Adapter]


def fusable(holders: Sequence[Any], stacked: int, x: Tensor) -> Fusable | None:
    """`holders` are layers or their wrappers. The first so many are stacked."""
    layers = []
    for holder in holders:
        layers.append(holder._modules["base_layer"] if isinstance(holder, Adapted) else holder)
    if not (isinstance(layers[0], LinearLayer) and layers[0]._fp8_can_fuse(layers[:stacked], x, *layers[stacked:])):
        return None
    adapters: list[list[Adapter]] = [[], []]
    for at, part in enumerate((slice(stacked), slice(stacked, None))):
        if any(map(operator.is_not, holders[part], layers[part])):
            if (found := _adapters_within(holders[part], layers[part], x)) is None:
                return None
            adapters[at] = found
    return Fusable(layers, *adapters)


def _adapters_within(holders: Sequence[Any], layers: Sequence[Any], x: Tensor) -> list[Adapter] | None:
    """Those of a stack in which some layers have wrappers, if they can all run inside its call."""
    found: list[Adapter] = []
    for place, (holder, layer, weight) in enumerate(zip(holders, layers, parameters_of(layers), strict=False)):
        has_subclass = type(x) is not Tensor or type(weight) not in (Tensor, nn.Parameter)
        if weight.requires_grad or (has_subclass and (is_distributed(weight) or is_distributed(x))):
            return None
        own = [] if holder is layer else adapters_of(holder, place)
        if own is None or not layer._fp8_takes_adapters():
            return None
        found += own
    return found if all([adapter.a.device == adapter.b.device == x.device for adapter in found]) else None


def adopt(wrapper: nn.Module) -> None:
    if not hides_forward(wrapper):
        mix_in(wrapper, Adapted)


def _follow(module: nn.Module) -> None:
    if is_tuner(module):
        mix_in(module, AdaptedExperts if is_parameter_wrapper(module) else Merges)


def follow_wrappers(model: nn.Module) -> None:
    """Those of PEFT around FP8 modules. One for a parameter may wrap another."""
    for module in reversed(list(model.modules())):
        if isinstance(dict(module.named_children()).get("base_layer"), Mixin):
            _follow(module)


def _on_new_child(parent: nn.Module, name: str, child: object) -> None:
    if name == "base_layer" and isinstance(child, LinearLayer) and is_lora(parent):
        adopt(parent)
    if name == "base_layer" and isinstance(child, Mixin):
        _follow(parent)


@functools.cache
def watch_wrappers() -> None:
    """For adapters that are added after the layers have become FP8 layers."""
    register_module_module_registration_hook(_on_new_child)
