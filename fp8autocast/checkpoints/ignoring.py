"""The names of what is not in FP8. A loader takes any other matrix for FP8, and gives it a made-up scale."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from torch import nn

from ..conversion.selection import select_layers
from ..inference.plan import engine_groups
from ..tensor.encoding import BLOCKWISE
from .contents import Contents
from .engines import EXPERT_LAYERS, expert_stack, model_types
from .layout import CheckpointError
from .links import Tensors

_RENAMED = {
    "blip-2": {r"^vision_model": ""},
    "ergo": {r"\.mlp\.shared_experts\.": ".feed_forward.shared_expert."},
    "gemma3n_text": {r"^model\.(?=per_layer_model|altup_proj)": "model.self_decoder."},
    "lfm2_vl": {r"^model\.language_model\.": "language.model."},
    "paligemma": {r"^language_model\.": ""},
    "zaya": {r"\.qkv_proj\.q_proj$": ".qkv_proj.proj"},
}
# vLLM builds these in FP8 whatever the list says.
_NEVER_IGNORED = {"minicpm3": r"\.q_a_proj$", "paddleocr_vl": r"\.language_model\.layers\."}


def _holders_of_matrices(tensors: Tensors) -> list[str]:
    def is_matrix(name: str, dimensions: int) -> bool:
        return (dimensions == 2 and name.endswith(".weight")) or (dimensions == 3 and ".experts." in name)

    return [name.rpartition(".")[0] for name, tensor in tensors.items() if is_matrix(name, tensor.dim())]


def _renamings(config: Any, kind: str) -> dict[str, Any]:
    """From a layer's name to the one that vLLM looks for, where its own table of names does not say."""
    if kind == "falcon_h1":
        return {
            r"layers\.(\d+)\.mamba\.": lambda found: f"{config.num_hidden_layers + int(found[1])}.mixer.",
            r"\.self_attn\.": ".",
        }
    if kind == "zamba2":
        shift, own = len(config.hybrid_layer_ids), r"model\.layers\.(\d+)\."
        shared = own + r"shared_transformer\."
        return {
            own + r"(mamba_decoder\.)?mamba\.": lambda found: f"{shift + int(found[1])}.mixer.",
            shared + r"(self_attn\.)?": "model.",
            shared + r"self_attn\.(\w+)_list\.\d+\.(\d)": lambda found: f"model.{found[2]}.{'AB'[int(found[3])]}",
            shared + r"(feed_forward\.\w+\.\d+)\.(\d)": lambda found: f"model.{found[2]}.{'AB'[int(found[3])]}",
            own + "linear$": lambda found: f"{shift + int(found[1])}.linear",
        }
    return _RENAMED.get(kind, {})


def _aliases(contents: Contents, name: str) -> list[str]:
    rules = {r"\.qkv$": ".qkv_proj", r"\.mamba\.": ".mixer."}
    for kind in model_types(contents.model):
        rules |= _renamings(contents.model.config, kind)
    return [name, *(re.sub(pattern, new, name) for pattern, new in rules.items())]


def _pattern_for_experts(stack: str, in_fp8: Collection[str]) -> str:
    """The widest that spares the stacks in FP8, since engines rename both the matrices and the modules above them."""
    numbers = [part for part in stack.split(".") if part.isdigit()]
    wide = [EXPERT_LAYERS, *(rf"re:.*\.{number}\.(.*\.)?experts\.\d+\..*" for number in numbers[-1:])]
    sparing = (pattern for pattern in wide if not any(re.match(pattern[3:], f"{other}.0.up_proj") for other in in_fp8))
    return next(sparing, rf"re:{re.escape(stack)}\.\d+\..*")


def _kept_under_every_name(contents: Contents) -> dict[str, str]:
    kept, candidates = contents.choice.kept, select_layers(contents.model, experts=True)
    return {
        name: kept[candidate.name] for candidate in candidates if candidate.name in kept for name in candidate.names
    }


def _also_on_disk(contents: Contents, kept: dict[str, str]) -> dict[str, str]:
    """Routers are among these: no linear layers here, but they are in the engines."""
    found = dict(kept)
    for link in contents.all_links:
        first = next(iter(link.sources))
        if not (contents.in_fp8(link) or isinstance(contents.module_of(first), nn.Embedding)):
            names = _holders_of_matrices(link.sources) + _holders_of_matrices(link.targets)
            found |= dict.fromkeys(names, kept.get(first.rpartition(".")[0], "not a linear layer"))
    return found


def ignored(contents: Contents, unused: Tensors) -> dict[str, str]:
    """Each name or pattern, and the reason for it. `unused` are copied tensors that the model has no place for."""
    kept = _kept_under_every_name(contents)
    if not contents.for_engines:
        return kept
    pattern = _NEVER_IGNORED.get(model_types(contents.model)[0])
    if stuck := next((name for name in kept if pattern and re.search(pattern, name)), None):
        raise CheckpointError(
            f"vLLM would misread {stuck!r}, which is not in FP8 ({kept[stuck]}). "
            "Export this model row-wise, without skipping it."
        )
    kept = _also_on_disk(contents, kept) | dict.fromkeys(_holders_of_matrices(unused), "the model does not use it")
    # Engines do not always know which members a fused layer has.
    kept |= {fused: kept[group[0]] for fused, group in engine_groups(kept).items() if len(group) > 1}
    written = (name for link in contents.links if contents.in_fp8(link) for name in link.targets)
    in_fp8 = {stack for name in written if (stack := expert_stack(name))}
    result, stacks = dict[str, str](), dict[str, str]()
    for name, reason in kept.items():
        if stack := name if name.endswith(".experts") else expert_stack(name):
            stacks[stack] = reason
        if contents.scheme == BLOCKWISE or not expert_stack(name):
            result |= dict.fromkeys(_aliases(contents, name), reason)
    if contents.scheme == BLOCKWISE:  # the `fp8` method has no patterns
        return result | stacks
    return result | {_pattern_for_experts(stack, in_fp8): reason for stack, reason in stacks.items()}
