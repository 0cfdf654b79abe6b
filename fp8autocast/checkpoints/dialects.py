"""`quantization_config`, written and read: compressed-tensors, and the `fp8` method for blocks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..kernels.enums import TILE
from ..tensor.encoding import BLOCKWISE, ROWWISE, STATIC
from .layout import CONFIG, CheckpointError

COMPRESSED_TENSORS, FP8_METHOD = "compressed-tensors", "fp8"
_FORMATS = ("float-quantized", "naive-quantized", "mixed-precision", None)
# The weights' strategy, the inputs', and whether the inputs' scales are found as they come.
_STRATEGIES = {
    STATIC: ("tensor", "tensor", False),
    ROWWISE: ("channel", "token", True),
    BLOCKWISE: ("block", "group", True),
}
_SUPPORTED = "load reads E4M3 weights and activations: static per tensor, per row and token, or in blocks of 128"


class Dialect(NamedTuple):
    schemes: tuple[str, ...]  # that its weights may have
    suffix: str  # of a weight's scale. Whatever the name says, scales multiply to dequantise


def dialect_for(scheme: str) -> Dialect:
    """transformers cannot read blocks of experts in compressed-tensors, so blocks are written in the `fp8` method."""
    return Dialect((scheme,), "_scale_inv" if scheme == BLOCKWISE else "_scale")


def _arguments(strategy: str) -> dict[str, Any]:
    return {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy, "dynamic": strategy == "token"}


def _group(scheme: str, targets: Sequence[str]) -> dict[str, Any]:
    weights, inputs, _ = _STRATEGIES[scheme]
    return {"targets": list(targets), "weights": _arguments(weights), "input_activations": _arguments(inputs)}


def quantization_config(
    scheme: str, ignore: Iterable[str], kv_cache: bool, rowwise: Sequence[str] = ()
) -> dict[str, Any]:
    """`rowwise` has patterns for the layers that are row-wise in a static checkpoint."""
    if scheme == BLOCKWISE:
        blocks = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [TILE, TILE]}
        return {"quant_method": FP8_METHOD, **blocks, "modules_to_not_convert": list(ignore)}
    groups = {"group_0": _group(scheme, ["Linear"])} | ({"group_1": _group(ROWWISE, rowwise)} if rowwise else {})
    return {
        "quant_method": COMPRESSED_TENSORS,
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": list(ignore),
        "config_groups": groups,
        "kv_cache_scheme": _arguments("tensor") if kv_cache else None,
    }


def _require(settings: Any, where: str, key: str, *allowed: object) -> None:
    found = settings.get(key) if isinstance(settings, dict) else None
    if found not in allowed:
        raise CheckpointError(f"{where}.{key} is {found!r}; {_SUPPORTED}. Load it with the library that wrote it.")


def _scheme_of_group(group: Any, where: str) -> str:
    _require(group, where, "format", *_FORMATS)
    _require(group, where, "output_activations", None)
    if isinstance(group, dict) and isinstance(group.get("weights"), dict):
        _require(group["weights"], f"{where}.weights", "type", "float")
    for part in ("weights", "input_activations"):
        if not isinstance(group, dict) or not isinstance(group.get(part), dict):
            raise CheckpointError(f"{where} quantises no {part}; {_SUPPORTED}. Load it with the library that wrote it.")
        for key, allowed in (("type", ["float"]), ("num_bits", [8]), ("symmetric", [True, None])):
            _require(group[part], f"{where}.{part}", key, *allowed)
    weights, inputs = group["weights"], group["input_activations"]
    schemes = {strategy: scheme for scheme, (strategy, *_) in _STRATEGIES.items()}
    _require(weights, f"{where}.weights", "strategy", *schemes)
    scheme = schemes[weights["strategy"]]
    _, strategy, dynamic = _STRATEGIES[scheme]
    _require(inputs, f"{where}.input_activations", "strategy", strategy)
    _require(inputs, f"{where}.input_activations", "dynamic", *([True] if dynamic else [False, None]))
    if scheme == BLOCKWISE:
        _require(weights, f"{where}.weights", "block_structure", [TILE, TILE], f"{TILE}x{TILE}")
        _require(inputs, f"{where}.input_activations", "group_size", TILE)
    return scheme


def settings_in(config: dict[str, Any]) -> Any:
    """A model's `quantization_config`, or its language model's."""
    text = config.get("text_config")
    return config.get("quantization_config") or (text.get("quantization_config") if isinstance(text, dict) else None)


def read_dialect(config: dict[str, Any]) -> Dialect:
    settings, where = settings_in(config), "quantization_config"
    if not settings:
        raise CheckpointError(
            f"its {CONFIG} has no {where}, so fp8autocast.export did not write it, nor did another tool that load "
            "knows. Load an unquantised model with its own library, and call quantize_model_fp8."
        )
    _require(settings, where, "quant_method", COMPRESSED_TENSORS, FP8_METHOD)
    if settings["quant_method"] == FP8_METHOD:
        _require(settings, where, "weight_block_size", [TILE, TILE])
        _require(settings, where, "activation_scheme", "dynamic", None)
        _require(settings, where, "fmt", "e4m3", None)
        _require(settings, where, "expert_dtype", "fp8", None)
        return dialect_for(BLOCKWISE)
    _require(settings, where, "format", *_FORMATS)
    _require(settings, where, "transform_config", None, {})
    _require(settings.get("sparsity_config"), f"{where}.sparsity_config", "format", "dense", None)
    if not isinstance(groups := settings.get("config_groups"), dict) or not groups:
        raise CheckpointError(f"{where}.config_groups is {groups!r}; it must say how the weights are quantised.")
    schemes = [_scheme_of_group(group, f"{where}.config_groups.{name}") for name, group in groups.items()]
    return Dialect(tuple(dict.fromkeys(schemes)), "_scale")
