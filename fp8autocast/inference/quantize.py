"""`quantize_model_fp8`."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from ..errors import FP8Warning, StateError
from ..fusions.fused import Fused, join_stacks
from ..fusions.planning import FusionPlan
from ..kernels import extension
from ..nn.encoder import close_fast_paths
from ..text import printable
from ..torch_private import bookkeeping
from .encoding import ROWWISE, Encoded
from .linear import FrozenLinear, freeze
from .plan import make_plan
from .thawing import thaw_on_load

_log = logging.getLogger("fp8autocast")


class LayerCount(int):
    """How many layers went to FP8. `kept` gives the reason for each linear layer that did not."""

    kept: dict[str, str]


def report(count: int, kept: dict[str, str]) -> LayerCount:
    for name, reason in kept.items():
        _log.info("%s stays in high precision: %s", printable(name), printable(reason))
    result = LayerCount(count)
    result.kept = kept
    return result


def _refuse_save_pretrained(*_: Any, **__: Any) -> None:
    raise StateError(
        "save_pretrained would write FP8 weights that load without their scales; use fp8autocast.export(model, folder)."
    )


def install(
    model: nn.Module, layers: Mapping[str, nn.Module], encode: Callable[[str], Encoded], fusions: FusionPlan | None
) -> None:
    """Freezes one layer at a time, so that each frees its old weight before the next is cast."""
    with bookkeeping():
        for name, layer in layers.items():
            freeze(layer, encode(name), fusions is not None)
        if fusions is not None:
            fusions.apply()
        for module in model.modules():
            if isinstance(module, Fused) and fusions is not None:
                join_stacks(module)
                if join_stacks not in module._load_state_dict_post_hooks.values():
                    module.register_load_state_dict_post_hook(join_stacks)
    close_fast_paths(model)
    thaw_on_load(model)
    for module in model.modules():
        saves = hasattr(type(module), "save_pretrained") and not hasattr(module, "peft_config")
        if saves and any(isinstance(below, FrozenLinear) for below in module.modules()):
            module.__dict__["save_pretrained"] = _refuse_save_pretrained


def quantize_model_fp8(
    model: nn.Module, scheme: str = ROWWISE, *, skip: str | Iterable[str] = (), fuse: bool | None = None
) -> LayerCount:
    """Turns the model's linear layers into frozen FP8 ones, in place, and returns how many.

    "rowwise" scales each weight row, and each token as it comes. "static" has one scale per tensor, and needs
    `calibrate` or FP8 training first. `skip` takes whole segments of dotted names, or globs. `fuse` defaults to what
    `convert` was given. The result is an int, whose `kept` says why each other linear layer was left alone. On any
    error the model is unchanged.
    """
    plan = make_plan(model, scheme, skip, fuse=fuse)
    new: dict[str, Any] = {name: layer for name, layer in plan.layers.items() if not isinstance(layer, FrozenLinear)}
    for device in {layer.weight.device for layer in new.values()}:
        extension.backend(device)  # raises for a device without FP8
    if new:
        install(model, new, plan.encode, plan.fusions)
    elif not plan.layers:
        warnings.warn("No layer was quantised; the result's `kept` says why.", FP8Warning, stacklevel=2)
    return report(len(new), plan.kept)
