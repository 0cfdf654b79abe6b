"""Layers whose weight is read by a module above them, which would get FP8 values without their scale.

Found in the bytecode of `forward` and of the methods that it names, so nothing has to run.
"""

from __future__ import annotations

import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType

from torch import nn

_METADATA = {"dtype", "device", "shape", "size", "dim", "ndim", "numel", "is_cuda", "is_meta", "requires_grad"}
_HARMLESS = nn.TransformerEncoderLayer.forward  # reads weights only on its fast path, which freezing turns off


def _chains(code: CodeType) -> Iterator[list[str]]:
    """Each run of attribute look-ups: `self.proj.weight.t()` gives proj, weight, t."""
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for looks_up, run in itertools.groupby(steps, lambda step: step.opname in ("LOAD_ATTR", "LOAD_METHOD")):
        if looks_up:
            yield [step.argval for step in run]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _chains(constant)


def _definitions(kind: type, method: str) -> list[CodeType]:
    found = [vars(base).get(method) for base in kind.__mro__]
    functions = [inspect.unwrap(one) for one in found if inspect.isfunction(one)]
    return [one.__code__ for one in functions if inspect.isfunction(one) and one is not _HARMLESS]


def _paths_read(kind: type) -> set[str]:
    paths, methods = set(), ["forward"]
    for method in methods:  # grows as it is walked
        for chain in [chain for code in _definitions(kind, method) for chain in _chains(code)]:
            if chain[0] not in methods:
                methods.append(chain[0])
            if "weight" in chain[1:]:
                at = chain.index("weight", 1)
                if _METADATA.isdisjoint(chain[at + 1 : at + 2]):
                    paths.add(".".join(chain[:at]))
    return paths


def weight_readers(model: nn.Module) -> dict[nn.Module, str]:
    """Each module whose `weight` is read from above, and the name of the class that reads it."""
    paths = {kind: _paths_read(kind) for kind in {type(module) for module in model.modules()}}
    found: dict[nn.Module, str] = {}
    for module in model.modules():
        below = dict(module.named_modules(remove_duplicate=False)) if paths[type(module)] else {}
        found |= {below[path]: type(module).__name__ for path in paths[type(module)] if path in below}
    return found
