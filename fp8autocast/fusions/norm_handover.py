"""A module that passes a norm's output straight to a layer, or to a fused module.

That layer can then cast from the norm's input again in backward, and need keep no copy of its own. This is only right
if nothing touches the output in between, which is the parent's to prove: a write through `.data` leaves no sign.

While its forward runs, the parent lists those norms in `local.trusted_norms`. A listed norm marks its output, and the
layer takes the mark off; see nn/handover.py.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..frames import local
from .base import Fusion, ModuleCall, child_at
from .tracing.graph import CALL, Node, NotFusable, Path, Trace
from .tracing.torch_ops import METADATA


class HandoverMatch(NamedTuple):
    norms: tuple[Path, ...]  # children whose first output goes to nothing before it goes to a cast
    layers: tuple[Path, ...] = ()
    stacked: int = 0


def handed_over(trace: Trace) -> dict[Path, bool]:
    """For each child that is called, whether the very next step gives its first output to a layer or fused module."""
    found: dict[Path, bool] = {}
    steps = [step for step in trace.steps if step.op != METADATA]
    for step, following in itertools.zip_longest(steps, steps[1:]):
        if step.op == CALL and step.path:
            takes_it = following is not None and following.kwargs.get("is_layer") and following.args[:1] == (step,)
            found.setdefault(step.path, bool(takes_it))
    return found


def overwritten_inputs(trace: Trace) -> set[Path]:
    """The children whose input is changed in place after their call."""
    readers: dict[object, list[Path]] = {}
    found: set[Path] = set()
    for step in trace.steps:
        if step.in_place and step.args and isinstance(step.args[0], Node):
            found.update(readers.get(step.args[0], ()))
        elif step.op == CALL and step.path and step.operands():
            readers.setdefault(step.operands()[0], []).append(step.path)
    return found


def trusting(norms: list[nn.Module], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return function(*args, **kwargs)
    before, local.trusted_norms = local.trusted_norms, norms
    try:
        return function(*args, **kwargs)
    finally:
        local.trusted_norms = before


class NormHandover(Fusion):
    inlines = False
    replaces_forward = False

    def input_width(self, module: nn.Module, layers: Mapping[Path, nn.Module]) -> int | None:
        return None  # planning.py adds it beside the norms

    def match_all(self, module: nn.Module, traces: Sequence[Trace]) -> HandoverMatch:
        found = [(handed_over(trace), trace.stopped is None or trace.raised) for trace in traces]
        paths = dict.fromkeys(path for children, _ in found for path in children)
        # A child that a trace does not call is no obstacle, unless that trace ends early.
        norms = tuple(path for path in paths if all(children.get(path, complete) for children, complete in found))
        if not norms:
            raise NotFusable("it gives no child's output straight to a layer")
        return HandoverMatch(norms)

    def can_run(self, module: nn.Module, match: HandoverMatch, x: Tensor) -> bool:
        return not torch.compiler.is_dynamo_compiling() and local.frame.enabled and torch.is_grad_enabled()

    def forward(self, module: nn.Module, match: HandoverMatch, call: ModuleCall) -> Any:
        return trusting([child_at(module, path) for path in match.norms], call.own_forward, *call.args, **call.kwargs)

    def describe(self, module: nn.Module, match: HandoverMatch) -> None:
        return None  # the norms say it
