"""A weight with a row in its model's table of scales: a linear layer's, or one projection of stacked experts."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch

from ..kernels.cast import ScaleAccess
from ..quantizers.base import LinearQuantizers
from ..runtime.access import scale_access
from ..scaling.meta import FP8TensorMeta
from ..scaling.tables import SharedCast
from ..scaling.weight_cache import invalidate
from ..torch_private.dynamo import never_traced
from .class_swap import Mixin
from .layer_state import LayerState


class ScaledWeight:
    _fp8: LayerState

    @property
    def fp8_meta(self) -> dict[str, FP8TensorMeta]:
        scales = self._fp8.scales
        return {"scaling_fwd": FP8TensorMeta._of(scales, True), "scaling_bwd": FP8TensorMeta._of(scales, False)}

    def _home(self) -> tuple[Any, str]:
        """The module that has the parameter, and its name there."""
        return self, "weight"

    def _enter(
        self, layers: Sequence[Any], device: torch.device, quantizers: LinearQuantizers, training: bool
    ) -> tuple[SharedCast, ScaleAccess | None, ScaleAccess | None]:
        state, scales = self._fp8, self._fp8.scales
        if scales.tables.device != device:  # weights can move without the module being told
            _follow(layers, device)
        cast = scales.alone if len(layers) == 1 or scales.stack is None else scales.stack
        return cast, *scale_access(scales, state.compiled, cast, quantizers, training)

    def _follow_weight(self: Any) -> None:
        _follow((self,), self.weight.device)
        invalidate([cast.cache for cast in self._fp8.scales.casts()])


class ScaledModule(Mixin):
    """Keeps its weights' scales with them when it is moved, loaded or copied."""

    def _scaled(self) -> Collection[Any]:
        """Its ScaledWeights."""
        raise NotImplementedError

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        for layer in self._scaled():
            layer._fp8.scales.require_can_follow(fn(torch.empty(0, device=layer.weight.device)).device)
        result = super()._apply(fn, recurse)
        for layer in self._scaled():
            layer._follow_weight()
        return result

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for key in [prefix + layer._home()[1] for layer in self._scaled()]:
            has_scale = f"{key}_scale" in state_dict or f"{key}_scale_inv" in state_dict
            if has_scale and isinstance(given := state_dict.get(key), torch.Tensor) and given.itemsize == 1:
                errors = kwargs["error_msgs"] if kwargs else args[-1]
                errors.append(
                    f"{key} is {given.dtype} with a scale, which this weight would drop; "
                    "call quantize_model_fp8 first, or open the checkpoint with fp8autocast.load."
                )
                return
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        for layer in self._scaled():
            layer._follow_weight()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for layer in self._scaled():
            layer._fp8.link(layer)


@never_traced
def _follow(layers: Sequence[ScaledWeight], device: torch.device) -> None:
    for layer in layers:
        layer._fp8.scales.follow(device)
        layer._fp8.link(layer)
