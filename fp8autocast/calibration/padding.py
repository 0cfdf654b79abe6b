"""Leaves the positions that an `attention_mask` marks as padding out of the statistics."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from torch import Tensor, nn

from ..functional.loss import IGNORED_LABEL

# In a decoder, these layers read the encoder's tokens.
_READS_THE_ENCODER = re.compile(r"(cross_?att\w*|encoder_attn|EncDecAttention)\.(\w+\.)?(k|v|key|value)(_proj)?$")


def _as_mask(mask: object) -> Tensor | None:
    """True at real tokens. None where all are."""
    return mask != 0 if isinstance(mask, Tensor) and mask.dim() == 2 and mask.any() and not mask.all() else None


class Padding:
    """Follows the masks that the model is called with."""

    def __init__(self, model: nn.Module, hooks: contextlib.ExitStack) -> None:
        self._has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        self._mask: Tensor | None = None
        self._decoder_mask: Tensor | None = None
        hooks.enter_context(model.register_forward_pre_hook(self._note, with_kwargs=True))

    def _note(self, _model: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
        decoder_mask, labels = kwargs.get("decoder_attention_mask"), kwargs.get("labels")
        if decoder_mask is None and isinstance(labels, Tensor):
            decoder_mask = labels != IGNORED_LABEL
        self._mask, self._decoder_mask = _as_mask(kwargs.get("attention_mask")), _as_mask(decoder_mask)

    def mask_for(self, layer: str, x: Tensor) -> Tensor | None:
        """For the leading dimensions of x, if they are the padded batch's: [batch, tokens], or both in one."""
        in_decoder = self._has_encoder and "decoder" in layer.split(".") and not _READS_THE_ENCODER.search(layer)
        mask = self._decoder_mask if in_decoder else self._mask
        if mask is None:
            return None
        if x.dim() > 2 and x.shape[:2] == mask.shape:
            return mask.to(x.device)
        return mask.flatten().to(x.device) if x.dim() == 2 and len(x) == mask.numel() else None

    def removed(self, layer: str, x: Tensor) -> Tensor:
        mask = self.mask_for(layer, x)
        return x if mask is None else x[mask]
