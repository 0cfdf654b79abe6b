"""What the converters for the releases of torchtitan share. Imports none of them."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from torch import nn

from ..conversion.convert import convert
from ..conversion.selection import select_layers
from ..distributed import ScalingState
from ..errors import ConversionError, FP8Warning
from ..nn.grouped import GroupedLayer
from ..nn.layers import fp8_layers, named_modules, scaled_weights

SKIP_SMALL = "auto_filter_small_kn"  # not a name but a switch, which torchtitan takes among filter_fqns
_HEADS = ("lm_head", "output")  # 0.2 has the second; later releases call the head from the loss, outside any block


def checked_filters(filter_fqns: object) -> list[str]:
    if not isinstance(filter_fqns, (list, tuple)) or not all(isinstance(part, str) and part for part in filter_fqns):
        raise ConversionError(
            f"filter_fqns={filter_fqns!r} is not valid; pass a list of parts of names, such as ['wk']."
        )
    return list(filter_fqns)


def left_out(name: str, filter_fqns: Sequence[str]) -> str | None:
    if name in _HEADS:
        return "language-model head"
    return next((f"filter_fqns has {part!r}" for part in filter_fqns if part in name), None)


def require_fp8_layers(model: nn.Module, filter_fqns: Sequence[str]) -> None:
    if not scaled_weights(model):
        raise ConversionError(
            f"With filter_fqns={list(filter_fqns)}, no layer can run in FP8; "
            "print(fp8autocast.summary(model)) says why."
        )


def convert_filtered(model: nn.Module, filter_fqns: Sequence[str]) -> None:
    """Converts as by default, but not the head, nor a layer whose name contains one of the filters."""
    wanted = [candidate for candidate in select_layers(model) if not left_out(candidate.name, filter_fqns)]
    chosen = {candidate.module for candidate in wanted if candidate.reason is None}
    convert(model, filter_fn=lambda module, _: module in chosen, skip_small=SKIP_SMALL in filter_fqns)
    require_fp8_layers(model, filter_fqns)
    if stuck := [candidate for candidate in wanted if candidate.reason and candidate.reason.endswith("own forward")]:
        message = f"{len(stuck)} layers stay in high precision, such as {stuck[0].name!r}: {stuck[0].reason}."
        warnings.warn(f"{message} Add them to filter_fqns to silence this.", FP8Warning, stacklevel=2)


def scaling_state(model_parts: nn.Module | Sequence[nn.Module]) -> ScalingState:
    """One Stateful for all of a rank's pipeline stages. Layers keep their names, so any other split can load it."""
    holder = nn.Module()
    for part in [model_parts] if isinstance(model_parts, nn.Module) else model_parts:
        holder._modules.update(fp8_layers(part))
        holder._modules.update(
            (name, module) for name, module in named_modules(part) if isinstance(module, GroupedLayer)
        )
    return ScalingState(holder)
