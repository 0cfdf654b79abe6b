"""Layers whose weight is read by a module above them, which would get FP8 values without their scale.

Found in the bytecode of `forward` and of the methods that it names, so nothing has to run.
"""

from __future__ import annotations

import dis
import inspect
import itertools
from collections.abc import Iterator
from fnmatch import fnmatchcase
from types import CodeType

from torch import nn

# Not dtype: models cast their activations to it.
_METADATA = {"device", "shape", "size", "dim", "ndim", "numel", "is_cuda", "is_meta", "requires_grad"}
# These read weights only on their fast paths, which freezing turns off.
_HARMLESS = nn.TransformerEncoderLayer.forward, nn.TransformerEncoder.forward


def _chains(code: CodeType) -> Iterator[tuple[bool, list[str]]]:
    """Each run of attribute look-ups, and whether it starts at `self`: `self.proj.weight.t()` gives proj, weight, t."""
    steps, on_self = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"), False
    for looks_up, run in itertools.groupby(steps, lambda step: step.opname in ("LOAD_ATTR", "LOAD_METHOD")):
        values = [step.argval for step in run]
        if looks_up:
            yield on_self, values
        # From Python 3.13, one instruction may load two variables.
        on_self = (values[-1][-1:] if isinstance(values[-1], tuple) else (values[-1],)) == ("self",)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _chains(constant)


def _definitions(kind: type, method: str) -> list[CodeType]:
    found = [vars(base).get(method) for base in kind.__mro__]
    functions = [inspect.unwrap(one) for one in found if inspect.isfunction(one)]
    return [one.__code__ for one in functions if inspect.isfunction(one) and one not in _HARMLESS]


def _patterns_read(kind: type) -> set[str]:
    """As globs over names with a leading dot. Another variable than `self` may stand for any module below."""
    patterns, methods = set(), ["forward"]
    for method in methods:  # grows as it is walked
        for on_self, chain in [found for code in _definitions(kind, method) for found in _chains(code)]:
            if chain[0] not in methods:
                methods.append(chain[0])
            if "weight" in chain[1:]:
                at = chain.index("weight", 1)
                if _METADATA.isdisjoint(chain[at + 1 : at + 2]):
                    patterns.add(".".join(["" if on_self else "*", *chain[:at]]))
    return patterns


def weight_readers(model: nn.Module) -> dict[nn.Module, str]:
    """Each module whose `weight` is read from above, and the name of the class that reads it."""
    patterns = {kind: _patterns_read(kind) for kind in {type(module) for module in model.modules()}}
    found: dict[nn.Module, str] = {}
    for module in model.modules():
        for pattern in patterns[type(module)]:
            below = module.named_modules(remove_duplicate=False)
            found |= {one: type(module).__name__ for name, one in below if fnmatchcase(f".{name}", pattern)}
    return found
