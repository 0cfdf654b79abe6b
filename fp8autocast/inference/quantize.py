"""`quantize_model_fp8`."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from ..conversion.fusion import Fusions
from ..errors import FP8Warning, StateError
from ..kernels import extension
from ..text import printable
from ..torch_private import bookkeeping
from .encoding import ROWWISE, Encoded
from .fused import apply_fusions
from .linear import FrozenLinear, freeze
from .plan import make_plan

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


def _nothing(*_: Any) -> None:
    return None


def _close_ways_round(module: nn.Module) -> None:
    """Stops what would use the FP8 weights without their scales."""
    if hasattr(type(module), "save_pretrained") and not hasattr(module, "peft_config"):
        module.__dict__["save_pretrained"] = _refuse_save_pretrained
    if isinstance(module, nn.TransformerEncoderLayer):
        module.register_forward_hook(_nothing)  # any hook turns off its fast path, which never calls its layers
    if isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False


def install(
    model: nn.Module, layers: Mapping[str, nn.Module], encode: Callable[[str], Encoded], fusions: Fusions
) -> None:
    """Freezes one layer at a time, so that each frees its old weight before the next is cast."""
    with bookkeeping():
        for name, layer in layers.items():
            freeze(layer, encode(name))
        apply_fusions(model, fusions)
    for module in model.modules():
        if any(isinstance(below, FrozenLinear) for below in module.modules()):
            _close_ways_round(module)


def quantize_model_fp8(model: nn.Module, scheme: str = ROWWISE, *, skip: str | Iterable[str] = ()) -> LayerCount:
    """Turns the model's linear layers into frozen FP8 ones, in place, and returns how many.

    "rowwise" scales each weight row, and each token as it comes. "static" has one scale per tensor, and needs
    `calibrate` or FP8 training first. `skip` takes whole segments of dotted names, or globs. The result is an int,
    whose `kept` says why each other linear layer was left alone. On any error the model is unchanged.
    """
    plan = make_plan(model, scheme, skip)
    new: dict[str, Any] = {name: layer for name, layer in plan.layers.items() if not isinstance(layer, FrozenLinear)}
    for device in {layer.weight.device for layer in new.values()}:
        extension.backend(device)  # raises for a device without FP8
    if new:
        install(model, new, plan.encode, plan.fusions)
    elif not plan.layers:
        warnings.warn("No layer was quantised; the result's `kept` says why.", FP8Warning, stacklevel=2)
    return report(len(new), plan.kept)
