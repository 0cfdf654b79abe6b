"""The values that a cast quantises, and the norm ops."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import layout as L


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


def norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool, one_plus: bool, want_output: bool
) -> tuple[Tensor, Tensor]:
    stats = norm_stats(x, eps, centered)
    return normalized(x, stats, weight, bias, one_plus).contiguous() if want_output else L.nothing(x), stats


def norm_backward(
    dy: Tensor,
    x: Tensor,
    stats: Tensor,
    weight: Tensor | None,
    centered: bool,
    one_plus: bool,
    want_weight: bool,
    want_bias: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    unit, upstream = (x.float() - stats[:, :1]) * stats[:, 1:], dy.float()
    grad = upstream if weight is None else upstream * (weight.float() + float(one_plus))
    dx = grad - unit * (grad * unit).mean(1, keepdim=True)
    if centered:
        dx = dx - grad.mean(1, keepdim=True)
    return (
        (dx * stats[:, 1:]).to(x.dtype).contiguous(),
        (upstream * unit).sum(0).to(x.dtype) if want_weight else L.nothing(x),
        upstream.sum(0).to(x.dtype) if want_bias else L.nothing(x),
    )


def activate(gate: Tensor, kind: int) -> Tensor:
    return F.silu(gate) if kind == L.SILU else F.gelu(gate, approximate="tanh" if kind == L.GELU_TANH else "none")


def _activation_backward(grad: Tensor, gate: Tensor, kind: int) -> Tensor:
    if kind == L.SILU:
        return torch.ops.aten.silu_backward(grad, gate)
    return torch.ops.aten.gelu_backward(grad, gate, approximate="tanh" if kind == L.GELU_TANH else "none")


def _activation(inputs: list[Tensor], producer: int, variant: int) -> tuple[Tensor, Tensor | None]:
    pre, kind = inputs[0].float(), variant % L.GATED
    dtype = inputs[1 if producer == L.ACTIVATION_GRAD else 0].dtype

    def rounded(values: Tensor) -> Tensor:
        return values.to(dtype).float()

    if inputs[0].dtype != dtype:
        pre = rounded(pre * inputs[2][L.INFO_SCALE_INV])
    gate, up = pre.chunk(2, 1) if variant & L.GATED else (pre, None)
    activated = rounded(activate(gate, kind))
    hidden = activated if up is None else rounded(activated * up)
    if producer == L.ACTIVATION:
        return hidden, None
    grad = inputs[1].float()
    if up is None:
        return rounded(_activation_backward(grad, gate, kind)), hidden
    return rounded(torch.cat([_activation_backward(rounded(grad * up), gate, kind), grad * activated], 1)), hidden


def produce(inputs: list[Tensor], producer: int, variant: int) -> tuple[Tensor, Tensor | None]:
    """The matrix in float32, rounded where the unfused model rounds; for ACTIVATION_GRAD also the forward output."""
    if producer in (L.ROWS, L.COLUMNS):
        return (inputs[0] if len(inputs) == 1 else torch.cat(inputs, int(producer == L.COLUMNS))).float(), None
    if producer == L.NORM:
        weight = inputs[2] if variant & L.HAS_WEIGHT else None
        bias = inputs[-1] if variant & L.HAS_BIAS else None
        return normalized(inputs[0], inputs[1], weight, bias, bool(variant & L.ONE_PLUS_WEIGHT)).float(), None
    return _activation(inputs, producer, variant)
