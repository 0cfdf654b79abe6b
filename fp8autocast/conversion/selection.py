"""Which layers of a model run in FP8, and why the others do not."""

from __future__ import annotations

import difflib
import fnmatch
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import nn
from torch.nn.utils import parametrize

from ..errors import ConversionError
from ..formats import HIGH_PRECISION
from ..fusions.linear_map import is_linear_map
from ..nn.base import LinearLayer
from ..nn.class_swap import hides_forward, original_class
from ..nn.expert_forms import experts_obstacle, is_experts
from ..nn.forwards import is_ours, is_stock
from ..nn.layers import named_modules
from ..nn.linear import is_frozen
from .roles import heads_of, is_router

FilterFn = Callable[[nn.Module, str], bool]


@dataclass
class Candidate:
    """A linear layer or a module of experts, with all its names, and the reason to leave it alone if there is one."""

    module: nn.Module
    names: list[str]
    reason: str | None = None
    by_default: str | None = None  # the reason that its role in the model gives, which a filter may overrule

    @property
    def name(self) -> str:
        return self.names[0]


def _conv1d_class(module: nn.Module) -> type | None:
    is_it = (kind for kind in type(module).__mro__ if kind.__name__ == "Conv1D")
    return next((kind for kind in list(is_it)[::-1] if kind.__module__.startswith("transformers.")), None)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or _conv1d_class(module) is not None


def as_patterns(patterns: str | Iterable[str], argument: str = "skip") -> list[str]:
    listed = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    if not all(isinstance(pattern, str) and pattern for pattern in listed):
        raise ConversionError(
            f"{argument}={patterns!r} is not valid; pass names or globs such as 'layers.0' or '*_proj'."
        )
    return listed


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern, which may be a glob, covers a run of whole segments of the dotted name."""
    return f".{pattern}." in f".{name}." or fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def matching(candidates: list[Candidate], pattern: str, argument: str = "skip") -> list[Candidate]:
    found = [candidate for candidate in candidates if any(matches(pattern, name) for name in candidate.names)]
    if not found:
        known = {part for candidate in candidates for part in (candidate.name, *candidate.name.split("."))}
        hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(pattern, sorted(known), 1))
        raise ConversionError(f"{argument} pattern {pattern!r} matches no linear layer; correct or remove it.{hint}")
    return found


def has_own_class_forward(layer: nn.Module) -> bool:
    """Whether its class overrides or patches that of nn.Linear or Conv1D."""
    forward = original_class(layer).forward
    return not (is_stock(forward) or is_ours(forward))


def _obstacle(module: nn.Module, parents: list[nn.Module]) -> str | None:
    """Why the layer cannot run in FP8, whatever the user asks."""
    if isinstance(module, LinearLayer):
        return "it is frozen in FP8" if is_frozen(module) else None
    if any(isinstance(parent, nn.MultiheadAttention) for parent in parents):
        return "nn.MultiheadAttention uses its weight without calling it"
    if parametrize.is_parametrized(module):
        return "its weight is parametrized"
    if isinstance(module.weight, nn.UninitializedParameter):
        return "it is lazy and has not run yet"
    is_known = not has_own_class_forward(module) or (isinstance(module, nn.Linear) and is_linear_map(module))
    return None if is_known and not hides_forward(module) else f"{type(module).__name__} has its own forward"


def _default_reason(candidate: Candidate, parent: nn.Module | None, heads: dict[nn.Module, str]) -> str | None:
    if any(part.startswith("lora_") for part in candidate.name.split(".")):
        return "LoRA adapter"
    if candidate.module in heads:
        return heads[candidate.module]
    return "MoE router" if is_router(candidate.name, parent) else None


def _takes_two_arguments(function: FilterFn) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # some built-ins have no signature
    return True


def select_layers(
    model: nn.Module, skip: str | Iterable[str] = (), filter_fn: FilterFn | None = None, experts: bool = False
) -> list[Candidate]:
    """Every linear layer once, and with `experts` every module of those, which no filter sees. Changes nothing."""
    if not isinstance(model, nn.Module):
        raise ConversionError(f"model is a {type(model).__name__}; pass a torch.nn.Module.")
    if filter_fn is not None and not _takes_two_arguments(filter_fn):
        raise ConversionError(f"filter_fn={filter_fn!r} is not valid; pass a function of (module, name), or None.")
    patterns, modules = as_patterns(skip), named_modules(model)
    found: dict[nn.Module, Candidate] = {}
    parents: dict[nn.Module, list[nn.Module]] = {}
    for name, module in modules:
        if is_linear(module) or (experts and is_experts(module)):
            found.setdefault(module, Candidate(module, [])).names.append(name)
        for child in module.children():
            parents.setdefault(child, []).append(module)
    candidates, heads = list(found.values()), heads_of(modules, [module for module in found if is_linear(module)])
    for pattern in patterns:
        for candidate in matching(candidates, pattern):
            candidate.reason = candidate.reason or f"skip pattern {pattern!r}"
    for candidate in candidates:
        if not is_linear(candidate.module):
            candidate.reason = experts_obstacle(candidate.module) or candidate.reason
            continue
        above = parents.get(candidate.module, [])
        candidate.reason = _obstacle(candidate.module, above) or candidate.reason
        candidate.by_default = _default_reason(candidate, above[0] if above else None, heads)
        if candidate.reason is None and filter_fn is None:
            candidate.reason = candidate.by_default
        elif candidate.reason is None and filter_fn and not filter_fn(candidate.module, candidate.name):
            candidate.reason = "filter_fn returned False"
    return candidates


def require_usable_weight(candidate: Candidate) -> None:
    weight = getattr(candidate.module, "weight", None)
    if weight is None or weight.dim() != 2 or weight.dtype not in HIGH_PRECISION:
        found = "no weight" if weight is None else f"a {weight.dtype} weight of shape {tuple(weight.shape)}"
        raise ConversionError(
            f"Layer {candidate.name!r} has {found}; FP8 needs a matrix in bfloat16, float16 or float32. "
            "Cast the model, convert it before any wrapper flattens its weights, or skip the layer."
        )
