"""A converter with `convert` and `post_optimizer_hook`, the interface of torchtitan 0.2 and of its forks."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ..distributed import enable_fp8_all_gather, precompute_fp8_scales_for_fsdp
from ..errors import ConversionError
from ..hardware import EMULATE, is_emulating
from ..recipe import recipe_from_name
from .always import always_fp8
from .titan_common import checked_filters, convert_filtered, scaling_state

__all__ = ["FP8ModelConverter", "register", "scaling_state"]

_GATHER = "enable_fsdp_float8_all_gather"
_PRECOMPUTE = "precompute_float8_dynamic_scale_for_fsdp"
_RECOMPUTE = "force_recompute_fp8_weight_in_bwd"


def _float8_options(job_config: Any) -> Any:
    linear = getattr(getattr(job_config, "quantize", None), "linear", None)
    options = getattr(linear, "float8", None) or getattr(job_config, "float8", None)  # where some forks have them
    if options is None:
        raise ConversionError("job_config has neither quantize.linear.float8 nor float8; pass torchtitan's JobConfig.")
    return options


def _require(holds: bool, option: str, need: str) -> None:
    if not holds:
        raise ConversionError(f"{option}=True cannot take effect without {need}; change that, or turn the option off.")


class FP8ModelConverter:
    """Reads torchtitan's own float8 options. Without a `recipe_name` it uses delayed scaling."""

    def __init__(self, job_config: Any, parallel_dims: Any) -> None:
        options = _float8_options(job_config)
        name = getattr(options, "recipe_name", None) or "delayed"
        self._recipe, self._filters = recipe_from_name(name), checked_filters(getattr(options, "filter_fqns", []))
        self._gather, self._precompute = (bool(getattr(options, option, False)) for option in (_GATHER, _PRECOMPUTE))
        # Releases that dropped the option always recompute.
        self._recompute = bool(getattr(options, _RECOMPUTE, True))
        if self._gather:
            per_tensor = self._recipe.quantizers.weight.per_tensor
            _require(per_tensor, _GATHER, f"one scale per tensor, which recipe_name={name!r} does not have")
            _require(parallel_dims.dp_shard_enabled, _GATHER, "a data_parallel_shard_degree above 1")
        for option in (_PRECOMPUTE, _RECOMPUTE):
            _require(self._gather or not getattr(options, option, False), option, _GATHER)
        if getattr(options, "emulate", False) and torch.cuda.is_available():
            _require(is_emulating(), "emulate", f"{EMULATE}=1 in the environment")

    def convert(self, model: nn.Module) -> None:
        convert_filtered(model, self._filters)
        always_fp8(model, self._recipe)
        if self._gather:
            enable_fp8_all_gather(model, recompute_weight=self._recompute)

    def post_optimizer_hook(self, model: nn.Module | list[nn.Module]) -> None:
        if self._precompute:
            precompute_fp8_scales_for_fsdp(model)


def register(name: str = "fp8autocast") -> None:
    """Makes `--model.converters NAME` find the converter."""
    try:
        from torchtitan.protocols.model_converter import register_model_converter
    except ModuleNotFoundError as error:
        raise ConversionError(
            f"This needs torchtitan 0.2 or earlier ({error}); with 0.3, use fp8autocast.integrations.torchtitan."
        ) from error
    register_model_converter(FP8ModelConverter, name)
