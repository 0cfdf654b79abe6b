"""RMSNorm and LayerNorm over the last dimension.

A modulated norm has a weight and a bias of [groups, width]. Each row serves an equal run of the input's rows.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .library import define
from .quantized import as_matrix, matrix_shape


class NormKind(NamedTuple):
    eps: float
    centered: bool  # LayerNorm, as opposed to RMSNorm
    one_plus: bool  # multiplies by 1 + weight


def norm_stats(x: Tensor, eps: float, centered: bool) -> Tensor:
    """Each row's mean (zero for RMSNorm) and reciprocal deviation, as [..., 2]."""
    values = x.float()
    mean = values.mean(-1) if centered else None
    inverse = torch.rsqrt((values if mean is None else values - mean.unsqueeze(-1)).square().mean(-1) + eps)
    # Inductor would fill in plain zeros with a kernel of their own.
    return torch.stack([inverse.clamp(max=0) if mean is None else mean, inverse], -1)


def _by_group(values: Tensor, groups: int) -> Tensor:
    return values.reshape(groups, matrix_shape(values)[0] // groups, values.shape[-1])


def _per_row(parameter: Tensor, x: Tensor) -> Tensor:
    """In float32, and broadcastable to x."""
    if parameter.dim() == 1:
        return parameter.float()
    return parameter.float().unsqueeze(1).expand_as(_by_group(x, parameter.shape[0])).reshape(x.shape)


def _total(values: Tensor, weight: Tensor | None) -> Tensor:
    """Over the rows that share a row of the weight."""
    is_modulated = weight is not None and weight.dim() > 1
    return _by_group(values, len(weight)).sum(1) if is_modulated else as_matrix(values).sum(0)  # type: ignore[arg-type]


def normalized(x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None, one_plus: bool) -> Tensor:
    y = (x.float() - stats[..., :1]) * stats[..., 1:]
    if weight is not None:
        y = y * (_per_row(weight, x) + 1 if one_plus else _per_row(weight, x))
    return (y if bias is None else y + _per_row(bias, x)).to(x.dtype)


def _forward(
    x: Tensor, addend: Tensor | None, weight: Tensor | None, bias: Tensor | None, *kind: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    (eps, centered, one_plus), x = kind, x if addend is None else (x + addend).contiguous()
    stats = norm_stats(x, eps, centered)
    return normalized(x, stats, weight, bias, one_plus).contiguous(), stats, None if addend is None else x


def _fake_forward(x: Tensor, addend: Tensor | None, *_: object) -> tuple[Tensor, Tensor, Tensor | None]:
    total = None if addend is None else x.new_empty(x.shape)
    return x.new_empty(x.shape), x.new_empty(*x.shape[:-1], 2, dtype=torch.float32), total


def _backward(
    dy: Tensor,
    residual_grad: Tensor | None,
    x: Tensor,
    stats: Tensor,
    weight: Tensor | None,
    centered: bool,
    one_plus: bool,
    want_weight: bool,
    want_bias: bool,
    addend_dtype: torch.dtype,
) -> tuple[Tensor | None, ...]:
    unit, upstream = (x.float() - stats[..., :1]) * stats[..., 1:], dy.float()
    grad = upstream if weight is None else upstream * (_per_row(weight, x) + float(one_plus))
    dx = grad - unit * (grad * unit).mean(-1, keepdim=True)
    if centered:
        dx = dx - grad.mean(-1, keepdim=True)
    dx = (dx * stats[..., 1:]).to(x.dtype)
    dx = (dx if residual_grad is None else dx + residual_grad).contiguous()
    return (
        dx,
        _total(upstream * unit, weight).to(x.dtype) if want_weight else None,
        _total(upstream, weight).to(x.dtype) if want_bias else None,
        None if addend_dtype == x.dtype else dx.to(addend_dtype),
    )


def _fake_backward(dy: Tensor, residual_grad: Tensor | None, x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    _stats, weight, *_, want_weight, want_bias, addend_dtype = rest
    dw, db = (
        x.new_empty(x.shape[-1:] if weight is None else weight.shape) if wanted else None
        for wanted in (want_weight, want_bias)
    )
    return x.new_empty(x.shape), dw, db, None if addend_dtype == x.dtype else x.new_empty(x.shape, dtype=addend_dtype)


# With `addend`, it normalises x + addend, and also returns that sum. A float32 x takes an addend of any type.
norm_op = define(
    "norm(Tensor x, Tensor? addend, Tensor? weight, Tensor? bias, float eps, bool centered, bool one_plus)"
    " -> (Tensor y, Tensor stats, Tensor? sum)",
    _forward,
    _fake_forward,
)
# `residual_grad` is what x gets from its other readers, and is added to dx.
# `d_addend` is dx in the addend's type, if that is another.
norm_backward_op = define(
    "norm_backward(Tensor dy, Tensor? residual_grad, Tensor x, Tensor stats, Tensor? weight, bool centered,"
    " bool one_plus, bool want_weight, bool want_bias, ScalarType addend_dtype)"
    " -> (Tensor dx, Tensor? dw, Tensor? db, Tensor? d_addend)",
    _backward,
    _fake_backward,
)
