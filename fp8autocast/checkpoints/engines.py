"""What transformers, vLLM and SGLang need of a checkpoint, beyond its format."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import nn

from ..conversion.selection import is_linear
from ..inference.choice import matrices_of
from ..inference.plan import engine_groups
from ..kernels.enums import TILE
from ..nn.class_swap import original_class
from ..tensor.encoding import BLOCKWISE, STATIC

EXPERT_LAYERS = r"re:.*\.experts\.\d+\..*"
_EXPERT_LAYER = re.compile(r"(.*\.experts)\.\d+\.")
# By model type: layers that an engine builds without FP8, so that it would take their bytes for their values.
_NEVER_QUANTISED = {
    "falcon_h1": ("SGLang", re.compile(r"\.mamba\.")),
    "olmo": ("SGLang", re.compile(r"\.self_attn\.")),
    "zaya": ("vLLM", re.compile(r"\.router_mlp\.")),
}
_CACHE_SCALES = {
    "qwen2": "drops KV-cache scales without a word",
    "olmo2": "fails on KV-cache scales",
    "granite": "fails on KV-cache scales",
}


def _model_type(model: Any) -> str:
    return model.config.get_text_config().model_type


def objection(model: Any, name: str, module: nn.Module, scheme: str) -> str | None:
    """Why a loader would misread the module in FP8."""
    engine, pattern = _NEVER_QUANTISED.get(_model_type(model), ("", None))
    if pattern is not None and pattern.search(name):
        return f"{engine} cannot read it in FP8"
    parent = model.get_submodule(name.rpartition(".")[0])
    if hasattr(parent, "x_proj") and hasattr(parent, "A_log") and not name.endswith("in_proj"):
        return "Mamba's kernels read its weight without a scale"
    if scheme != BLOCKWISE:
        return None
    if is_linear(module) and original_class(module).__module__.startswith("transformers."):
        return "transformers reads blocks only into a plain nn.Linear"
    widths = [width for one in matrices_of(module).values() for width in one.shape[-2:]]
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
    fused = [*engine_groups(names), *experts.values()]
    return [(group, "serving engines fuse") for group in fused] + [(group, "loaders tie") for group in tied.values()]


def cautions(model: Any, modules: dict[str, nn.Module], scheme: str, kv_cache: bool) -> Iterator[str]:
    """About a checkpoint that has these modules in FP8."""
    if kv_cache and (trouble := _CACHE_SCALES.get(_model_type(model))):
        yield f"SGLang's loader for {_model_type(model)} {trouble}; serve this export with vLLM, or drop kv_cache."
    has_experts = not all(map(is_linear, modules.values()))
    if scheme == STATIC and has_experts and any("shared_expert" in name for name in modules):
        yield (
            "The routed experts are row-wise and the shared ones static, so SGLang must not fuse them; "
            "start it with --disable-shared-experts-fusion, or export row-wise."
        )
    if scheme == BLOCKWISE and (narrow := next(_narrow_members(modules), None)):
        yield f"vLLM refuses blocks for {narrow!r}, a fused layer under {TILE} wide; export row-wise."


def _narrow_members(modules: dict[str, nn.Module]) -> Iterator[str]:
    members: Iterable[str] = (name for group in engine_groups(modules) for name in group[:-1])
    return (name for name in members if len(matrices_of(modules[name])["weight"]) < TILE)
