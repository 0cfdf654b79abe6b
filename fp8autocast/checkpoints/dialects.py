"""`quantization_config`: as `export` writes it, and in the dialects that `load` reads."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from ..kernels.enums import TILE
from ..tensor.encoding import BLOCKWISE, ROWWISE, STATIC
from .layout import CONFIG, CheckpointError, scale_name

COMPRESSED_TENSORS, FP8_METHOD = "compressed-tensors", "fp8"
COMFYUI = "scaled_fp8"  # it has no config, and marks its files with a tensor of this name
_DYNAMIC = "dynamic", None
_FORMATS = ("float-quantized", "naive-quantized", "mixed-precision", None)
# The weights' strategy, the inputs', and whether the inputs' scales are found as they come.
_STRATEGIES = {
    STATIC: ("tensor", "tensor", False),
    ROWWISE: ("channel", "token", True),
    BLOCKWISE: ("block", "group", True),
}
_SUPPORTED = "load reads E4M3 weights and activations: static per tensor, per row and token, or in blocks of 128"


class Dialect(NamedTuple):
    """One tool's way of writing FP8. Whatever their names say, scales multiply to dequantise."""

    settings: dict[str, tuple[Any, ...]]  # the values that it allows in `quantization_config`, the most telling first
    schemes: tuple[str, ...]  # that its weights may have; empty if `config_groups` says
    weight_scale: str = "weight_scale"
    input_scale: str = "input_scale"

    def scale_names(self, weight: str) -> tuple[str, str]:
        """Of the weight's scale and of its input's."""
        return scale_name(weight, self.weight_scale), scale_name(weight, self.input_scale)


_E4M3 = {"fmt": ("e4m3", "float8_e4m3fn", None), "expert_dtype": ("fp8", None)}
_FP8_BLOCKS = {
    "quant_method": (FP8_METHOD,),
    "weight_block_size": ([TILE, TILE],),
    "activation_scheme": _DYNAMIC,
} | _E4M3
_FP8_STATIC = {"quant_method": (FP8_METHOD,), "weight_block_size": (None,), "activation_scheme": ("static",)} | _E4M3
_FP8_DYNAMIC = _FP8_STATIC | {"activation_scheme": _DYNAMIC}
_COMPRESSED: dict[str, Any] = {
    "quant_method": (COMPRESSED_TENSORS,),
    "format": _FORMATS,
    "transform_config": (None, {}),
}
_MODELOPT = {"quant_method": ("modelopt", None)}
_COMPRESSED_DIALECT = Dialect(_COMPRESSED, ())
_BLOCKS_DIALECT = Dialect(_FP8_BLOCKS, (BLOCKWISE,), "weight_scale_inv")  # DeepSeek, Qwen, MiniMax
DIALECTS = (
    _COMPRESSED_DIALECT,
    _BLOCKS_DIALECT,
    Dialect(_FP8_STATIC, (STATIC,), "weight_scale_inv", "activation_scale"),  # Mistral
    Dialect(_FP8_STATIC, (STATIC,)),  # vLLM
    Dialect(_FP8_DYNAMIC, (ROWWISE,), "weight_scale_inv"),
    Dialect(_FP8_DYNAMIC, (ROWWISE,)),
    Dialect({"quant_method": ("fbgemm_fp8",)}, (ROWWISE,)),
    Dialect(_MODELOPT | {"quant_algo": ("FP8",)}, (STATIC,)),
    Dialect(_MODELOPT | {"quant_algo": ("FP8_PER_CHANNEL_PER_TOKEN",)}, (ROWWISE,)),
    Dialect({"quant_method": (COMFYUI,)}, (ROWWISE,), "scale_weight", "scale_input"),
)


def dialect_for(scheme: str) -> Dialect:
    """transformers cannot read blocks of experts in compressed-tensors, so blocks are written in the `fp8` method."""
    return _BLOCKS_DIALECT if scheme == BLOCKWISE else _COMPRESSED_DIALECT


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


def _schemes_of_groups(settings: dict[str, Any], where: str) -> tuple[str, ...]:
    _require(settings.get("sparsity_config"), f"{where}.sparsity_config", "format", "dense", None)
    if not isinstance(groups := settings.get("config_groups"), dict) or not groups:
        raise CheckpointError(f"{where}.config_groups is {groups!r}; it must say how the weights are quantised.")
    return tuple({_scheme_of_group(group, f"{where}.config_groups.{name}"): 0 for name, group in groups.items()})


def matching_dialects(settings: Any) -> list[Dialect]:
    """Raises for the first setting that the nearest dialect does not allow."""
    where = "quantization_config"
    if not settings or not isinstance(settings, dict):
        raise CheckpointError(
            f"its {CONFIG} has no {where}, so fp8autocast.export did not write it, nor did another tool that load "
            "knows. Load an unquantised model with its own library, and call quantize_model_fp8."
        )

    def agreement(dialect: Dialect) -> list[bool]:
        return [settings.get(key) in allowed for key, allowed in dialect.settings.items()]

    if not (found := [dialect for dialect in DIALECTS if all(agreement(dialect))]):
        for key, allowed in max(DIALECTS, key=agreement).settings.items():
            _require(settings, where, key, *allowed)
    return [dialect._replace(schemes=dialect.schemes or _schemes_of_groups(settings, where)) for dialect in found]


def most_fitting(dialects: Sequence[Dialect], names: Collection[str]) -> Dialect:
    """Some differ only in the names of their scales."""
    return max(
        dialects, key=lambda dialect: sum(scale in names for name in names for scale in dialect.scale_names(name))
    )
