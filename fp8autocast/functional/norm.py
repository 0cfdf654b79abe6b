"""RMSNorm and LayerNorm, with what a later cast needs to compute their output for itself."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import layout as L
from ..kernels import ops
from ..kernels.reference.producers import norm_stats, normalized
from .linear import refuse_double_backward
from .quantize import Source

OWN = os.environ.get("FP8_OWN_NORM", "0")  # TUNING


class NormKind(NamedTuple):
    eps: float
    centered: bool  # LayerNorm, as opposed to RMSNorm
    one_plus: bool  # multiplies by 1 + weight


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, kind: NormKind) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_dynamo_compiling():
            stats = norm_stats(x, kind.eps, kind.centered)
            y = normalized(x, stats, weight, bias, kind.one_plus)
        else:
            y, stats = ops.norm(x, weight, bias, *kind, True)
        ctx.save_for_backward(x, stats, weight)
        ctx.mark_non_differentiable(stats)
        ctx.kind, ctx.wanted = kind, [one is not None and one.requires_grad for one in (weight, bias)]
        return y, stats

    @staticmethod
    def backward(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        dx, dw, db = ops.norm_backward(dy, *ctx.saved_tensors, ctx.kind.centered, ctx.kind.one_plus, *ctx.wanted)
        return dx, dw if ctx.wanted[0] else None, db if ctx.wanted[1] else None, None


def normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None, kind: NormKind) -> tuple[Tensor, Source]:
    """The norm of a matrix's rows, and the same as a cast's source."""
    if torch.compiler.is_dynamo_compiling() and OWN == "0":
        # Inductor fuses this with the residual additions around it, and drops y if only casts read it.
        stats = norm_stats(x, kind.eps, kind.centered)
        y = normalized(x, stats, weight, bias, kind.one_plus)
    else:
        y, stats = _Norm.apply(x, weight, bias, kind)
    variant = L.HAS_WEIGHT * (weight is not None) | L.HAS_BIAS * (bias is not None) | L.ONE_PLUS_WEIGHT * kind.one_plus
    return y, Source([one.detach() for one in (x, stats, weight, bias) if one is not None], L.NORM, variant)
