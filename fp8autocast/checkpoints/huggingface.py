"""What is special about Hugging Face models: their config, and building one from it. No remote code runs."""

from __future__ import annotations

import json
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..conversion.selection import is_linear, select_layers
from ..errors import FP8Warning
from ..inference.plan import Plan
from ..text import some
from .layout import CONFIG, CheckpointError
from .reader import Checkpoint, read_json

GENERATION_CONFIG = "generation_config.json"
MAX_COMPUTED_BYTES = 1 << 30  # of buffers that a config asks for and no file backs
# Settings by which a config can name code on the hub.
_NAMES_CODE = re.compile(r"auto_map|custom_pipelines|_?(attn|experts)_implementation(_internal)?")
_COUNTS_MODULES = re.compile(r"(.*_)?(layers?|blocks|experts|labels)")
# vLLM looks up stacked experts under the names that they would have as separate linear layers.
_EXPERT_LAYERS = r".*\.experts\.\d+\..*"


def is_pretrained(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def stock_class(model: nn.Module) -> type | None:
    """The model's class in transformers, if it is one of those; wrappers such as FSDP2 subclass it."""
    stock = (kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models."))
    return next((kind for kind in stock if type(model).__name__.endswith(kind.__name__)), None)


def require_expressible(model: Any, plan: Plan) -> None:
    chosen = [one for one in select_layers(model) if one.name in plan.layers]
    transposed = [one.name for one in chosen if not isinstance(one.module, nn.Linear) or hasattr(one.module, "nf")]
    shared = [one.name for one in chosen if len(one.names) > 1]
    for names, what in ((transposed, "Conv1D layers"), (shared, "layers with several names")):
        if names:
            raise CheckpointError(
                f"The compressed-tensors layout cannot express {what}, such as {some(names)}. "
                "Use quantize_model_fp8 on the loaded model instead."
            )
    if getattr(model.base_model, "layers_are_rescaled", False) and model.config.rescale_every:
        raise CheckpointError(
            "This RWKV model has divided its weights for inference, and a loader would divide them again. "
            "Export it row-wise before it has run, or use quantize_model_fp8."
        )
    if (kind := stock_class(model)) is not None:
        _require_names_on_disk(kind, model.config)


def _require_names_on_disk(kind: Any, config: Any) -> None:
    """Engines read the names that `save_pretrained` writes, which for some architectures are not the modules'."""
    from transformers.core_model_loading import revert_weight_conversion

    # A fresh model: a loaded one remembers the names of the very files that it came from.
    model = _on_meta(kind, json.loads(config.to_json_string()))
    state = model.state_dict()
    if renamed := sorted(state.keys() - revert_weight_conversion(model, state).keys()):
        raise CheckpointError(
            f"transformers renames or splits {some(renamed)} on disk, which an export cannot express. "
            "Use quantize_model_fp8 on the loaded model instead."
        )


def _rebuilt_when_quantised(model: nn.Module) -> set[str]:
    """The classes that transformers replaces, with other tensor names, when it loads this layout."""
    from transformers.quantizers import base

    patches = getattr(base, "MODULES_TO_PATCH_FOR_QUANTIZATION", {})
    names = {name for name, patch in patches.items() if "compressed-tensors" in patch["quantization_methods"]}
    return names & {type(module).__name__ for module in model.modules()}


def also_kept(model: nn.Module, plan: Plan) -> dict[str, str]:
    """Routers and stacked experts: no linear layers here, but engines would read their weights as FP8."""
    if rebuilt := _rebuilt_when_quantised(model):
        # Ignored, they would load without an error and keep their random initial values.
        message = f"Only fp8autocast.load can read this export: other loaders expect {some(sorted(rebuilt))} split up."
        warnings.warn(message, FP8Warning, stacklevel=3)
        return {}
    others = {name: one for name, one in model.named_modules() if not (is_linear(one) or isinstance(one, nn.Embedding))}
    names = [name for name, one in others.items() if getattr(one._parameters.get("weight"), "ndim", 0) == 2]
    stacked = any(".experts." in name and one.dim() == 3 for name, one in model.named_parameters())
    if stacked and not any(re.match(_EXPERT_LAYERS, name) for name in plan.layers):
        names.append(f"re:{_EXPERT_LAYERS}")
    return dict.fromkeys(names, "not a linear layer")


def config_of(model: Any) -> dict[str, Any]:
    config = json.loads(model.config.to_json_string())
    if config.get("quantization_config"):
        raise CheckpointError("The model was loaded from a quantised checkpoint; export the unquantised original.")
    name = (stock_class(model) or type(model)).__name__
    return config | {"architectures": [name], "dtype": str(model.dtype).removeprefix("torch.")}


def write_generation_config(model: Any, folder: Path) -> None:
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        (folder / GENERATION_CONFIG).write_text(model.generation_config.to_json_string(), encoding="utf-8")


def _without_code(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _without_code(value) for key, value in settings.items() if not _NAMES_CODE.fullmatch(key)}


def _require_plausible_counts(settings: dict[str, Any], limit: int) -> None:
    for key, value in settings.items():
        if isinstance(value, dict):
            _require_plausible_counts(value, limit)
        elif isinstance(value, int) and value > limit and _COUNTS_MODULES.fullmatch(key):
            raise CheckpointError(f"{CONFIG} declares {key}={value}, far more than its tensors could fill.")


def _with_special_floats(value: Any) -> Any:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    if isinstance(value, list):
        return [_with_special_floats(item) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and value.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])
    return {key: _with_special_floats(item) for key, item in value.items()}


def _on_meta(kind: Any, config: dict[str, Any]) -> Any:
    settings = {key: value for key, value in _without_code(config).items() if key != "quantization_config"}
    try:
        with torch.device("meta"):
            model = kind._from_config(kind.config_class.from_dict(_with_special_floats(settings)))
        model.tie_weights()
    except Exception as error:  # a model's constructor may raise anything on a wrong value
        raise CheckpointError(f"{CONFIG} does not build a {kind.__name__} ({error!r}).") from error
    return model


def build(checkpoint: Checkpoint) -> Any:
    """The architecture that the config names, on the meta device."""
    names = checkpoint.config.get("architectures")
    if not isinstance(names, list) or len(names) != 1 or not isinstance(names[0], str):
        raise CheckpointError("it names no Hugging Face architecture. Build the model, and call load(folder, model).")
    try:
        import transformers
    except ImportError as error:
        raise CheckpointError(f"{names[0]!r} needs transformers; run `pip install 'fp8autocast[hf]'`.") from error
    try:
        kind = getattr(transformers, names[0], None)
        if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
            raise CheckpointError(
                f"transformers {transformers.__version__} has no model {names[0]!r}, and no remote code is run. "
                "Upgrade it, or build the model and call load(folder, model)."
            )
        _require_plausible_counts(checkpoint.config, max(len(checkpoint.specs), 1024))
        model = _on_meta(kind, checkpoint.config)
        if (checkpoint.folder / GENERATION_CONFIG).exists():
            model.generation_config = transformers.GenerationConfig.from_dict(
                read_json(checkpoint.folder / GENERATION_CONFIG)
            )
    except CheckpointError:
        raise
    except Exception as error:  # importing the class, or reading the generation config
        raise CheckpointError(f"its config does not build a {names[0]} ({error!r}).") from error
    return model.eval()


def unsaved_meta_buffers(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.is_meta and name in module._non_persistent_buffers_set:
                yield module, name


def compute_buffers(model: Any) -> None:
    """Fills buffers that no checkpoint holds, such as RoPE's, as `from_pretrained` does. Weights are still meta."""
    places = list(unsaved_meta_buffers(model))
    if (size := sum(getattr(module, name).nbytes for module, name in places)) > MAX_COMPUTED_BYTES:
        raise CheckpointError(f"{CONFIG} asks for {size} bytes of buffers; the limit is {MAX_COMPUTED_BYTES}.")
    for module, name in places:
        like = getattr(module, name)
        setattr(module, name, torch.full_like(like, torch.nan if like.is_floating_point() else 0, device="cpu"))
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
    if unset := [name for module, name in places if getattr(module, name).isnan().any()]:
        raise CheckpointError(
            f"its config gives no value to {some(unset)}. Build the model, and call load(folder, model)."
        )
