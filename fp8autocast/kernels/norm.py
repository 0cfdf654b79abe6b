"""RMSNorm and LayerNorm over the last dimension."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .library import define, nothing
from .quantized import as_matrix


class NormKind(NamedTuple):
    eps: float
    centered: bool  # LayerNorm, as opposed to RMSNorm
    one_plus: bool  # multiplies by 1 + weight


def norm_stats(x: Tensor, eps: float, centered: bool) -> Tensor:
    """Each row's mean (zero for RMSNorm) and reciprocal deviation, as [..., 2]."""
    values = x.float()
    mean = values.mean(-1) if centered else values.new_zeros(values.shape[:-1])
    spread = (values - mean.unsqueeze(-1) if centered else values).square().mean(-1)
    return torch.stack([mean, torch.rsqrt(spread + eps)], -1)


def normalized(x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None, one_plus: bool) -> Tensor:
    y = (x.float() - stats[..., :1]) * stats[..., 1:]
    if weight is not None:
        y = y * (weight.float() + 1 if one_plus else weight.float())
    return (y if bias is None else y + bias.float()).to(x.dtype)


def _forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool, one_plus: bool
) -> tuple[Tensor, Tensor]:
    stats = norm_stats(x, eps, centered)
    return normalized(x, stats, weight, bias, one_plus).contiguous(), stats


def _fake_forward(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(*x.shape[:-1], 2, dtype=torch.float32)


def _backward(
    dy: Tensor,
    x: Tensor,
    stats: Tensor,
    weight: Tensor | None,
    centered: bool,
    one_plus: bool,
    want_weight: bool,
    want_bias: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    unit, upstream = (x.float() - stats[..., :1]) * stats[..., 1:], dy.float()
    grad = upstream if weight is None else upstream * (weight.float() + float(one_plus))
    dx = grad - unit * (grad * unit).mean(-1, keepdim=True)
    if centered:
        dx = dx - grad.mean(-1, keepdim=True)
    return (
        (dx * stats[..., 1:]).to(x.dtype).contiguous(),
        as_matrix(upstream * unit).sum(0).to(x.dtype) if want_weight else nothing(x),
        as_matrix(upstream).sum(0).to(x.dtype) if want_bias else nothing(x),
    )


def _fake_backward(dy: Tensor, x: Tensor, *rest: object) -> tuple[Tensor, ...]:
    *_, want_weight, want_bias = rest
    return x.new_empty(x.shape), *(x.new_empty(x.shape[-1]) if one else nothing(x) for one in (want_weight, want_bias))


norm_op = define(
    "norm(Tensor x, Tensor? weight, Tensor? bias, float eps, bool centered, bool one_plus) -> (Tensor y, Tensor stats)",
    _forward,
    _fake_forward,
)
norm_backward_op = define(
    "norm_backward(Tensor dy, Tensor x, Tensor stats, Tensor? weight, bool centered, bool one_plus, bool want_weight,"
    " bool want_bias) -> (Tensor dx, Tensor dw, Tensor db)",
    _backward,
    _fake_backward,
)
