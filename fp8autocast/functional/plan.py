"""Every decision about a linear layer's call that does not depend on the data or on the number of tokens."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..errors import InputError
from ..formats import HIGH_PRECISION
from ..kernels.cast import ScaleAccess
from ..kernels.quantized import Quantized
from ..quantizers.base import LinearQuantizers
from .saved import Saved


class GradsNeeded(NamedTuple):
    input: bool
    weight: bool
    bias: bool


class LinearPlan(NamedTuple):
    quantizers: LinearQuantizers
    grads: GradsNeeded
    differentiable: bool
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    bias_dtypes: tuple[torch.dtype | None, ...]
    out_dtype: torch.dtype
    out_features: tuple[int, ...]  # of each weight in the stack
    widths: tuple[int, ...]  # of the outputs: one for each weight, one for them all, or the parts of a single one
    frozen: bool  # the weight is stored in FP8
    recast_in_backward: bool
    checkpointed: bool
    can_accumulate: bool  # the weight gradient's GEMM can add to `.grad`
    wgrad_in_fp8: bool  # so one cast of dy serves both gradients
    adapters: tuple[
        tuple[int, float], ...
    ] = ()  # each one's layer in the stack, and its factor; see functional/adapters.py

    @property
    def reads_norm(self) -> bool:
        """Whether to cast from a norm's input: a compiler then drops its output, and backward needs no FP8 copy."""
        return self.quantizers.symmetric and (
            is_dynamo_compiling() or (self.recast_in_backward and self.differentiable)
        )


class WeightSource(Protocol):
    def quantize(
        self, weights: Sequence[Tensor], plan: LinearPlan, scales: ScaleAccess | None
    ) -> tuple[Quantized, Saved]:
        """The FP8 weight for forward, and what backward needs of it."""


class LinearCall(NamedTuple):
    """One call of a layer, or of a stack, apart from the tensors that autograd differentiates."""

    plan: LinearPlan
    weight: WeightSource
    scales: ScaleAccess | None  # None where the recipe keeps no state
    grad_scales: ScaleAccess | None


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def output_dtype(x: torch.dtype, weight: torch.dtype, autocast: torch.dtype | None) -> torch.dtype:
    """Checks the types as nn.Linear would."""
    if x not in HIGH_PRECISION or weight not in HIGH_PRECISION:
        raise InputError(f"The input is {x} and the weight {weight}; use bfloat16, float16 or float32.")
    if autocast is None and x != weight:
        raise InputError(f"The input is {x} and the weight {weight}; cast one, or use torch.autocast.")
    return x if autocast is None else autocast


def _make_plan(
    quantizers: LinearQuantizers,
    x: tuple[torch.dtype, bool],
    parameters: tuple[Any, ...],
    with_gradients: bool,
    autocast: torch.dtype | None,
    one_output: bool = False,
    recast_in_backward: bool = False,
    checkpointed: bool = False,
    casts_operands: bool = False,
) -> LinearPlan:
    """`x` is a type and whether it needs a gradient. So is each weight and then each bias, with its shape."""
    weights, biases = parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]
    (input_dtype, input_trains), (weight_dtype, _, (*_, in_features)) = x, weights[0]
    trains = [with_gradients and any([entry is not None and entry[1] for entry in kind]) for kind in (weights, biases)]
    grads, frozen = GradsNeeded(with_gradients and input_trains, *trains), weight_dtype.itemsize == 1
    out_dtype = output_dtype(input_dtype, input_dtype if frozen or casts_operands else weight_dtype, autocast)
    out_features = tuple([math.prod(shape[:-1]) for _, _, shape in weights])
    widths = (sum(out_features),) if one_output else out_features
    bias_dtypes = tuple([None if entry is None else entry[0] for entry in biases])
    aligned = in_features > 0 and all([width % 16 == 0 for width in (in_features, *out_features)])
    return LinearPlan(
        quantizers, grads, any(grads), input_dtype, weight_dtype, bias_dtypes, out_dtype, out_features, widths,
        frozen, recast_in_backward, checkpointed, aligned and grads.weight and quantizers.grad_t.per_tensor,
        quantizers.wgrad_in_fp8,
    )  # fmt: skip


_cached_plan = functools.lru_cache(4096)(_make_plan)


def plan_for(
    quantizers: LinearQuantizers, x: Tensor, parameters: Sequence[Any], after: LinearPlan | None, **options: bool
) -> LinearPlan:
    """`parameters` are the weights, then the biases. With `after`, the input is what that plan makes of x."""
    given = (x.dtype, x.requires_grad) if after is None else (after.out_dtype, after.differentiable)
    own = []
    for parameter in parameters:
        own.append(None if parameter is None else (parameter.dtype, parameter.requires_grad, parameter.shape))
    make = _make_plan if is_dynamo_compiling() else _cached_plan  # a compiled graph is its own cache
    return make(quantizers, given, tuple(own), torch.is_grad_enabled(), autocast_dtype(x), **options)
