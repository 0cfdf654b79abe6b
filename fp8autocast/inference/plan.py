"""The scales of the chosen layers. Quantising, exporting, ranking and rounding all start from one plan."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..conversion.selection import is_linear
from ..errors import ConversionError, FP8Error, RecipeError
from ..formats import E4M3
from ..fusions.planning import FusionPlan, plan_fusions
from ..kernels.enums import Role
from ..nn.layers import fp8_layers
from ..nn.tensors import is_plain
from ..saving import meta_of
from ..scaling.meta import Arrays
from ..tensor.encoding import (
    ROWWISE,
    SCHEMES,
    STATIC,
    Encoded,
    encode_as,
    encode_weight,
    scales_for,
    stored_scale,
    tensor_scale,
)
from ..text import some
from .choice import Choice, Values, choose, matrices_of
from .experts import FrozenExperts
from .frozen import FrozenModule
from .linear import FrozenLinear
from .staleness import why_stale

# Siblings that serving engines load into one matrix, whatever the model's own code does with them, by its name there.
ENGINE_GROUPS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj", "v_proj_current", "v_proj_delayed", "self_attn.gate_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "qkv": ("query", "key", "value"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "w13": ("w1", "w3"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}


class CalibrationError(FP8Error, ValueError):
    """Calibration failed, or did not gather what is needed."""


def scheme_for(module: nn.Module, scheme: str) -> str:
    """Experts have no static scales: calibration rarely reaches them all, and transformers drops any it finds."""
    return ROWWISE if scheme == STATIC and not is_linear(module) else scheme


@dataclass
class Plan:
    scheme: str
    modules: dict[str, nn.Module]  # to be frozen, or frozen already
    groups: list[list[str]]  # every linear layer once, with those that share its scales
    fusions: FusionPlan | None  # None for fuse=False
    values: Values
    search: bool  # for the best row scales
    amaxes: dict[str, tuple[float, float]] = field(default_factory=dict)  # static: of the weight and of the input
    _scales: dict[str, Tensor] = field(default_factory=dict)  # costly, and ranking encodes for every batch

    def encode(self, name: str, attribute: str = "weight") -> Encoded:
        module = self.modules[name]
        if isinstance(module, FrozenLinear):
            return module.encoded()
        if isinstance(module, FrozenExperts):
            return module.encoded()[attribute]
        weight = matrices_of(module, self.values)[attribute]
        if not is_linear(module):
            return encode_as(weight, scheme_for(module, self.scheme), self.search)
        if name in self.amaxes:
            weight_amax, input_amax = self.amaxes[name]
            input_scale = stored_scale(input_amax, weight.device)
            return encode_weight(weight, tensor_scale(weight_amax, weight.device), input_scale)
        if name not in self._scales:
            self._scales[name] = scales_for(weight, self.scheme, self.search)
        return encode_weight(weight, self._scales[name], None)


def engine_groups(names: Collection[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        for fused, members in ENGINE_GROUPS.items():
            if f".{name}".endswith(tuple(f".{member}" for member in members)):
                groups.setdefault("".join(name.rpartition(".")[:2]) + fused, []).append(name)
    return groups


def _groups(layers: dict[str, nn.Module], fusions: FusionPlan) -> list[list[str]]:
    name_of = {layer: name for name, layer in layers.items()}
    group_of: dict[str, tuple[str, ...]] = {name: (name,) for name in layers}
    for names in [[name_of[layer] for layer in stack] for stack in fusions.stacks()] + [
        *engine_groups(layers).values()
    ]:
        merged = tuple(dict.fromkeys(member for name in names for member in group_of[name]))
        group_of.update(dict.fromkeys(merged, merged))
    return [list(group) for group in dict.fromkeys(group_of.values())]


def finite_amax(name: str, weight: Tensor) -> float:
    if weight.is_meta or not is_plain(weight):
        found = "on the meta device" if weight.is_meta else f"a {type(weight).__name__}"
        raise ConversionError(f"The weight of {name!r} is {found}; load or gather the whole weights first.")
    amax = torch.stack(torch.aminmax(weight.detach())).abs().max().item()
    if not math.isfinite(amax):
        raise ConversionError(f"The weight of {name!r} is not finite (it holds {amax}); start from sound weights.")
    return amax


def _input_amax(state: Arrays) -> float:
    """From the last calibration, or from the history if the layer has trained since. Zero if it never ran."""
    amax = state["calibration_amax"][Role.INPUT] or state["amax_history"][:, Role.INPUT].max()
    # A history of length 1 lives on only in the scale.
    target = state["scale_target"][Role.INPUT]
    return float(amax or (E4M3.max if target < 0 else target) * state["scale_inv"][Role.INPUT])


def require_current_statistics(model: nn.Module, values: Values = getattr, adapters: Iterable[Tensor] = ()) -> None:
    if change := why_stale(model, values, adapters):
        raise CalibrationError(
            f"{change}, so static scales could clip them. "
            "Run fp8autocast.calibrate(model, batches) again, or pass scheme='rowwise'."
        )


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
    frozen = [module.fuse for module in model.modules() if isinstance(module, FrozenModule)]
    return all([*frozen, *(layer._fp8.fuse for layer in fp8_layers(model).values())]) if fuse is None else fuse


def check_scheme(scheme: object) -> None:
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise RecipeError(f"scheme={scheme!r} is not valid; pass 'static', 'rowwise' or 'blockwise'.")


def make_plan(
    model: nn.Module,
    scheme: str,
    choice: Choice,
    fuse: bool | None = None,
    values: Values = getattr,
    search: bool = True,
) -> Plan:
    """Checks everything, and changes nothing. `values` reads a module's weight."""
    check_scheme(scheme)
    frozen = {
        name: module for name, module in choice.modules.items() if isinstance(module, (FrozenLinear, FrozenExperts))
    }
    if other := [name for name, module in frozen.items() if module.scheme != scheme_for(module, scheme)]:
        raise ConversionError(
            f"{some(other)} cannot become {scheme}: they are frozen as {frozen[other[0]].scheme}. "
            "Pass that scheme, or start from the original model."
        )
    weights = {
        name: max(finite_amax(name, weight) for weight in matrices_of(module, values).values())
        for name, module in choice.modules.items()
        if name not in frozen
    }
    layers = {name: module for name, module in choice.modules.items() if is_linear(module)}
    inputs = _input_amaxes(model, [name for name in layers if name in weights]) if scheme == STATIC else {}
    if inputs:
        require_current_statistics(model, values)
    fusions = plan_fusions(model, set(layers.values()), frozen=True) if should_fuse(model, fuse) else None
    plan = Plan(scheme, choice.modules, _groups(layers, fusions or FusionPlan()), fusions, values, search)
    for group in plan.groups:
        members = [name for name in group if name in inputs]
        for name in members:
            plan.amaxes[name] = max(weights[member] for member in members), max(inputs[member] for member in members)
    return plan


def plan_for_linear_layers(model: nn.Module, scheme: str, skip: str | Iterable[str], verb: str) -> Plan:
    """For work that needs their weights in high precision. `verb` names it in the error."""
    choice = choose(model, skip)
    choice.modules = {name: module for name, module in choice.modules.items() if is_linear(module)}
    if any(isinstance(layer, FrozenLinear) for layer in choice.modules.values()):
        raise CalibrationError(f"The model is already frozen in FP8; {verb} the original.")
    return make_plan(model, scheme, choice)
