"""Finds the layers whose role makes them sensitive to FP8: heads, routers, and some of a diffusion model's."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torch import nn

NamedModules = Sequence[tuple[str, nn.Module]]
OUTSIDE_BLOCKS = "outside the numbered blocks (blocks_only)"
MODULATION = "modulation, which gets one row for each sample"
LM_HEAD, OUTPUT_HEAD = "language-model head", "output head"

_IN_A_BLOCK = re.compile(r"(^|\.)(\w*blocks?|\w*layers?|h)\.\d+(\.|$)")
_HEAD = re.compile(r"\w*_heads?|heads?|score|\w*classifier|qa_outputs|unembed\w*|(to_)?logits")
_LAST_LAYER = re.compile(r"fc|output|output_(layer|proj\w*)")  # names that a head shares with other layers
_PEFT_SEGMENTS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)")
_MODULATION = re.compile(r"adaLN_modulation|modulation|(img|txt)_mod")
_TIMESTEP_EMBEDDING = re.compile(r"(t|time\w*|condition)_(embed\w*|in|mlp)")


def in_a_block(name: str) -> bool:
    return _IN_A_BLOCK.search(name) is not None


def _declared_heads(modules: NamedModules) -> set[nn.Module]:
    heads: set[nn.Module] = set()
    for _, module in modules:
        if callable(getattr(type(module), "get_output_embeddings", None)):
            try:
                head = module.get_output_embeddings()  # type: ignore[operator]
            except (NotImplementedError, AttributeError):
                continue
            heads.update(head.modules() if isinstance(head, nn.Module) else ())
    return heads


def heads_of(modules: NamedModules, layers: Sequence[nn.Module]) -> dict[nn.Module, str]:
    """Each head among the linear layers, with its kind. A head's rounding goes straight into the loss."""
    embeddings = [module for _, module in modules if isinstance(module, nn.Embedding)]
    tied = {id(embedding.weight) for embedding in embeddings}
    vocabularies = {embedding.num_embeddings for embedding in embeddings}
    found, is_layer = dict.fromkeys(_declared_heads(modules), LM_HEAD), set(layers)
    named = [(_PEFT_SEGMENTS.sub("", name), module) for name, module in modules if module in is_layer]
    outer = [(name, layer) for name, layer in named if not in_a_block(name) and "lora_" not in name]
    has_blocks = any(in_a_block(name) for name, _ in modules)
    for name, layer in outer:
        *parents, last = name.split(".")
        is_last = name == outer[-1][0]
        if is_last and getattr(layer, "out_features", None) in vocabularies - {getattr(layer, "in_features", None)}:
            found.setdefault(layer, LM_HEAD)
        elif any(map(_HEAD.fullmatch, (*parents[-1:], last))) or (
            is_last and has_blocks and _LAST_LAYER.fullmatch(last)
        ):
            found.setdefault(layer, LM_HEAD if last == "lm_head" else OUTPUT_HEAD)
    return found | {layer: LM_HEAD for layer in layers if id(layer._parameters.get("weight")) in tied}


def is_router(name: str, parent: nn.Module | None) -> bool:
    *_, last = segments = [part for part in name.split(".") if part != "base_layer"] or [""]
    if any(part.endswith("router") for part in segments) or type(parent).__name__.endswith(("Router", "Gating")):
        return True
    has_experts = parent is not None and any("expert" in child for child in parent._modules)
    return has_experts and (last in ("gate", "gating", "wg", "gate_layer") or last.endswith("_gate"))


def _is_diffusion_transformer(module: nn.Module) -> bool:
    from_diffusers = any(
        kind.__module__.startswith("diffusers.") and kind.__name__ == "ModelMixin" for kind in type(module).__mro__
    )
    is_named_so = from_diffusers and "Transformer" in type(module).__name__
    return is_named_so or any(map(_TIMESTEP_EMBEDDING.fullmatch, module._modules.keys()))


def left_in_diffusion_models(modules: NamedModules) -> dict[nn.Module, str]:
    """Their modulation, and all that lies outside their numbered blocks: conditioning, input and output."""
    found: dict[nn.Module, str] = {}
    for model in [module for _, module in modules if _is_diffusion_transformer(module)]:
        parts = dict(model.named_modules())
        for name, module in parts.items() if any(map(in_a_block, parts)) else ():
            if not in_a_block(name):
                found[module] = OUTSIDE_BLOCKS
            elif type(module).__name__.startswith("AdaLayerNorm") or _MODULATION.fullmatch(name.rpartition(".")[2]):
                found |= dict.fromkeys(module.modules(), MODULATION)
    return found
