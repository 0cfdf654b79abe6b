"""Keeps nn.TransformerEncoderLayer off the fast path that never calls its layers, whenever those run in FP8."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..frames import local
from .base import LinearLayer
from .class_swap import Mixin, mix_in
from .linear import is_frozen


class CallsItsLayers(Mixin):
    def _runs_in_fp8(self) -> bool:
        in_block = local.frame.enabled or local.frame.calibrating
        return in_block or any([is_frozen(child) for child in self.children()])

    @property
    def activation_relu_or_gelu(self) -> int:
        """Torch takes the fast path only if this is not zero."""
        return 0 if self._runs_in_fp8() else vars(self).get("activation_relu_or_gelu", 0)

    @activation_relu_or_gelu.setter
    def activation_relu_or_gelu(self, value: int) -> None:
        vars(self)["activation_relu_or_gelu"] = value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not (args and isinstance(args[0], Tensor) and args[0].is_nested and self._runs_in_fp8()):
            return super().forward(*args, **kwargs)
        # nn.TransformerEncoder has turned its padding mask into a nested tensor, which only the fast path takes.
        lengths, padded = [len(row) for row in args[0].unbind()], args[0].to_padded_tensor(0.0)
        padding = (torch.arange(padded.shape[1]) >= torch.tensor(lengths)[:, None]).to(padded.device)
        y = super().forward(padded, *args[1:], **kwargs | {"src_key_padding_mask": padding})
        return torch.nested.as_nested_tensor([row[:length] for row, length in zip(y, lengths, strict=True)])


def close_fast_paths(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and any(
            isinstance(child, LinearLayer) for child in module.children()
        ):
            mix_in(module, CallsItsLayers)
