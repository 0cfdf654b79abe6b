"""Every decision about a linear layer's call that does not depend on the data or on the number of tokens."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from ..errors import InputError
from ..formats import HIGH_PRECISION
from ..kernels.linear import MAX_OUTPUTS
from ..quantizers.base import LinearQuantizers


class GradsNeeded(NamedTuple):
    input: bool
    weight: bool
    bias: bool


class PlanKey(NamedTuple):
    quantizers: LinearQuantizers
    grads: GradsNeeded
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    bias_dtypes: tuple[torch.dtype | None, ...]
    autocast_dtype: torch.dtype | None
    in_features: int
    out_features: tuple[int, ...]  # of each weight in the stack
    one_output: bool  # the weights' outputs side by side, from one product
    recast_in_backward: bool
    has_extension: bool  # and the tensors are plain ones, which it can read
    decoding: bool = False


class LinearPlan(NamedTuple):
    key: PlanKey
    quantizers: LinearQuantizers
    grads: GradsNeeded
    out_dtype: torch.dtype
    widths: tuple[int, ...]  # of the outputs
    differentiable: bool
    native: bool  # csrc/bindings/linear.cpp can run a pass as one op


def output_dtype(x: torch.dtype, weight: torch.dtype, autocast: torch.dtype | None) -> torch.dtype:
    """Checks the types as nn.Linear would."""
    if x not in HIGH_PRECISION or weight not in HIGH_PRECISION:
        raise InputError(f"The input is {x} and the weight {weight}; use bfloat16, float16 or float32.")
    if autocast is None and x != weight:
        raise InputError(f"The input is {x} and the weight {weight}; cast one, or use torch.autocast.")
    return x if autocast is None else autocast


def _is_native(key: PlanKey, out_dtype: torch.dtype, widths: tuple[int, ...]) -> bool:
    """The C++ twin has delayed scaling only, pads no width, and adds biases inside the product."""
    delayed = key.quantizers.input.uses_history and key.quantizers.grad.uses_history
    aligned = key.in_features > 0 and all([width % 16 == 0 for width in (key.in_features, *key.out_features)])
    no_bias = all([dtype is None for dtype in key.bias_dtypes])
    bias_fits = out_dtype != torch.float32 and all([dtype == out_dtype for dtype in key.bias_dtypes])
    return key.has_extension and delayed and aligned and (no_bias or bias_fits) and len(widths) <= MAX_OUTPUTS


def _make_plan(key: PlanKey) -> LinearPlan:
    out_dtype = output_dtype(key.input_dtype, key.weight_dtype, key.autocast_dtype)
    widths = (sum(key.out_features),) if key.one_output else key.out_features
    differentiable = key.grads.input or key.grads.weight or key.grads.bias
    native = _is_native(key, out_dtype, widths)
    return LinearPlan(key, key.quantizers, key.grads, out_dtype, widths, differentiable, native)


_cached_plan = functools.lru_cache(4096)(_make_plan)


def make_plan(key: PlanKey) -> LinearPlan:
    # A compiled graph is its own cache.
    return _make_plan(key) if torch.compiler.is_dynamo_compiling() else _cached_plan(key)
