"""What a tensor carries from the module that made it to the FP8 layers that read it.

The tensor itself is always real, so any other reader gets the right values. A layer that finds no valid Origin
casts the tensor on its own.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..functional.quantize import Source
from ..state import local
from ..torch_private import traced_version, version


def _stamp(tensor: Tensor, norm: Source | None) -> Any:
    """Changes if the tensor or the norm's input does, or if a checkpoint begins: recomputation gets no Origin."""
    if torch.compiler.is_dynamo_compiling():
        return traced_version(tensor) + ("" if norm is None else traced_version(norm.inputs[0]))
    return local.scope, version(tensor), None if norm is None else version(norm.inputs[0])


class Origin:
    def __init__(self, tensor: Tensor, norm: Source | None, siblings: tuple[Any, ...] = ()) -> None:
        self.stamp = _stamp(tensor, norm)
        self.norm = norm  # computes the tensor from a norm's input
        self.siblings = siblings  # layers that will all read the tensor
        self.outputs: list[Tensor | None] = []  # theirs, from the first one's call until each collects its own
        self.settings: Any = None  # under which those were computed

    def __reduce__(self) -> Any:
        # A saved or copied tensor has no origin.
        return set, ()


def attach(tensor: Tensor, norm: Source | None, siblings: tuple[Any, ...] = ()) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        tensor = tensor.view_as(tensor)  # under a checkpoint, Dynamo will not annotate an autograd function's output
    elif tensor.is_inference() or (norm is not None and norm.inputs[0].is_inference()):
        return tensor  # a change in place would go unnoticed
    tensor._fp8_origin = Origin(tensor, norm, siblings)  # type: ignore[attr-defined]
    return tensor


def origin_of(tensor: Tensor) -> Origin | None:
    origin = getattr(tensor, "_fp8_origin", None)
    if not isinstance(origin, Origin):
        return None
    if torch.compiler.is_dynamo_compiling() and not isinstance(origin.stamp, str):
        return None
    return origin if origin.stamp == _stamp(tensor, origin.norm) else None


def norm_source(tensor: Tensor) -> Source | None:
    origin = origin_of(tensor)
    return None if origin is None else origin.norm
