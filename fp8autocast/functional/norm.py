"""RMSNorm and LayerNorm, with what a later cast needs to compute their output for itself."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..kernels.norm import NormKind, norm_backward_op, norm_op, norm_stats, normalized
from ..kernels.producers import Producer, norm_of
from .autograd import refuse_double_backward, run


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, kind: NormKind
    ) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_dynamo_compiling():
            # Inductor fuses this with the addition before it, and drops y if only casts read it.
            stats = norm_stats(x, kind.eps, kind.centered)
            y = normalized(x, stats, weight, bias, kind.one_plus).clone()  # must not alias; see kernels/gemm.py
        else:
            ctx.set_materialize_grads(False)
            y, stats = norm_op(x, weight, bias, *kind)
        ctx.save_for_backward(x, stats, weight)
        ctx.mark_non_differentiable(stats)
        ctx.kind, ctx.wanted = kind, [one is not None and one.requires_grad for one in (weight, bias)]
        return y, stats

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        if dy is None:
            return None, None, None, None
        dx, dw, db = norm_backward_op(dy, *ctx.saved_tensors, ctx.kind.centered, ctx.kind.one_plus, *ctx.wanted)
        return dx, dw if ctx.wanted[0] else None, db if ctx.wanted[1] else None, None


def normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None, kind: NormKind) -> tuple[Tensor, Tensor]:
    """The norm over the last dimension, and each row's statistics."""
    return run(_Norm, True, x, weight, bias, kind)


def producer_of(x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None, kind: NormKind) -> Producer:
    """The same norm, for a cast to compute. Its gradient still flows through `normalize`'s output."""
    if torch.compiler.is_dynamo_compiling():
        x, stats = x.detach(), stats.detach()
        weight, bias = (None if one is None else one.detach() for one in (weight, bias))
    return norm_of(x, stats, weight, bias, kind.one_plus)
