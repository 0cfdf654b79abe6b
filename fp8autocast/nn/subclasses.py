"""A layer's forward when its input or weight is a tensor subclass."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ..errors import InputError


def is_plain(tensor: Tensor) -> bool:
    return not is_traceable_wrapper_subclass(tensor)


def forward(layer: Any, x: Tensor, weight: Tensor) -> Tensor:
    kinds = f"{type(x).__name__} and {type(weight).__name__}"
    raise InputError(f"An FP8 layer cannot multiply {kinds}; pass plain tensors, or skip the layer.")
