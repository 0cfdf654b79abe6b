"""What transformers, vLLM and SGLang need of a checkpoint, beyond its format."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torch import nn

from ..conversion.selection import is_linear
from ..inference.choice import matrices_of
from ..inference.plan import engine_groups
from ..kernels.enums import TILE
from ..nn.class_swap import original_class
from ..tensor.encoding import BLOCKWISE, ROWWISE, SCHEMES, STATIC

EXPERT_LAYERS = r"re:.*\.experts\.\d+\..*"
_EXPERT_LAYER = re.compile(r"(.*\.experts)\.\d+\.")


class Misread(NamedTuple):
    engine: str
    layers: str  # a pattern
    schemes: tuple[str, ...] = SCHEMES


# By model type. `benchmarks/engines.py` finds those of vLLM; SGLang's come from reading its source.
_MISREAD = {
    "bloom": Misread("vLLM", r"query_key_value$", (STATIC, BLOCKWISE)),  # it reorders the scales by head
    "diffusion_gemma": Misread("vLLM", r"\.self_conditioning\."),
    "falcon_h1": Misread("SGLang", r"\.mamba\."),
    "mistral3": Misread("vLLM", r"", (BLOCKWISE,)),  # it renames the scales of blocks
    "olmo": Misread("SGLang", r"\.self_attn\."),
    "zamba2": Misread("vLLM", r"\.shared_transformer\."),  # all its shared blocks have one name there
    "zaya": Misread("vLLM", r"\.router_mlp\."),
}
# The model types whose KV-cache scales SGLang reads. For others it drops them, or fails.
_SGLANG_CACHE_SCALES = "llama", "mistral", "gemma2", "gemma3_text", "llama4_text", "cohere", "exaone4", "minimax_m2"


def model_types(model: Any) -> list[str]:
    """Its own, and its language model's."""
    return [model.config.model_type, model.config.get_text_config().model_type]


def objection(model: Any, name: str, module: nn.Module, scheme: str, has_fp8_experts: bool) -> str | None:
    """Why a loader would misread the module in FP8."""
    for engine, layers, schemes in filter(None, map(_MISREAD.get, model_types(model))):
        if scheme in schemes and re.search(layers, name):
            return f"{engine} cannot read it in FP8" + f" unless it is {ROWWISE}" * (ROWWISE not in schemes)
    if scheme == STATIC and has_fp8_experts and "shared_expert" in name:
        return "SGLang would fuse it with the routed experts, which are row-wise"
    parent = model.get_submodule(name.rpartition(".")[0])
    if hasattr(parent, "x_proj") and hasattr(parent, "A_log") and not name.endswith("in_proj"):
        return "Mamba's kernels read its weight without a scale"
    if scheme != BLOCKWISE:
        return None
    if is_linear(module) and original_class(module).__module__.startswith("transformers."):
        return "transformers reads blocks only into a plain nn.Linear"
    widths = [width for matrix in matrices_of(module).values() for width in matrix.shape[-2:]]
    if ragged := [width for width in widths if width % TILE and (width > TILE or not is_linear(module))]:
        return f"its width of {ragged[0]} is no multiple of {TILE}, and loaders misread or refuse part of a block"
    return None


def expert_stack(name: str) -> str | None:
    """For one expert's linear layer, the name of all the experts."""
    return found[1] if (found := _EXPERT_LAYER.match(name)) else None


def bonds(model: nn.Module, names: Collection[str]) -> list[tuple[list[str], str]]:
    """Groups that are in FP8 together or not at all, and what binds each."""
    tied: dict[str, list[str]] = {}
    for copy, source in (getattr(model, "all_tied_weights_keys", None) or {}).items():
        tied.setdefault(source, [source.removesuffix(".weight")]).append(copy.removesuffix(".weight"))
    experts: dict[str, list[str]] = {}
    for name in names:
        if stack := expert_stack(name):
            experts.setdefault(stack, []).append(name)
    fused = [*engine_groups(names).values(), *experts.values()]
    return [(group, "serving engines fuse") for group in fused] + [(group, "loaders tie") for group in tied.values()]


def too_narrow_to_fuse(modules: dict[str, nn.Module]) -> Iterator[str]:
    """In a fused matrix, a block of scales would span two members."""
    members = (name for group in engine_groups(modules).values() if len(group) > 1 for name in group)
    return (name for name in members if len(matrices_of(modules[name])["weight"]) < TILE)


def cache_caution(model: Any) -> Iterator[str]:
    if (kind := model_types(model)[-1]) not in _SGLANG_CACHE_SCALES:
        yield f"SGLang is not known to read KV-cache scales for {kind}; serve this export with vLLM, or drop kv_cache."
