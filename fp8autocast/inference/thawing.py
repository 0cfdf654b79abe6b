"""Lets a frozen model load the `state_dict` of one that kept more of its modules in high precision.

Version 0.1.1 kept all experts, and the layers whose weights a module above them reads.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import E4M3, HIGH_PRECISION
from ..nn.class_swap import original_class, set_class
from .frozen import FrozenModule
from .linear import FrozenLinear


def _thaw(module: FrozenModule) -> None:
    weights = {name: module._values(name).contiguous() for name in module._frozen_names()}
    for name in [name for name in module._buffers if module._is_frozen_buffer(name)]:
        delattr(module, name)
    for name in ("_fp8", "weight_dtype", "fuse", "fast_accumulation", "input_scale", "input_info"):
        vars(module).pop(name, None)
    set_class(module, nn.Linear if original_class(module) is FrozenLinear else original_class(module))
    for name, values in weights.items():
        module.register_parameter(name, nn.Parameter(values, requires_grad=False))
    vars(module)["_fp8_reason"] = "the loaded state_dict has it in high precision"


def _thaw_what_was_kept(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: object) -> None:
    """A `state_dict` with nothing in FP8 is a mistake, which each frozen module reports."""
    dtypes = {key: one.dtype for key, one in state.items() if isinstance(one, Tensor)}
    for path, module in model.named_modules() if E4M3.dtype in dtypes.values() else ():
        start = f"{prefix}{path}." if path else prefix
        names = module._frozen_names() if isinstance(module, FrozenModule) else ()
        if names and all(
            dtypes.get(start + one) in HIGH_PRECISION and f"{start}{one}_scale" not in state for one in names
        ):
            with torch.inference_mode(False):
                _thaw(module)  # type: ignore[arg-type]


def thaw_on_load(model: nn.Module) -> None:
    if all(getattr(one, "hook", None) is not _thaw_what_was_kept for one in model._load_state_dict_pre_hooks.values()):
        model.register_load_state_dict_pre_hook(_thaw_what_was_kept)
