"""Gives a frozen module its weights back in high precision, where it has to train or a `state_dict` has it so."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..formats import E4M3, HIGH_PRECISION
from ..nn.class_swap import original_class, set_class
from ..nn.lora_params import is_trained_in_full
from ..tensor.decoded import plain
from .frozen import PREPARATIONS, FrozenModule
from .linear import FrozenLinear


def thaw(module: Any, reason: str) -> None:
    with torch.inference_mode(False):
        weights = {name: plain(getattr(module, name)) for name in module._frozen_names()}
    module._weights_replaced()
    for name in [name for name in module._buffers if module._is_frozen_buffer(name)]:
        delattr(module, name)
    for name in ("_fp8", "fuse", "fast_accumulation", "input_scale", "input_info"):
        vars(module).pop(name, None)
    set_class(module, nn.Linear if original_class(module) is FrozenLinear else original_class(module))
    module._parameters.update({name: nn.Parameter(values, requires_grad=False) for name, values in weights.items()})
    vars(module)["_fp8_reason"] = reason


def _on_new_child(parent: nn.Module, name: str, child: Any) -> None:
    """PEFT is about to copy the child, for `modules_to_save` or trainable tokens."""
    if name == "original_module" and child is not None and is_trained_in_full(parent):
        for module in [inner for inner in child.modules() if isinstance(inner, FrozenModule)]:
            thaw(module, "PEFT trains it in full")


PREPARATIONS.append(functools.cache(lambda: register_module_module_registration_hook(_on_new_child)))  # type: ignore[arg-type]


def _thaw_what_was_kept(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: object) -> None:
    """As 0.1.1 kept all experts. A `state_dict` with nothing in FP8 is a mistake, which each frozen module reports."""
    dtypes = {key: value.dtype for key, value in state.items() if isinstance(value, Tensor)}
    for path, module in model.named_modules() if E4M3.dtype in dtypes.values() else ():
        start = f"{prefix}{path}." if path else prefix
        names = module._frozen_names() if isinstance(module, FrozenModule) else ()
        if names and all(
            dtypes.get(start + key) in HIGH_PRECISION and f"{start}{key}_scale" not in state for key in names
        ):
            thaw(module, "the loaded state_dict has it in high precision")


def thaw_on_load(model: nn.Module) -> None:
    if all(
        getattr(wrapper, "hook", None) is not _thaw_what_was_kept
        for wrapper in model._load_state_dict_pre_hooks.values()
    ):
        model.register_load_state_dict_pre_hook(_thaw_what_was_kept)
