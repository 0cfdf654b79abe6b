"""`torch.cat([plain, activation(pre)], -1)` as a linear layer's input, which only that layer's cast computes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..kernels.producers import Producer, activate_backward, activation_after
from .autograd import refuse_double_backward, run


class _Unwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: Tensor, pre: Tensor, kind: int) -> Tensor:
        ctx.save_for_backward(pre)
        ctx.kind = kind
        return pre.new_empty_strided((*pre.shape[:-1], plain.shape[-1] + pre.shape[-1]), [0] * pre.dim())

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        (pre,) = ctx.saved_tensors
        d_plain, d_hidden = dy.split_with_sizes((dy.shape[-1] - pre.shape[-1], pre.shape[-1]), -1)
        return d_plain, activate_backward(d_hidden, pre, ctx.kind), None


def unwritten_concatenation(plain: Tensor, pre: Tensor, kind: int) -> tuple[Tensor, Producer]:
    """A tensor without values, which carries the gradient, and the producer that must be read in its place."""
    return run(_Unwritten, True, plain, pre, kind), activation_after(plain.detach(), pre.detach(), kind)
