"""The activations that the kernels compute. A module is one of them if its formula is, however that is written."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..functional.plan import autocast_dtype
from ..kernels.enums import ActivationKind
from ..kernels.producers import Activation
from ..torch_private import has_global_hooks, has_hooks
from ..torch_private.dynamo import at_trace_time, never_traced, trace_for_guards
from .fused import Fused
from .tracing import algebra
from .tracing.algebra import Algebra, Formula
from .tracing.graph import NotFusable, Trace
from .tracing.guards import Guards
from .tracing.tracer import THE_INPUT, Settings, Signature, trace_forward

_WIDTH = 16  # any will do for a function of single values
_proofs: weakref.WeakKeyDictionary[nn.Module, dict[Any, tuple[int | None, Guards]]] = weakref.WeakKeyDictionary()


class _Known(NamedTuple):
    name: str
    gated_name: str
    formula: Callable[[Formula], Formula]


ACTIVATIONS = {
    ActivationKind.SILU: _Known("SiLU", "SwiGLU", algebra.silu),
    ActivationKind.GELU: _Known("GELU", "GeGLU", algebra.gelu),
    ActivationKind.GELU_TANH: _Known("tanh GELU", "tanh GeGLU", lambda x: algebra.gelu(x, "tanh")),
    ActivationKind.RELU: _Known("ReLU", "ReGLU", lambda x: x.through("relu")),
    ActivationKind.SQUARED_RELU: _Known("squared ReLU", "gated squared ReLU", lambda x: x.through("relu") ** 2),
}
FORMULAS = [(kind, known.formula) for kind, known in ACTIVATIONS.items()] + [
    (ActivationKind.SQUARED_RELU, lambda x: x * x.through("relu")),
    (ActivationKind.SQUARED_RELU, lambda x: x.through("clamp") ** 2),
]


def name_of(activation: Activation) -> str:
    return ACTIVATIONS[activation.kind].gated_name if activation.gated else ACTIVATIONS[activation.kind].name


def _kind_of(trace: Trace) -> int | None:
    try:
        trace.require_complete_and_pure()
        values = Algebra(trace.steps, trace.input.dtype)
        x, found = values[trace.input], values[trace.result].key()
    except NotFusable:
        return None
    return next((kind for kind, formula in FORMULAS if formula(x).key() == found), None)


def _prove(act: nn.Module, dtype: torch.dtype) -> tuple[int | None, Guards]:
    signature = Signature((THE_INPUT,), (), dtype, _WIDTH, None)
    traces, guards = trace_forward(act, signature, Settings(lambda _: False), Fused)
    kinds = set(map(_kind_of, traces))
    return kinds.pop() if len(kinds) == 1 else None, guards


def _proved_kind(act: nn.Module, dtype: torch.dtype) -> int | None:
    return _prove(act, dtype)[0]


@never_traced
def _remembered(act: nn.Module, dtype: torch.dtype) -> int | None:
    known = _proofs.setdefault(act, {})
    if dtype not in known or not known[dtype][1].hold(act):
        known[dtype] = _prove(act, dtype)
    return known[dtype][0]


def activation_kind(act: object, x: Tensor) -> int | None:
    """If a kernel may compute the module in place of calling it, on what a layer makes of x."""
    if not isinstance(act, nn.Module) or has_hooks(act) or has_global_hooks():
        return None
    dtype = autocast_dtype(x) or x.dtype
    if not is_dynamo_compiling():
        return _remembered(act, dtype)
    if (kind := at_trace_time(_proved_kind, act, dtype)) is not None:  # see fused.py
        trace_for_guards(act.forward, (x.new_empty(1, _WIDTH),), {})
    return kind
