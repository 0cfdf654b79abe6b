"""A LoRA wrapper around an FP8 layer, which then takes that layer's place in a fusion."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..scaling.weight_cache import invalidate_all
from ..torch_private import has_global_hooks, has_hooks
from .base import LinearLayer, TakesOutput, project, weight_of
from .class_swap import Mixin, hides_forward, mix_in
from .handover import take_norm
from .lora_params import adapters_of, base_of, is_lora
from .tensors import is_distributed


class Merges(Mixin):
    """Any of PEFT's wrappers. They merge through `.data`, which leaves no sign for a cached weight to notice."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    def merge(self, *args: Any, **kwargs: Any) -> Any:
        return self._changing_weights(super().merge, *args, **kwargs)  # type: ignore[misc]

    def unmerge(self, *args: Any, **kwargs: Any) -> Any:
        return self._changing_weights(super().unmerge, *args, **kwargs)  # type: ignore[misc]

    def _changing_weights(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        finally:
            invalidate_all()  # the weight may be tied to another layer's


class Adapted(TakesOutput, Merges):
    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        base = base_of(self)
        folds = not (args or kwargs or has_global_hooks()) and can_fold([self], [base], x)
        if not (folds and base._fp8_can_fuse([base], x)):
            return super().forward(x, *args, **kwargs)
        return project([base], x, take_norm(x, self), [self])[0]


def can_fold(holders: Sequence[Any], layers: Sequence[Any], x: Tensor) -> bool:
    """Whether the adapters of a stack, in which some layers have wrappers, can run inside its call."""
    for holder, layer in zip(holders, layers, strict=True):
        if not (isinstance(layer, LinearLayer) and layer._fp8_takes_adapters()):
            return False
        weight = weight_of(layer)
        if weight.requires_grad or is_distributed(weight) or is_distributed(x):
            return False
        adapters = [] if holder is layer else adapters_of(holder) if isinstance(holder, Adapted) else None
        if adapters is None or any([one.a.device != x.device or one.b.device != x.device for one in adapters]):
            return False
    return True


def can_fuse(holders: Sequence[Any], stacked: int, x: Tensor) -> bool:
    """Whether the first so many can run as one GEMM now, and the last, if there is one more, after them."""
    layers = [base_of(one) for one in holders]
    if not (isinstance(layers[0], LinearLayer) and layers[0]._fp8_can_fuse(layers[:stacked], x, *layers[stacked:])):
        return False
    for part in (slice(stacked), slice(stacked, None)):
        wrappers = [holder for holder, layer in zip(holders[part], layers[part], strict=True) if holder is not layer]
        if wrappers and (any([has_hooks(one) for one in wrappers]) or not can_fold(holders[part], layers[part], x)):
            return False
    return True


def adopt(wrapper: nn.Module) -> None:
    if not hides_forward(wrapper):
        mix_in(wrapper, Adapted)


def follow_merges(module: nn.Module) -> None:
    """If it is one of PEFT's wrappers."""
    if any(kind.__name__ == "BaseTunerLayer" and kind.__module__.startswith("peft.") for kind in type(module).__mro__):
        mix_in(module, Merges)


def _on_new_child(parent: nn.Module, name: str, child: object) -> None:
    if name == "base_layer" and isinstance(child, LinearLayer) and is_lora(parent):
        adopt(parent)
    if name == "base_layer" and isinstance(child, Mixin):
        follow_merges(parent)


@functools.cache
def watch_wrappers() -> None:
    """For adapters that are added after the layers have become FP8 layers."""
    register_module_module_registration_hook(_on_new_child)
