"""The names of what is not in FP8. A loader takes any other matrix for FP8, and gives it a made-up scale."""

from __future__ import annotations

import re
from collections.abc import Collection

from torch import nn

from ..conversion.selection import select_layers
from ..tensor.encoding import BLOCKWISE
from .contents import Contents
from .engines import EXPERT_LAYERS, expert_stack
from .links import Tensors


def _holders_of_matrices(tensors: Tensors) -> list[str]:
    def is_matrix(name: str, dimensions: int) -> bool:
        return (dimensions == 2 and name.endswith(".weight")) or (dimensions == 3 and ".experts." in name)

    return [name.rpartition(".")[0] for name, one in tensors.items() if is_matrix(name, one.dim())]


def _aliases(name: str) -> list[str]:
    """vLLM calls Falcon-H1's and Zamba2's `mamba` a `mixer`."""
    return [name, name.replace(".mamba.", ".mixer.")]


def _pattern_for_experts(stack: str, in_fp8: Collection[str]) -> str:
    """The widest that spares the stacks in FP8, since engines rename both the matrices and the modules above them."""
    numbers = [part for part in stack.split(".") if part.isdigit()]
    wide = [EXPERT_LAYERS, *(rf"re:.*\.{number}\.(.*\.)?experts\.\d+\..*" for number in numbers[-1:])]
    sparing = (one for one in wide if not any(re.match(one[3:], f"{other}.0.up_proj") for other in in_fp8))
    return next(sparing, rf"re:{re.escape(stack)}\.\d+\..*")


def _kept_under_every_name(contents: Contents) -> dict[str, str]:
    kept, candidates = contents.choice.kept, select_layers(contents.model, experts=True)
    return {name: kept[one.name] for one in candidates if one.name in kept for name in one.names}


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
    kept = _also_on_disk(contents, kept) | dict.fromkeys(_holders_of_matrices(unused), "the model does not use it")
    written = (name for link in contents.links if contents.in_fp8(link) for name in link.targets)
    in_fp8 = {stack for name in written if (stack := expert_stack(name))}
    result, stacks = dict[str, str](), dict[str, str]()
    for name, reason in kept.items():
        if stack := name if name.endswith(".experts") else expert_stack(name):
            stacks[stack] = reason
        if contents.scheme == BLOCKWISE or not expert_stack(name):
            result |= dict.fromkeys(_aliases(name), reason)
    if contents.scheme == BLOCKWISE:  # the `fp8` method has no patterns
        return result | stacks
    return result | {_pattern_for_experts(stack, in_fp8): reason for stack, reason in stacks.items()}
