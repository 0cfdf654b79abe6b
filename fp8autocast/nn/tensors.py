"""Tells apart the kinds of tensor that a layer may be given."""

from __future__ import annotations

import torch
from torch import Tensor

from ..torch_private import run_while_tracing

_REHEARSAL_RANK = 7


@run_while_tracing  # Dynamo's own hasattr is wrong for a subclass's instance, and in torch 2.11 refuses its type
def _has(kind: type, name: str) -> bool:
    return hasattr(kind, name)


def is_plain(tensor: Tensor) -> bool:
    """A collective's pending result counts, since it waits for itself in the first op that reads it."""
    kind = type(tensor)
    if kind is Tensor or kind is torch.nn.Parameter:
        return True
    return not _has(kind, "__tensor_flatten__") or _has(kind, "trigger_wait")


def is_distributed(tensor: Tensor) -> bool:
    return not is_plain(tensor) and _has(type(tensor), "redistribute")


def local_part(tensor: Tensor) -> Tensor:
    """To look at, not to differentiate."""
    return tensor._local_tensor if is_distributed(tensor) else tensor  # type: ignore[attr-defined]


def without_tokens(like: Tensor, width: int) -> Tensor:
    """An input on which Dynamo rehearses a fused module's own forward. FP8 layers know it, and do nothing."""
    return torch.empty((*[0] * (_REHEARSAL_RANK - 1), width), dtype=like.dtype, device=like.device)


def is_rehearsal(x: object) -> bool:
    return isinstance(x, Tensor) and x.dim() == _REHEARSAL_RANK and all([size == 0 for size in x.shape[:-1]])
