"""A pre-norm block's residual stream: each addition runs in the kernel of the norm that reads it, in both passes.

The block's own forward runs, with a `Stream` in place of its input.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..formats import HIGH_PRECISION
from ..frames import local
from ..torch_private import has_hooks
from .base import Fusion, ModuleCall, child_at, dotted
from .deferred import Deferred, value_of, with_values
from .tracing.graph import CALL, Node, NotFusable, Path, Trace, nodes_in
from .tracing.torch_ops import METADATA


class Stream(Deferred):
    """`like + addend`, or `like` alone. A norm that reads it leaves the sum in `like`."""

    def __init__(self, like: Tensor, addend: Tensor | None = None) -> None:
        super().__init__(like)
        self.addend = addend

    def _compute(self) -> Tensor:
        if self.addend is not None:
            self.like, self.addend = self.like + self.addend, None
        return self.like

    def __add__(self, other: Any) -> Any:
        x, other = self.value(), value_of(other)
        fits = type(other) is Tensor and (other.shape, other.device) == (x.shape, x.device)
        # Under autocast, 16-bit results are added to a float32 stream.
        if fits and (other.dtype == x.dtype or (x.dtype == torch.float32 and other.dtype in HIGH_PRECISION)):
            return Stream(x, other)
        return Stream(total) if type(total := x + other) is Tensor else total

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # `tensor + stream` comes here, and under Dynamo so does `stream + tensor`.
        if function in (Tensor.add, Tensor.__add__, torch.add, operator.add) and len(args) == 2 and not kwargs:
            stream, other = args if isinstance(args[0], Stream) else args[::-1]
            return Stream.__add__(stream, other)
        return with_values(function, *args, **(kwargs or {}))


class ResidualMatch(NamedTuple):
    norms: tuple[Path, ...]  # the only children that get the stream
    layers: tuple[Path, ...] = ()
    stacked: int = 0


def _norms_on_stream(trace: Trace) -> list[Path]:
    if trace.stopped and not trace.raised:
        raise NotFusable(f"its forward {trace.stopped}")
    stream, norms, steps = {trace.input}, [], [step for step in trace.steps if step.op != METADATA]
    for step, following in itertools.zip_longest(steps, steps[1:]):
        if stream.isdisjoint(step.operands()):
            continue
        if step.op == CALL and step.path and len(step.args) == 1:
            norms.append(step.path)
            continue
        is_sum = step.op == "add" and not (step.in_place or step.kwargs) and len(step.operands()) == len(step.args) == 2
        # Nothing may run while a sum is still to be computed, since that could change its terms.
        if not is_sum or (following is not None and step not in following.operands()):
            raise NotFusable("its forward does more with its input than to normalise it and add to it")
        stream.add(step)
    results: Any = trace.result if type(trace.result) is tuple else (trace.result,)
    nested = nodes_in([one for one in results if not isinstance(one, Node)])
    if not stream.isdisjoint([*nested, *trace.inspected]) or any(one is trace.input for one in results):
        raise NotFusable("its forward looks at its input's class, or returns more than sums")
    return norms if len(stream) > 1 else []


def _norms_are_ours(module: nn.Module, match: ResidualMatch) -> bool:
    for path in match.norms:
        norm = child_at(module, path)
        if not getattr(vars(norm).get("_fp8"), "is_norm", False) or has_hooks(norm) or norm._compiled_call_impl:
            return False
    return True


class Residual(Fusion):
    name = "residual"
    inlines = False
    replaces_forward = False

    def input_width(self, module: nn.Module, layers: Mapping[Path, nn.Module]) -> int | None:
        return None  # planning.py adds it beside the norms

    def match_all(self, module: nn.Module, traces: Sequence[Trace]) -> ResidualMatch:
        norms = tuple(dict.fromkeys(path for trace in traces for path in _norms_on_stream(trace)))
        if not norms:
            raise NotFusable("its forward does not both normalise its input and add to it")
        return ResidualMatch(norms)

    def can_run(self, module: nn.Module, match: ResidualMatch, x: Tensor) -> bool:
        return local.frame.enabled and not local.frame.calibrating and type(x) is Tensor

    def forward(self, module: nn.Module, match: ResidualMatch, call: ModuleCall) -> Any:
        if not _norms_are_ours(module, match):
            return call.own_forward(*call.args, **call.kwargs)
        args, kwargs = call.with_input(Stream(call.x))
        result = call.own_forward(*args, **kwargs)
        return tuple([value_of(one) for one in result]) if type(result) is tuple else value_of(result)

    def describe(self, module: nn.Module, match: ResidualMatch) -> str | None:
        return f"residual additions in {dotted(match.norms)}" if _norms_are_ours(module, match) else None
