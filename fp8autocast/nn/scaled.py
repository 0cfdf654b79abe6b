"""A weight with a row in its model's table of scales: a linear layer's, or one projection of stacked experts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..kernels.cast import ScaleAccess
from ..runtime.access import scale_access
from ..runtime.checkpointing import refuse_foreign_recomputation
from ..scaling.meta import FP8TensorMeta
from ..scaling.tables import SharedCast
from ..scaling.weight_cache import invalidate
from ..torch_private.dynamo import never_traced
from .layer_state import LayerState


class ScaledWeight:
    _fp8: LayerState

    @property
    def fp8_meta(self) -> dict[str, FP8TensorMeta]:
        scales = self._fp8.scales
        return {"scaling_fwd": FP8TensorMeta._of(scales, True), "scaling_bwd": FP8TensorMeta._of(scales, False)}

    def _enter(
        self, layers: Sequence[Any], device: torch.device, training: bool
    ) -> tuple[SharedCast, ScaleAccess | None, ScaleAccess | None]:
        state, scales = self._fp8, self._fp8.scales
        refuse_foreign_recomputation(scales.model)
        if scales.tables.device != device:  # weights can move without the module being told
            _follow(layers, device)
        cast = scales.alone if len(layers) == 1 or scales.stack is None else scales.stack
        return cast, *scale_access(scales, state.compiled, cast, state.quantizers(), training)

    def _follow_weight(self: Any) -> None:
        _follow((self,), self.weight.device)
        invalidate([cast.cache for cast in self._fp8.scales.casts()])


@never_traced
def _follow(layers: Sequence[ScaledWeight], device: torch.device) -> None:
    for layer in layers:
        layer._fp8.scales.follow(device)
        layer._fp8.link(layer)
