"""A model with PEFT's adapters, as it would be after `merge_and_unload`. The model itself is unchanged."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..nn.class_swap import original_class
from ..nn.lora_params import is_trained_in_full, is_tuner
from ..tensor.decoded import plain
from ..text import some
from .layout import CheckpointError


def _shallow_copy(module: nn.Module, kind: type[nn.Module] | None = None) -> Any:
    twin = object.__new__(kind or type(module))
    own = {name: dict(vars(module)[name]) for name in ("_modules", "_parameters", "_buffers")}
    vars(twin).update(vars(module) | own)
    return twin


def _active_part(wrapper: Any) -> nn.Module:
    """Of the wrapper for `modules_to_save` or trainable tokens."""
    if "token_adapter" in wrapper._modules:
        return wrapper.token_adapter
    active = (
        []
        if wrapper.disable_adapters
        else [adapter for adapter in wrapper.active_adapters if adapter in wrapper.modules_to_save]
    )
    return wrapper.modules_to_save[active[0]] if active else wrapper.original_module


def _merged_into(wrapper: Any, base: nn.Module) -> None:
    """By PEFT's own code, on a copy of the wrapper that has `base` for its base."""
    twin = _shallow_copy(wrapper, original_class(wrapper))
    vars(twin).update(merged_adapters=list(wrapper.merged_adapters), _caches={})  # DoRA keeps its norms there
    twin._modules["base_layer"] = base
    if is_tuner(wrapper.base_layer):
        _merged_into(wrapper.base_layer, base)
    if not (wrapper.disable_adapters or set(wrapper.active_adapters) <= set(wrapper.merged_adapters)):
        twin.merge(
            adapter_names=[adapter for adapter in wrapper.active_adapters if adapter not in wrapper.merged_adapters]
        )


class Merged:
    """`model` has the names of the model without adapters. Its adapted modules get their values from `values`."""

    def __init__(self, model: Any) -> None:
        self._wrappers: dict[nn.Module, nn.Module] = {}
        self._last: tuple[nn.Module, nn.Module] | None = None
        configs = getattr(model, "peft_config", None) or {}
        if unmergeable := [
            name for name, config in configs.items() if config.is_prompt_learning or config.is_adaption_prompt
        ]:
            raise CheckpointError(f"The adapters {some(unmergeable)} learn prompts, which no weight can hold.")
        self.model = self._unwrapped(model.get_base_model() if hasattr(type(model), "get_base_model") else model)

    def _unwrapped(self, module: Any) -> Any:
        if module is not None and is_trained_in_full(module):
            return self._unwrapped(_active_part(module))
        if module is not None and is_tuner(module):
            self._wrappers[module.get_base_layer()] = module
            return module.get_base_layer()
        children = {} if module is None else {name: self._unwrapped(child) for name, child in module._modules.items()}
        if all(child is module._modules[name] for name, child in children.items()):
            return module
        twin = _shallow_copy(module)
        twin._modules.update(children)
        return twin

    def adapters(self) -> list[Tensor]:
        return [parameter for wrapper in self._wrappers.values() for parameter in wrapper.parameters()]

    def is_adapted(self, module: nn.Module) -> bool:
        return module in self._wrappers

    def values(self, module: nn.Module, name: str) -> Tensor:
        """Of one of the module's tensors. Only the last module's are kept."""
        if not self.is_adapted(module) or name not in module._parameters:
            return plain(getattr(module, name)).detach()
        if self._last is None or self._last[0] is not module:
            self._last = None
            base = _shallow_copy(module, nn.Linear if isinstance(module, nn.Linear) else original_class(module))
            for key in [key for key, parameter in module._parameters.items() if parameter is not None]:
                base._parameters[key] = nn.Parameter(getattr(module, key).detach().clone(), requires_grad=False)
            try:
                with torch.no_grad():
                    _merged_into(self._wrappers[module], base)
            except (NotImplementedError, TypeError, ValueError) as error:
                raise CheckpointError(
                    f"PEFT cannot merge a {type(self._wrappers[module]).__name__} ({error})."
                ) from error
            self._last = module, base
        return self._last[1]._parameters[name].detach()  # type: ignore[union-attr]
