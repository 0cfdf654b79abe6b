"""Rotary position embedding of queries and keys as one autograd function, with the RMSNorms that may come first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.rotary import rotary_backward_op, rotary_op
from .autograd import refuse_double_backward, run


class Rotation(NamedTuple):
    cos: Tensor  # see kernels/rotary.py
    sin: Tensor
    rotary_dim: int
    dtype: torch.dtype  # of the results
    eps: tuple[float, ...] = ()  # of the norms
    one_plus: bool = False


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rotation: Rotation, q: Tensor, k: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin, rotary_dim, dtype, eps, one_plus = rotation
        # Results and gradients lie as the queries do, so that the views around attention copy nothing.
        swapped = q.stride(1) < q.stride(2)
        ctx.settings, ctx.norms = (rotary_dim, swapped, q.dtype), (eps, one_plus, any(ctx.needs_input_grad[3:]))
        ctx.shapes = q.shape, k.shape
        ctx.save_for_backward(cos, sin, *((q, k, *weights) if weights else ()))
        ctx.set_materialize_grads(False)
        results = rotary_op((q, k), cos, sin, rotary_dim, swapped, dtype, (), weights, eps, one_plus, False)[:2]
        if not all(ctx.needs_input_grad[1:3]):  # as under LoRA on the queries alone
            needed = ctx.needs_input_grad
            ctx.mark_non_differentiable(*[y for side, y in enumerate(results) if not any(needed[1 + side :: 2])])
        return results

    @staticmethod
    def backward(ctx: Any, *dys: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        (cos, sin, *saved), some = ctx.saved_tensors, dys[1] if dys[0] is None else dys[0]
        if some is None:
            return (None,) * (3 + len(saved) // 2)
        given = [some.new_zeros(shape) if dy is None else dy for dy, shape in zip(dys, ctx.shapes, strict=True)]
        grads = rotary_backward_op(given, cos, sin, *ctx.settings, saved[:2], saved[2:], *ctx.norms)
        return None, *[None if dys[at % 2] is None else grad for at, grad in enumerate(grads[: 2 + len(saved) // 2])]


def rotate(q: Tensor, k: Tensor, weights: Sequence[Tensor], rotation: Rotation) -> tuple[Tensor, Tensor]:
    """`weights` are the two norms', or none."""
    return run(_Rotary, True, rotation, q, k, *weights)
