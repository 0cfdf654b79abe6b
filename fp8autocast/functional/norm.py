"""RMSNorm and LayerNorm, with what a later cast needs to compute their output for itself."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import layout as L
from ..kernels import ops
from ..kernels.reference.producers import norm_stats, normalized
from ..torch_private import apply_function
from .gradients import refuse_double_backward
from .quantize import Source


class NormKind(NamedTuple):
    eps: float
    centered: bool  # LayerNorm, as opposed to RMSNorm
    one_plus: bool  # multiplies by 1 + weight


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, kind: NormKind
    ) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_dynamo_compiling():
            # Inductor fuses this with the addition before it, and drops y if only casts read it.
            stats = norm_stats(x, kind.eps, kind.centered)
            y = normalized(x, stats, weight, bias, kind.one_plus).clone()  # must not alias; see operand.py
        else:
            ctx.set_materialize_grads(False)
            y, stats = ops.norm(x, weight, bias, *kind, True)
        ctx.save_for_backward(x, stats, weight)
        ctx.mark_non_differentiable(stats)
        ctx.kind, ctx.wanted = kind, [one is not None and one.requires_grad for one in (weight, bias)]
        return y, stats

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        if dy is None:
            return None, None, None, None
        dx, dw, db = ops.norm_backward(dy, *ctx.saved_tensors, ctx.kind.centered, ctx.kind.one_plus, *ctx.wanted)
        return dx, dw if ctx.wanted[0] else None, db if ctx.wanted[1] else None, None


def normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None, kind: NormKind) -> tuple[Tensor, Source]:
    """The norm of a matrix's rows, and the same as a cast's source."""
    y, stats = apply_function(_Norm, x, weight, bias, kind)
    variant = L.HAS_WEIGHT * (weight is not None) | L.HAS_BIAS * (bias is not None) | L.ONE_PLUS_WEIGHT * kind.one_plus
    return y, Source([one.detach() for one in (x, stats, weight, bias) if one is not None], L.NORM, variant)
