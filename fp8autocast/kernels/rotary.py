"""Rotary position embedding of queries and keys, each perhaps after an RMSNorm over its heads."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .library import define
from .norm import norm_backward_op, norm_stats, normalized


class RotaryCall(NamedTuple):
    """The arguments of both ops. All tensors but the weights have four dimensions, and end with a head's columns."""

    given: list[Tensor]  # queries and keys, or backward their gradients
    cos: Tensor  # `rotary_dim` columns, or half as many if both columns of a pair read the same entry
    sin: Tensor
    rotary_dim: int  # how many columns rotate; column j pairs with column j + rotary_dim / 2
    swapped: bool  # the results lie in memory with their two middle dimensions swapped
    dtype: torch.dtype  # of the results
    normed: list[Tensor]  # backward: the inputs of the norms
    weights: list[Tensor]  # of the norms, if there are any
    eps: list[float]
    one_plus: bool
    want_weights: bool


def _empty(x: Tensor, call: RotaryCall) -> Tensor:
    order = (0, 2, 1, 3) if call.swapped else (0, 1, 2, 3)
    return torch.empty_permuted(x.shape, order, dtype=call.dtype, device=x.device)


def _rotate(x: Tensor, call: RotaryCall, backward: bool) -> Tensor:
    (left, right), rest = x[..., : call.rotary_dim].chunk(2, -1), x[..., call.rotary_dim :]
    whole = call.cos.shape[-1] == call.rotary_dim
    (cos_left, cos_right), (sin_left, sin_right) = (
        table.chunk(2, -1) if whole else (table, table) for table in call[1:3]
    )
    if backward:  # the transposed matrix
        sin_left, sin_right = -sin_right, -sin_left
    return torch.cat([left * cos_left - right * sin_left, right * cos_right + left * sin_right, rest], -1)


def _forward(*args: Any) -> tuple[Tensor | None, ...]:
    call, results = RotaryCall(*args), []
    for side, x in enumerate(call.given):
        if call.weights:
            x = normalized(x, norm_stats(x, call.eps[side], False), call.weights[side], None, call.one_plus)
        results.append(_empty(x, call).copy_(_rotate(x, call, False)))
    return *results, None, None


def _backward(*args: Any) -> tuple[Tensor | None, ...]:
    call, results, weight_grads = RotaryCall(*args), [], []
    for side, dy in enumerate(call.given):
        dx, dw = _rotate(dy, call, True).to(call.dtype), None
        if call.weights:
            x, weight = call.normed[side], call.weights[side]
            stats = norm_stats(x, call.eps[side], False)
            settings = False, call.one_plus, call.want_weights, False, x.dtype
            dx, dw, *_ = norm_backward_op(dx, None, x, stats, weight, *settings)
        results.append(_empty(dy, call).copy_(dx))
        weight_grads.append(dw)
    return *results, *weight_grads


def _fake(*args: Any) -> tuple[Tensor | None, ...]:
    call = RotaryCall(*args)
    weight_grads = [torch.empty_like(weight) for weight in call.weights] if call.want_weights else [None, None]
    return *[_empty(x, call) for x in call.given], *weight_grads


_SCHEMA = (
    "(Tensor[] given, Tensor cos, Tensor sin, int rotary_dim, bool swapped, ScalarType dtype, Tensor[] normed,"
    " Tensor[] weights, float[] eps, bool one_plus, bool want_weights)"
    " -> (Tensor q, Tensor k, Tensor? d_q_weight, Tensor? d_k_weight)"
)
rotary_op = define(f"rotary{_SCHEMA}", _forward, _fake)
rotary_backward_op = define(f"rotary_backward{_SCHEMA}", _backward, _fake)
