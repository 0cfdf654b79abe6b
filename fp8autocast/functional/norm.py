"""RMSNorm and LayerNorm, with what a later cast needs to compute their output for itself."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F

from ..kernels.norm import NormKind, norm_backward_op, norm_op, norm_stats, normalized
from ..kernels.producers import Producer, norm_of
from ..kernels.quantized import matrix_shape
from .autograd import refuse_double_backward, run


def _forward(x: Tensor, weight: Any, bias: Any, kind: NormKind) -> tuple[Tensor, Tensor]:
    if not is_dynamo_compiling():
        return norm_op(x, None, weight, bias, *kind)[:2]
    # Inductor fuses this with what comes before it, and drops y if only casts read it. A result that aliases
    # another tensor would lose its gradient, hence the clone, which Inductor removes.
    stats = norm_stats(x, kind.eps, kind.centered)
    return normalized(x, stats, weight, bias, kind.one_plus).clone(), stats


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, kind: NormKind
    ) -> tuple[Tensor, Tensor]:
        y, stats = _forward(x, weight, bias, kind)
        if not is_dynamo_compiling():
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, stats, weight)
        ctx.mark_non_differentiable(stats)
        wanted = [tensor is not None and tensor.requires_grad for tensor in (weight, bias)]
        ctx.settings = kind.centered, kind.one_plus, *wanted, x.dtype
        return y, stats

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        if dy is None:
            return None, None, None, None
        dx, dw, db, _ = norm_backward_op(dy, None, *ctx.saved_tensors, *ctx.settings)
        return dx, dw, db, None


class _ResidualNorm(torch.autograd.Function):
    """Also gives the norm's input back, so that the gradient of its other readers arrives here to be added."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, addend: Any, weight: Any, bias: Any, kind: NormKind) -> tuple[Tensor, ...]:
        y, stats, total = norm_op(x, addend, weight, bias, *kind)
        total = x if addend is None else total
        ctx.save_for_backward(total, stats, weight)
        needs_x, needs_addend, *wanted = ctx.needs_input_grad[:4]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*((stats,) if needs_x or needs_addend else (stats, total)))
        ctx.settings = kind.centered, kind.one_plus, *wanted, addend.dtype if needs_addend else x.dtype
        ctx.adds = needs_addend
        return y, stats, total

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, _: None, dx: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        dw = db = d_addend = None
        if dy is not None:
            dx, dw, db, d_addend = norm_backward_op(dy, dx, *ctx.saved_tensors, *ctx.settings)
        return dx, dx if ctx.adds and d_addend is None else d_addend, dw, db, None


def add_and_normalize(x: Tensor, addend: Tensor | None, weight: Any, bias: Any, kind: NormKind) -> tuple[Tensor, ...]:
    """As `normalize` for x + addend, and then that sum."""
    return run(_ResidualNorm, True, x, addend, weight, bias, kind)


def normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None, kind: NormKind) -> tuple[Tensor, Tensor]:
    """The norm over the last dimension, and each row's statistics."""
    if is_dynamo_compiling() and weight is None and bias is None:
        # Without parameters, Inductor's backward is one kernel, which also adds the residual stream's gradient.
        y = (F.layer_norm if kind.centered else F.rms_norm)(x, x.shape[-1:], eps=kind.eps)
        return y.to(x.dtype), norm_stats(x.detach(), kind.eps, kind.centered)
    return run(_Norm, True, x, weight, bias, kind)


def producer_of(
    x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None, kind: NormKind
) -> Producer | None:
    """The same norm, for a cast to compute. Its gradient still flows through `normalize`'s output."""
    if weight is not None and weight.dim() > 1 and matrix_shape(x)[0] % (8 * weight.shape[0]):
        return None  # a cast reads the weight once for eight rows
    if is_dynamo_compiling():
        x, stats = x.detach(), stats.detach()
        weight, bias = (None if tensor is None else tensor.detach() for tensor in (weight, bias))
    return norm_of(x, stats, weight, bias, kind.one_plus)
