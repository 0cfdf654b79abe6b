"""RMSNorm and LayerNorm over the last dimension."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .library import define
from .quantized import as_matrix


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


def normalized(x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None, one_plus: bool) -> Tensor:
    y = (x.float() - stats[..., :1]) * stats[..., 1:]
    if weight is not None:
        y = y * (weight.float() + 1 if one_plus else weight.float())
    return (y if bias is None else y + bias.float()).to(x.dtype)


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
    grad = upstream if weight is None else upstream * (weight.float() + float(one_plus))
    dx = grad - unit * (grad * unit).mean(-1, keepdim=True)
    if centered:
        dx = dx - grad.mean(-1, keepdim=True)
    dx = (dx * stats[..., 1:]).to(x.dtype)
    dx = (dx if residual_grad is None else dx + residual_grad).contiguous()
    return (
        dx,
        as_matrix(upstream * unit).sum(0).to(x.dtype) if want_weight else None,
        as_matrix(upstream).sum(0).to(x.dtype) if want_bias else None,
        None if addend_dtype == x.dtype else dx.to(addend_dtype),
    )


def _fake_backward(dy: Tensor, residual_grad: Tensor | None, x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    *_, want_weight, want_bias, addend_dtype = rest
    dw, db = (x.new_empty(x.shape[-1]) if one else None for one in (want_weight, want_bias))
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
