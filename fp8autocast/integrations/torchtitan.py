"""The converter and the checkpoint manager for torchtitan 0.4 and 0.3."""

from __future__ import annotations

import dataclasses
import importlib.util
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torchtitan.components.checkpointer.dcp import CheckpointManager

from ..errors import ConversionError
from ..recipe import recipe_from_name
from .always import always_fp8
from .titan_common import checked_filters, scaling_state

if importlib.util.find_spec("torchtitan.config.transform"):  # from 0.4
    from torchtitan.config.transform.quantization import QuantizationConverter

    from .titan_layers import convert_filtered

    _STATES = "extra_states"
else:
    from torchtitan.components.quantization import QuantizationConverter

    from .titan_common import convert_filtered

    _STATES = "states"

__all__ = ["FP8CheckpointManager", "FP8Converter"]

_DIST_GEMM = "torchtitan.models.common.dist_gemm"  # in 0.3


class FP8Converter(QuantizationConverter):
    """Makes a model's config build a model that runs in FP8."""

    @dataclass(kw_only=True, slots=True)
    class Config(QuantizationConverter.Config):
        recipe_name: str = "delayed"
        """A name that `fp8autocast.recipe_from_name` takes."""

        filter_fqns: list[str] = field(default_factory=list)
        """A layer whose name contains one of these stays in high precision."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._recipe, self._filters = recipe_from_name(config.recipe_name), checked_filters(config.filter_fqns)

    def _finish(self, model: nn.Module) -> nn.Module:
        if any(kind.__module__ == _DIST_GEMM for module in model.modules() for kind in type(module).__mro__):
            raise ConversionError('tp_gemm_backend="dist_gemm" multiplies weights without their layers; use "default".')
        convert_filtered(model, self._filters)
        return always_fp8(model, self._recipe)

    def convert(self, model_config: Any) -> Any:
        # The root is replaced, and not each Linear: one update for all layers, and the block, need the whole model.
        base, finish = type(model_config), self._finish

        def build(config: Any, **kwargs: Any) -> nn.Module:
            return finish(base.build(config, **kwargs))

        converted = type(f"FP8{base.__name__}", (base,), {"build": build, "__slots__": ()})
        return converted(
            **{field.name: getattr(model_config, field.name) for field in dataclasses.fields(base) if field.init}
        )


class FP8CheckpointManager(CheckpointManager):
    """torchtitan's manager, with the scaling state under the key "fp8"."""

    @dataclass(kw_only=True, slots=True)
    class Config(CheckpointManager.Config):
        pass

    def __init__(self, config: Config, *, model_parts: list[nn.Module], **others: Any) -> None:
        others[_STATES] = others[_STATES] | {"fp8": scaling_state(model_parts)}
        super().__init__(config, model_parts=model_parts, **others)
