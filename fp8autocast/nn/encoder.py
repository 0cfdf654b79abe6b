"""Keeps nn.TransformerEncoderLayer, inside a block, off the fast path that never calls its layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..state import local
from .adoption import adopt
from .linear import FP8Layer


def _in_block() -> bool:
    return local.level.enabled or local.level.calibrating


class CallsItsLayers(nn.Module):
    _fp8_activation: int

    @property
    def activation_relu_or_gelu(self) -> int:
        """Torch takes the fast path only if this is not zero."""
        return 0 if _in_block() else self._fp8_activation

    @activation_relu_or_gelu.setter
    def activation_relu_or_gelu(self, value: int) -> None:
        self._fp8_activation = value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not (_in_block() and args and isinstance(args[0], Tensor) and args[0].is_nested):
            return super().forward(*args, **kwargs)
        # nn.TransformerEncoder has turned its padding mask into a nested tensor, which only the fast path takes.
        lengths, padded = [len(row) for row in args[0].unbind()], args[0].to_padded_tensor(0.0)
        padding = (torch.arange(padded.shape[1]) >= torch.tensor(lengths)[:, None]).to(padded.device)
        y = super().forward(padded, *args[1:], **kwargs | {"src_key_padding_mask": padding})
        return torch.nested.as_nested_tensor([row[:length] for row, length in zip(y, lengths, strict=True)])


def close_fast_paths(model: nn.Module) -> None:
    for module in model.modules():
        is_new = isinstance(module, nn.TransformerEncoderLayer) and not isinstance(module, CallsItsLayers)
        if is_new and any(isinstance(child, FP8Layer) for child in module.children()):
            module.__dict__["_fp8_activation"] = getattr(module, "activation_relu_or_gelu", 0)
            adopt(module, CallsItsLayers)
