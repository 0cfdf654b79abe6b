"""Under gradient accumulation, the weight gradient's GEMM adds to `.grad` itself, which spares a pass over it.

Autograd then gets None for that weight. So this is done only where nothing would have seen the gradient on its way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..frames import local
from ..torch_private import ddp_will_reduce, node_has_hooks, on_default_stream, only_accumulates
from .plan import LinearPlan


def accumulating(weights: Sequence[Tensor], plan: LinearPlan) -> Sequence[Tensor]:
    """In forward: the weights, if backward may be able to add to their gradients."""
    if is_dynamo_compiling() or type(weights[0]) is not nn.Parameter:
        return ()
    return weights if plan.can_accumulate and (local.on_capture_stream or not ddp_will_reduce()) else ()


def grad_buffer(weights: Sequence[Tensor], ctx: Any, first: int, plan: LinearPlan) -> Tensor | None:
    """In a plain backward pass: the weights' gradients as one matrix. They are the tensor inputs from `first` on."""
    if not weights or weights[0].grad is None:
        return None
    grads: list[Any] = [weight.grad for weight in weights]
    # Autograd orders streams by the gradients that it is given.
    is_ordered = local.on_capture_stream or on_default_stream(grads[0])
    if torch.is_anomaly_enabled() or not is_ordered or node_has_hooks(ctx, before=False):
        return None
    start = end = grads[0].data_ptr()
    for weight, grad, (node, _) in zip(weights, grads, ctx.next_functions[first:], strict=False):
        plain = type(grad) is Tensor and grad.dtype == plan.weight_dtype and grad.layout == torch.strided
        if not (plain and grad.is_contiguous() and grad.data_ptr() == end and only_accumulates(weight, node)):
            return None
        end += grad.nbytes
    storage, width = grads[0].untyped_storage(), grads[0].shape[1]
    if start % 16 or end > storage.data_ptr() + storage.nbytes():
        return None
    torch.autograd.graph.increment_version(grads)
    return grads[0] if len(grads) == 1 else grads[0].as_strided((sum(plan.out_features), width), (width, 1))
