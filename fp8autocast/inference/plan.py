"""Which layers are frozen, with which scales. Quantising, exporting and ranking all start from one plan."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..conversion.selection import Candidate, as_patterns, require_usable_weight, select_layers
from ..errors import ConversionError, FP8Error, RecipeError
from ..formats import E4M3
from ..fusions.planning import FusionPlan, plan_fusions
from ..kernels.enums import Role
from ..nn.base import weight_of
from ..nn.layers import fp8_layers, named_modules
from ..nn.tensors import is_plain
from ..saving import meta_of
from ..scaling.meta import Arrays
from ..text import some
from .encoding import SCHEMES, STATIC, Encoded, encode_weight, row_scales, stored_scale, tensor_scale
from .linear import FrozenLinear
from .readers import weight_readers

# Siblings that serving engines load into one matrix, whatever the model's own code does with them.
ENGINE_GROUPS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


class CalibrationError(FP8Error, ValueError):
    """Calibration failed, or did not gather what is needed."""


class LayerName(str):
    """In `skip`, exactly one layer. As a pattern, "0" would match "blocks.0.up" too."""


@dataclass
class Plan:
    layers: dict[str, nn.Module]  # to be frozen, or frozen already
    kept: dict[str, str]  # why the others are not
    groups: list[list[str]]  # every layer once, with those that share its scales
    fusions: FusionPlan | None  # None for fuse=False
    amaxes: dict[str, tuple[float, float]] = field(default_factory=dict)  # static: of the weight and of the input
    _row_scales: dict[str, Tensor] = field(default_factory=dict)  # costly, and ranking encodes for every batch

    def encode(self, name: str) -> Encoded:
        layer = self.layers[name]
        if isinstance(layer, FrozenLinear):
            return layer.encoded()
        weight = weight_of(layer)
        if name in self.amaxes:
            weight_amax, input_amax = self.amaxes[name]
            input_scale = stored_scale(input_amax, weight.device)
            return encode_weight(weight, tensor_scale(weight_amax, weight.device), input_scale)
        if name not in self._row_scales:
            self._row_scales[name] = row_scales(weight)
        return encode_weight(weight, self._row_scales[name], None)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside torch.compile and data-parallel wrappers."""
    return [module for name, module in named_modules(model) if not name][-1]


def _candidates(model: nn.Module, skip: str | Iterable[str]) -> list[Candidate]:
    patterns = as_patterns(skip)
    exact = {pattern for pattern in patterns if isinstance(pattern, LayerName)}
    candidates = select_layers(model, [pattern for pattern in patterns if pattern not in exact])
    if unknown := exact - {one.name for one in candidates}:
        raise ConversionError(f"skip names {some(sorted(unknown))}, which this model lacks; rank this very model.")
    # Hugging Face models cast activations to these layers' weight type.
    in_float32 = set(getattr(unwrapped(model), "_keep_in_fp32_modules", None) or ())
    readers = weight_readers(model)
    for one in candidates:
        if isinstance(one.module, FrozenLinear):
            one.reason = None
            continue
        one.reason = one.reason or ("ranked as sensitive" if one.name in exact else None)
        one.reason = one.reason or one.module.__dict__.get("_fp8_reason")
        if one.reason is None and in_float32 & set(one.name.split(".")):
            one.reason = "the model asks to keep it in float32"
        if one.reason is None and one.module in readers:
            one.reason = f"{readers[one.module]} may use its weight, or cast to that weight's type"
        if one.reason is None:
            require_usable_weight(one)
            outputs, inputs = weight_of(one.module).shape
            if outputs % 16 or inputs % 16 or not outputs * inputs:
                one.reason = f"its widths, {inputs} and {outputs}, are not both multiples of 16"
    return candidates


def _engine_groups(names: Collection[str]) -> list[list[str]]:
    groups: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for name in names:
        parent, _, last = name.rpartition(".")
        for members in ENGINE_GROUPS:
            if last in members:
                groups.setdefault((parent, members), []).append(name)
    return list(groups.values())


def _tied_groups(model: nn.Module) -> list[list[str]]:
    """Modules whose weights transformers ties again after loading."""
    groups: dict[str, list[str]] = {}
    for copy, source in (getattr(model, "all_tied_weights_keys", None) or {}).items():
        groups.setdefault(source, [source.removesuffix(".weight")]).append(copy.removesuffix(".weight"))
    return list(groups.values())


def _keep_groups_whole(model: nn.Module, layers: dict[str, nn.Module], kept: dict[str, str]) -> None:
    groups = [(group, "serving engines fuse") for group in _engine_groups([*layers, *kept])]
    groups += [(group, "loaders tie") for group in _tied_groups(model)]
    count = None
    while count != len(layers):  # a layer kept for one group may break another
        count = len(layers)
        for group, bond in groups:
            cause = next((name for name in group if name not in layers), None)
            for name in [name for name in group if name in layers] if cause else ():
                if isinstance(layers.pop(name), FrozenLinear):
                    raise ConversionError(
                        f"Layer {name!r} is frozen in FP8 and {cause!r} is not, but {bond} the two. "
                        "Export the original model, or skip both when quantising."
                    )
                kept[name] = f"{bond} it with {cause}, which is kept"


def _groups(layers: dict[str, nn.Module], fusions: FusionPlan) -> list[list[str]]:
    name_of = {layer: name for name, layer in layers.items()}
    group_of: dict[str, tuple[str, ...]] = {name: (name,) for name in layers}
    for names in [[name_of[layer] for layer in stack] for stack in fusions.stacks()] + _engine_groups(layers):
        merged = tuple(dict.fromkeys(member for name in names for member in group_of[name]))
        group_of.update(dict.fromkeys(merged, merged))
    return [list(group) for group in dict.fromkeys(group_of.values())]


def _weight_amax(name: str, layer: nn.Module) -> float:
    weight = weight_of(layer).detach()
    if weight.is_meta or not is_plain(weight):
        found = "on the meta device" if weight.is_meta else f"a {type(weight).__name__}"
        raise ConversionError(f"The weight of {name!r} is {found}; load or gather the whole weights first.")
    amax = torch.stack(torch.aminmax(weight)).abs().max().item()
    if not math.isfinite(amax):
        raise ConversionError(f"The weight of {name!r} is not finite (it holds {amax}); start from sound weights.")
    return amax


def _input_amax(state: Arrays) -> float:
    """From the last calibration, or from the history if the layer has trained since. Zero if it never ran."""
    amax = state["calibration_amax"][Role.INPUT] or state["amax_history"][:, Role.INPUT].max()
    # A history of length 1 lives on only in the scale.
    target = state["scale_target"][Role.INPUT]
    return float(amax or (E4M3.max if target < 0 else target) * state["scale_inv"][Role.INPUT])


def _input_amaxes(model: nn.Module, names: Collection[str]) -> dict[str, float]:
    states = meta_of(model) if fp8_layers(model) else {}
    amaxes = {name: _input_amax(states[name]["scaling_fwd"]) if name in states else 0.0 for name in names}
    if unreached := [name for name, amax in amaxes.items() if not amax > 0]:
        raise CalibrationError(
            f"Static scales need calibration, which never reached {some(unreached)}, or saw only zeros there. "
            "Run fp8autocast.calibrate(model, batches) on data that uses them, skip them, or pass scheme='rowwise'."
        )
    return amaxes


def should_fuse(model: nn.Module, fuse: bool | None) -> bool:
    """By default, as the model was converted or frozen before."""
    if fuse is not None and not isinstance(fuse, bool):
        raise ConversionError(f"fuse={fuse!r} is not valid; pass True, False or None.")
    frozen = [module.fuse for module in model.modules() if isinstance(module, FrozenLinear)]
    return all([*frozen, *(layer._fp8.fuse for layer in fp8_layers(model).values())]) if fuse is None else fuse


def make_plan(
    model: nn.Module, scheme: str, skip: str | Iterable[str], *, for_engines: bool = False, fuse: bool | None = None
) -> Plan:
    """Checks everything, and changes nothing."""
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise RecipeError(f"scheme={scheme!r} is not valid; pass 'static' or 'rowwise'.")
    candidates = _candidates(model, skip)
    layers = {one.name: one.module for one in candidates if one.reason is None}
    kept = {one.name: one.reason for one in candidates if one.reason is not None}
    if other := [name for name, one in layers.items() if isinstance(one, FrozenLinear) and one.scheme != scheme]:
        raise ConversionError(
            f"{some(other)} cannot become {scheme}: they are frozen as {layers[other[0]].scheme}. "
            "Pass that scheme, or start from the original model."
        )
    if for_engines:
        _keep_groups_whole(model, layers, kept)
    weights = {name: _weight_amax(name, one) for name, one in layers.items() if not isinstance(one, FrozenLinear)}
    inputs = _input_amaxes(model, weights) if scheme == STATIC else {}
    fusions = plan_fusions(model, set(layers.values()), frozen=True) if should_fuse(model, fuse) else None
    plan = Plan(layers, kept, _groups(layers, fusions or FusionPlan()), fusions)
    for group in plan.groups:
        members = [name for name in group if name in inputs]
        for name in members:
            plan.amaxes[name] = max(weights[one] for one in members), max(inputs[one] for one in members)
    return plan
