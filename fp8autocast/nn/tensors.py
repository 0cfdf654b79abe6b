"""Tells apart the kinds of tensor that a layer may be given."""

from __future__ import annotations

import torch
from torch import Tensor

from ..torch_private import local_tensor
from ..torch_private.dynamo import run_while_tracing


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
    return local_tensor(tensor) if is_distributed(tensor) else tensor
