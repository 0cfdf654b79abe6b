"""Proves that the forward of a subclass of nn.Linear is the layer's linear map, with nothing else but casts."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..formats import HIGH_PRECISION
from ..functional.plan import autocast_dtype
from ..nn.class_swap import original_class
from ..nn.linear import FP8Layer
from ..torch_private.dynamo import at_trace_time, never_traced, trace_for_guards
from .fused import forward_parameters
from .tracing.graph import TENSOR, Node, Trace
from .tracing.guards import Guards
from .tracing.torch_ops import CAST, METADATA
from .tracing.tracer import THE_INPUT, Settings, Signature, trace_forward

# What each op makes of its operands.
_RULES = {
    ("T", "weight"): "weight.T",
    ("t", "weight"): "weight.T",
    ("mT", "weight"): "weight.T",
    ("matmul", "x", "weight.T"): "product",
    ("linear", "x", "weight"): "product",
    ("linear", "x", "weight", "bias"): "product + bias",
    ("add", "product", "bias"): "product + bias",
    ("add", "bias", "product"): "product + bias",
}


class _Term(NamedTuple):
    meaning: str
    dtype: Any


def _result(trace: Trace, autocast: torch.dtype | None) -> _Term | None:
    terms: dict[Any, _Term] = {trace.input: _Term("x", trace.input.dtype)}

    def term_of(value: Any) -> _Term:
        if isinstance(value, Node) and value.op == TENSOR and value.path in (("weight",), ("bias",)):
            return _Term(value.path[0], value.dtype)
        return terms.get(value, _Term("unknown", None)) if isinstance(value, Node) else _Term("unknown", None)

    for step in [step for step in trace.steps if step.op != METADATA]:
        named = [step.kwargs[name] for name in ("weight", "bias") if name in step.kwargs]
        operands = [term_of(argument) for argument in (*step.args, *named) if argument is not None]
        meaning = _RULES.get((step.op, *[operand.meaning for operand in operands]))
        dtypes = [operand.dtype for operand in operands]
        if step.effect or step.in_place or len(named) < len(step.kwargs):
            return None
        if step.op == CAST and step.dtype in HIGH_PRECISION:
            terms[step] = _Term(operands[0].meaning, step.dtype)
        elif meaning and step.op in ("linear", "matmul") and (autocast or len(set(dtypes)) == 1):
            terms[step] = _Term(meaning, autocast or dtypes[0])
        elif meaning and step.op not in ("linear", "matmul"):
            terms[step] = _Term(meaning, torch.promote_types(dtypes[0], dtypes[-1]))
        else:
            return None
    return None if trace.stopped else term_of(trace.result)


def _prove(layer: Any, dtype: torch.dtype, autocast: torch.dtype | None) -> tuple[torch.dtype | None, Guards]:
    signature = Signature((THE_INPUT,), (), dtype, layer.in_features, autocast)
    traces, guards = trace_forward(layer, signature, Settings(lambda _: False), FP8Layer)
    first, *others = {_result(trace, autocast) for trace in traces}
    proved = first and not others and first.meaning == ("product" if layer.bias is None else "product + bias")
    return first.dtype if first and proved else None, guards


def _proved_dtype(layer: Any, dtype: torch.dtype, autocast: torch.dtype | None) -> torch.dtype | None:
    return _prove(layer, dtype, autocast)[0]


def is_linear_map(layer: Any) -> bool:
    """As the layer is now, for an input of its weight's type."""
    usable = isinstance(layer.weight, Tensor) and layer.weight.dim() == 2 and len(forward_parameters(layer)) == 1
    return usable and _proved_dtype(layer, layer.weight.dtype, None) is not None


class LinearMap:
    """The proofs for one converted layer. Like a fusion's, they are checked on each call."""

    def __init__(self) -> None:
        self.proofs: dict[tuple[Any, ...], tuple[torch.dtype | None, Guards]] = {}

    def __reduce__(self) -> Any:
        return LinearMap, ()

    def result_dtype(self, layer: Any, x: Tensor) -> torch.dtype | None:
        if not is_dynamo_compiling():
            return self._remembered(layer, x.dtype, autocast_dtype(x))
        dtype = at_trace_time(_proved_dtype, layer, x.dtype, autocast_dtype(x))
        if dtype is not None:  # so that Dynamo guards on what the forward reads; see fused.py
            trace_for_guards(original_class(layer).forward, (layer, x.new_empty(1, layer.in_features)), {})
        return dtype

    @never_traced
    def _remembered(self, layer: Any, dtype: torch.dtype, autocast: torch.dtype | None) -> torch.dtype | None:
        key = dtype, autocast, layer.bias is None
        if key not in self.proofs or not self.proofs[key][1].hold(layer):
            self.proofs[key] = _prove(layer, dtype, autocast)
        return self.proofs[key][0]
