"""Layers on one input, such as q, k and v: one cast of the input, and one GEMM for each gradient.

They are computed before the module's own forward begins, and share their scales and their backward pass. So the
forward must do nothing that could change them before it has called them all, and must then use them together.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..kernels.enums import MAX_PARTS
from ..kernels.producers import Producer
from ..nn.base import project, weight_of
from ..nn.handover import SiblingOutputs
from ..nn.linear import FP8Layer
from ..nn.lora_layer import Fusable, fusable
from ..nn.lora_params import base_of
from ..torch_private import forward_hooks, has_hooks
from ..torch_private.parallel_hooks import COLWISE, redistribute_input, redistribute_output
from .base import Fusion, ModuleCall, child_at, dotted, holders_of, layers_of
from .tracing.graph import CALL, LAYER, Node, NotFusable, Path, Trace, nodes_in

_WITHOUT_GRADIENT = {"detach", "data", "argmax", "argmin", "argsort", "eq", "ne", "lt", "le", "gt", "ge"}


class SharedInputMatch(NamedTuple):
    layers: tuple[Path, ...]
    stacked: int
    parallel: bool
    inseparable: bool = False  # whatever gives one of them a gradient gives them all one


def is_column_parallel(calls: Sequence[Node]) -> bool:
    styles: set[Any] = {call.kwargs["parallel_style"] for call in calls}
    if len(styles) > 1 or any(style and style[0] != COLWISE for style in styles):
        raise NotFusable("its layers do not have one column-parallel style")
    return bool(styles.pop())


def has_hooks_as_proved(module: nn.Module, match: Any) -> bool:
    """Compiled code has to look for itself. Otherwise the proof's guards have."""
    if match.parallel:
        return all([[len(hooks) for hooks in forward_hooks(layer)] == [1, 1] for layer in layers_of(module, match)])
    return not any([has_hooks(holder) for holder in holders_of(module, match)])


def may_lose_none(match: SharedInputMatch) -> bool:
    """In eager mode a layer outside the loss gets None. A compiled graph would give it zeros."""
    return torch.is_grad_enabled() and not match.inseparable


def _changes_only_an_output(step: Node) -> bool:
    target = step.args[0] if step.args else None
    while isinstance(target, Node) and target.op != LAYER:
        target = target.args[0] if target.args else None
    return isinstance(target, Node)


def _siblings(trace: Trace) -> dict[Path, Node]:
    """The layers that get the input before anything happens that could change it, or them."""
    found: dict[Path, Node] = {}
    reason = trace.stopped
    for step in trace.steps:
        if step.effect or (step.in_place and not _changes_only_an_output(step)):
            reason = step.effect or "changes a tensor in place"
            break
        takes_input = (
            step.op == LAYER and step.args == (trace.input,) and step.kwargs["in_features"] == trace.input.width
        )
        if (
            takes_input
            and step.path
            and len(step.path) == 1
            and step.width
            and step.width % 16 == 0
            and len(found) < MAX_PARTS
        ):
            found.setdefault(step.path, step)
    if len(found) < 2:
        before = f"{reason} before it gives" if reason else "does not give"
        raise NotFusable(f"its forward {before} its input to two layers whose widths are multiples of 16")
    return found


def _sources(trace: Trace, calls: set[Node], cut_at: Collection[str] = ()) -> dict[Node, set[Node]]:
    """For each step, the calls that it depends on."""
    sources = {call: {call} for call in calls}
    for step in trace.steps:
        operands = [] if step.op in cut_at else step.operands()
        sources.setdefault(step, set().union(*(sources.get(operand, ()) for operand in operands)))
    return sources


def _meet(sources: dict[Node, set[Node]], calls: set[Node]) -> bool:
    """Whether one tensor is computed from them all. A call that is not followed may only be passing them on."""
    return any(step.op != CALL and found == calls for step, found in sources.items())


def _are_used_together(ways: Sequence[tuple[Trace, set[Node]]]) -> bool:
    """On each way to a `return`, and on at least one way, since some cannot be followed to their end."""
    met = [_meet(_sources(trace, calls), calls) for trace, calls in ways]
    return any(met) and all(did or trace.stopped for did, (trace, _) in zip(met, ways, strict=True))


def _are_inseparable(trace: Trace, calls: set[Node]) -> bool:
    sources = _sources(trace, calls, _WITHOUT_GRADIENT)
    return trace.stopped is not None or all(
        sources.get(node) in (None, set(), calls) for node in nodes_in(trace.result)
    )


def _position(layer: nn.Module) -> int:
    return layer._fp8.scales.position if isinstance(layer, FP8Layer) else 0


class SharedInput(Fusion):
    name = "shared input"
    replaces_forward = False

    def input_width(self, module: nn.Module, layers: Mapping[Path, nn.Module]) -> int | None:
        widths = collections.Counter(weight_of(layer).shape[1] for path, layer in layers.items() if len(path) == 1)
        return next((width for width, count in widths.most_common(1) if count > 1), None)

    def match_all(self, module: nn.Module, traces: Sequence[Trace]) -> SharedInputMatch:
        returning = [trace for trace in traces if not trace.raised] or traces
        found = [_siblings(trace) for trace in returning]
        # A stack keeps the order that it was made in.
        paths = sorted(
            (path for path in found[0] if all(path in stack for stack in found)),
            key=lambda path: _position(base_of(child_at(module, path))),
        )
        if len(paths) < 2:
            raise NotFusable("which layers get its input depends on the data")
        ways = [(trace, {calls[path] for path in paths}) for trace, calls in zip(returning, found, strict=True)]
        if not _are_used_together(ways):
            raise NotFusable(f"its forward is not known to use the outputs of {dotted(paths)} together")
        for trace, calls in ways:
            # What forward reads after its last sibling cannot change what they compute, so it need not be checked.
            trace.guards_needed = max(call.guards_before for call in calls)
        parallel = is_column_parallel([found[0][path] for path in paths])
        return SharedInputMatch(tuple(paths), len(paths), parallel, all(_are_inseparable(*way) for way in ways))

    def can_run(self, module: nn.Module, match: SharedInputMatch, x: Tensor) -> Fusable | None:
        return fusable(holders_of(module, match), match.stacked, x)

    def outputs(self, match: SharedInputMatch, stack: Fusable, x: Tensor, norm: Producer | None) -> Sequence[Tensor]:
        if not match.parallel:
            return project(stack.layers, x, norm, stack.adapters)
        outputs = project(stack.layers, redistribute_input(stack.layers[0], x), norm, stack.adapters)
        return [redistribute_output(layer, y) for layer, y in zip(stack.layers, outputs, strict=True)]

    def forward(self, module: nn.Module, match: SharedInputMatch, call: ModuleCall) -> Any:
        if torch.compiler.is_dynamo_compiling() and (may_lose_none(match) or not has_hooks_as_proved(module, match)):
            return call.unfused()
        x = call.x
        ready = SiblingOutputs(holders_of(module, match), self.outputs(match, call.found, x, call.norm))
        if torch.compiler.is_dynamo_compiling():
            x = x.view_as(x)  # under a checkpoint, Dynamo will not annotate a tensor from outside
            x._fp8_siblings = ready  # type: ignore[attr-defined]
            args, kwargs = call.with_input(x)
            return call.own_forward(*args, **kwargs)
        vars(x)["_fp8_siblings"] = ready
        try:
            return call.unfused()
        finally:
            vars(x).pop("_fp8_siblings", None)

    def describe(self, module: nn.Module, match: SharedInputMatch) -> str:
        return f"one cast for {dotted(match.layers)}"
