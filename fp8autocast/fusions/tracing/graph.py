"""The result of tracing."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

Path = tuple[str, ...]  # attribute names, from the traced module down

# Ops of nodes that are not torch functions.
INPUT, ARGUMENT, TENSOR, LAYER, CALL = "input", "argument", "tensor attribute", "FP8 layer", "call"


class NotFusable(Exception):
    """Says why, in words for `summary`."""


@dataclass(eq=False)
class Node:
    """A value that forward got or computed. `args` and `kwargs` hold nodes and constants; a TENSOR's, its shape."""

    op: str
    args: tuple[object, ...] = ()
    kwargs: dict[str, object] = field(default_factory=dict)
    dtype: torch.dtype | None = None
    width: int | None = None  # the last dimension; for METADATA, set only on a whole shape
    path: Path | None = None  # of a tensor attribute, or of the child that is called
    effect: str | None = None  # what it does that may change, or depend on, anything outside the trace
    in_place: bool = False  # it overwrites its first argument
    guards_before: int = 0
    callee: object = None  # of a CALL, where it is known
    rank: int | None = None  # known only where the tracer was told

    def operands(self) -> list[Node]:
        return nodes_in([self.args, list(self.kwargs.values())])


def nodes_in(value: object) -> list[Node]:
    if isinstance(value, (tuple, list)):
        return [node for part in value for node in nodes_in(part)]
    return [value] if isinstance(value, Node) else []


@dataclass
class Trace:
    """One way through a forward. A branch on data gives a trace for each outcome."""

    input: Node
    steps: list[Node] = field(default_factory=list)
    result: object = None
    stopped: str | None = None  # why the trace ends before forward returns
    raised: bool = False  # the reason is forward's own `raise`
    guards_needed: int | None = None  # if fewer than all, for a proof about the first steps only
    inspected: set[Node] = field(default_factory=set)  # given to `isinstance`

    def require_complete_and_pure(self) -> None:
        if reason := next((step.effect for step in self.steps if step.effect), self.stopped):
            raise NotFusable(f"its forward {reason}")
