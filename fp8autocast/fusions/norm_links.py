"""What a module does with the inputs and outputs of the norms below it. Planning makes its guesses from this."""

from __future__ import annotations

import itertools
from collections.abc import Collection

from .tracing.graph import CALL, Node, Path, Trace
from .tracing.torch_ops import METADATA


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


def adds_around_norms(trace: Trace, norms: Collection[Path]) -> bool:
    """Whether it has a residual stream: its input and the sums with that, of which a norm reads one."""
    stream = {trace.input}
    for step in trace.steps:
        if step.op == "add" and not stream.isdisjoint(step.operands()):
            stream.add(step)
    calls = [step for step in trace.steps if step.op == CALL and step.path in norms]
    return len(stream) > 1 and any(not stream.isdisjoint(call.operands()) for call in calls)
