"""Which linear layers and experts are frozen, and why the others are not."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..conversion.roles import OUTSIDE_BLOCKS, in_a_block
from ..conversion.selection import (
    Candidate,
    FilterFn,
    as_patterns,
    has_own_class_forward,
    is_linear,
    require_usable_weight,
    select_layers,
)
from ..errors import ConversionError
from ..fusions.experts import Experts
from ..nn.expert_forms import is_llama_4s, weight_names
from ..nn.grouped import GroupedLayer
from ..nn.layers import named_modules
from ..nn.lora_params import is_trained_in_full, is_tuner
from ..text import some
from .frozen import FrozenModule

Values = Callable[[nn.Module, str], Tensor]
_OTHER_MODALITY = re.compile(r"vision|visual|image|audio|speech|video|vq")


class LayerName(str):
    """In `skip`, exactly one layer. As a pattern, "0" would match "blocks.0.up" too."""


@dataclass
class Choice:
    modules: dict[str, nn.Module]  # to be frozen, or frozen already
    kept: dict[str, str]  # why the others are not
    unknown_experts: list[str] = field(default_factory=list)  # never candidates, yet most of their model

    def reasons(self) -> dict[str, str]:
        """For the user."""
        return self.kept | dict.fromkeys(self.unknown_experts, "experts of a form that cannot run in FP8")

    def keep(self, name: str, reason: str) -> None:
        del self.modules[name]
        self.kept[name] = reason


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside torch.compile and data-parallel wrappers."""
    return [module for name, module in named_modules(model) if not name][-1]


def is_transposed(module: Any) -> bool:
    """Whether these are experts with weights of [experts, in, out]."""
    return not is_linear(module) and (is_llama_4s(module) or getattr(module, "is_transposed", False))


def matrices_of(module: nn.Module, values: Values = getattr) -> dict[str, Tensor]:
    """The weights that freezing replaces, by attribute, as [out, in] or [experts, out, in]."""
    if isinstance(module, FrozenModule):
        return {name: module._stored(name)[0] for name in module._frozen_names()}
    if is_linear(module):
        return {"weight": values(module, "weight") if isinstance(module, nn.Linear) else values(module, "weight").t()}
    weights = {name: values(module, name) for name in weight_names(module)}
    return {name: weight.mT if is_transposed(module) else weight for name, weight in weights.items()}


def _towers(model: nn.Module) -> set[nn.Module]:
    """In a Hugging Face model that turns images or sound into text: all but the language model."""
    root: Any = next((child for child in model.modules() if hasattr(type(child), "can_generate")), None)
    if root is None or not any(_OTHER_MODALITY.search(name) for name in getattr(root.config, "sub_configs", ())):
        return set()
    text = root.config.get_text_config()
    parts = [
        child for child in root.modules() if getattr(child, "config", None) is text and hasattr(child, "can_generate")
    ]
    if not (root.can_generate() or hasattr(root.base_model, "language_model")):  # CLIP's towers are all that it has
        return set()
    if text is not root.config and parts:
        parts += [child for name, child in root.base_model.named_children() if name == "decoder"]
        return set(root.modules()) - {child for part in parts for child in part.modules()}
    return {child for name, child in root.named_modules() if _OTHER_MODALITY.search(name)}


def unfit_form(module: nn.Module) -> str | None:
    """Why a module that `select_layers` finds able to run in FP8 cannot be frozen."""
    if isinstance(module, GroupedLayer) and not isinstance(module, Experts):
        return f"{type(module).__name__} has no frozen form"
    for outputs, inputs in [matrix.shape[-2:] for matrix in matrices_of(module).values()]:
        if outputs % 16 or inputs % 16 or not outputs * inputs:
            return f"its widths, {inputs} and {outputs}, are not both multiples of 16"
    return None


def choose(
    model: nn.Module, skip: str | Iterable[str] = (), filter_fn: FilterFn | None = None, blocks_only: bool = False
) -> Choice:
    """Changes nothing."""
    if not isinstance(blocks_only, bool):
        raise ConversionError(f"blocks_only={blocks_only!r} is not valid; pass True or False.")
    patterns = as_patterns(skip)
    exact = {pattern for pattern in patterns if isinstance(pattern, LayerName)}
    candidates = select_layers(
        model, [pattern for pattern in patterns if pattern not in exact], filter_fn, experts=True
    )
    if unknown := exact - {candidate.name for candidate in candidates}:
        raise ConversionError(f"skip names {some(sorted(unknown))}, which this model lacks; rank this very model.")
    # Hugging Face models cast activations to these layers' weight type.
    in_float32 = set(getattr(unwrapped(model), "_keep_in_fp32_modules", None) or ())
    towers = _towers(model)

    def reason_to_keep(candidate: Candidate) -> str | None:
        segments = candidate.name.split(".")
        if candidate.reason is not None:
            return candidate.reason
        if candidate.name in exact:
            return "ranked as sensitive"
        if filter_fn is None or not is_linear(candidate.module):
            if "_fp8_reason" in vars(candidate.module):
                return vars(candidate.module)["_fp8_reason"]
            if candidate.module in towers:
                return "part of a vision or audio tower"
        if any(part.startswith("lora_") for part in segments):
            return "LoRA adapter"
        if blocks_only and not in_a_block(candidate.name):
            return OUTSIDE_BLOCKS
        if is_linear(candidate.module) and has_own_class_forward(
            candidate.module
        ):  # a frozen layer would not repeat its casts
            return f"{type(candidate.module).__name__} has its own forward"
        if (
            is_linear(candidate.module) and "weight" not in candidate.module._parameters
        ):  # as after torch.nn.utils.prune
            return "a hook computes its weight"
        if not in_float32.isdisjoint(segments):
            return "the model asks to keep it in float32"
        if is_linear(candidate.module):
            require_usable_weight(candidate)
        return unfit_form(candidate.module)

    choice = Choice({candidate.name: candidate.module for candidate in candidates}, {})
    for candidate in candidates:
        if not isinstance(candidate.module, FrozenModule) and (reason := reason_to_keep(candidate)):
            choice.keep(candidate.name, reason)
    known = {candidate.module for candidate in candidates}
    for name, module in named_modules(model):
        has_matrices = any(weight.dim() > 1 for weight in module.parameters(recurse=False))
        if has_matrices and "Expert" in type(module).__name__ and module not in known:
            choice.unknown_experts.append(name)
    return choice


def keep_what_peft_trains(model: nn.Module, choice: Choice) -> None:
    """PEFT leaves `requires_grad` on only where it is meant. A copy that is not active now may be later."""
    if not any(is_tuner(child) for child in model.modules()):
        return
    in_full = {child for wrapper in model.modules() if is_trained_in_full(wrapper) for child in wrapper.modules()}
    for name, module in list(choice.modules.items()):
        if module in in_full or any(matrix.requires_grad for matrix in matrices_of(module).values()):
            choice.keep(name, "PEFT trains it in full")
