"""The models of transformers and diffusers: their config, and building one from it. No remote code runs."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..nn.class_swap import Mixin
from ..nn.layers import is_pretrained
from ..text import library, some
from .layout import CONFIG, CheckpointError, is_wide_float
from .shards import NAMED_WEIGHTS, read_json

GENERATION_CONFIG = "generation_config.json"
MAX_COMPUTED_BYTES = 1 << 30  # of buffers that a config asks for and no file backs
# Settings by which a config can name code on the hub, or make its library quantise.
_NOT_FOLLOWED = re.compile(r"quantization_config|auto_map|custom_pipelines|_?(attn|experts)_implementation(_internal)?")
_COUNTS_MODULES = re.compile(r"(.*_)?(layers?|blocks|experts|labels)")
_COUNTS_MTP_LAYERS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules"
# What older checkpoints hold, and models now compute.
_OBSOLETE = re.compile(r"rotary_emb\.inv_freq|(^|\.)position_ids$")


def is_diffusers(model: nn.Module) -> bool:
    modeling = sys.modules.get("diffusers.models.modeling_utils")
    return modeling is not None and isinstance(model, modeling.ModelMixin)


def own_class(model: nn.Module) -> type:
    """Without the subclasses that FSDP2 and this package make."""
    wrappers = Mixin, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", Mixin)
    classes = (kind for kind in type(model).__mro__ if not issubclass(kind, wrappers))
    return next(kind for kind in classes if issubclass(kind, nn.Module))


def stock_class(model: nn.Module) -> type | None:
    """The model's class, if it is one of its library's."""
    is_stock = own_class(model).__module__.startswith(("transformers.models.", "diffusers.models."))
    return own_class(model) if is_stock and (is_pretrained(model) or is_diffusers(model)) else None


def is_obsolete(name: str) -> bool:
    return bool(_OBSOLETE.search(name))


def ignores(model: nn.Module, name: str) -> bool:
    """Whether `from_pretrained` passes over a stored tensor of this name in silence."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, name) for pattern in patterns) or (is_pretrained(model) and is_obsolete(name))


def predicts_more_tokens(config: dict[str, Any], name: str) -> bool:
    """Whether a tensor belongs to the layers for multi-token prediction that the config declares after the last."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    depth, count = text.get("num_hidden_layers"), next((text[key] for key in _COUNTS_MTP_LAYERS if text.get(key)), 0)
    if not (count and isinstance(count, int) and isinstance(depth, int)):
        return False
    layer = re.search(r"(?:^|\.)layers\.(\d+)\.", name)
    return bool(re.search(r"(^|\.)mtp[._]", name) or (layer and depth <= int(layer[1]) < depth + count))


def dtype_for(model: nn.Module, name: str, declared: torch.dtype, stored: torch.dtype) -> torch.dtype:
    """The type of a tensor in a model built from a config: the config's, except where the model wants more bits."""
    lists = [
        getattr(model, attribute, None) or () for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
    ]
    exempt = stored == torch.float32 and any(part in name for names in lists for part in names)
    return stored if exempt or not is_wide_float(stored) else declared


def config_of(model: Any) -> dict[str, Any]:
    """Empty for a model of neither library."""
    if not (is_pretrained(model) or is_diffusers(model)):
        return {}
    config = json.loads((model.config if is_pretrained(model) else model).to_json_string())
    if config.get("quantization_config"):
        raise CheckpointError(
            "Another library loaded this model from a quantised checkpoint; "
            "export the unquantised original, or open the checkpoint with fp8autocast.load."
        )
    name = own_class(model).__name__
    config.pop(NAMED_WEIGHTS, None)
    if is_diffusers(model):
        return config | {"_class_name": name}
    return config | {"architectures": [name], "dtype": str(model.dtype).removeprefix("torch.")}


def write_beside(model: Any, config: dict[str, Any], folder: Path) -> None:
    """What `save_pretrained` writes besides the weights and the config. The config is told of any code."""
    if not is_pretrained(model):
        return
    from transformers.dynamic_module_utils import custom_object_save

    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        (folder / GENERATION_CONFIG).write_text(model.generation_config.to_json_string(), encoding="utf-8")
    for holder in (model, model.config):
        if holder._auto_class is not None and stock_class(model) is None:
            custom_object_save(holder, folder, config)


def drop_absent_code(config: dict[str, Any], folder: Path) -> None:
    """A loader that trusts the config would look for every file that it names. "repo--file.Class" lies elsewhere."""
    if isinstance(named := config.pop("auto_map", None), dict):
        files = {key: str(value).rpartition(".")[0] for key, value in named.items()}
        present = {key: named[key] for key, file in files.items() if "--" in file or (folder / f"{file}.py").exists()}
        config |= {"auto_map": present} if present else {}


def _without_code(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _without_code(value) for key, value in settings.items() if not _NOT_FOLLOWED.fullmatch(key)}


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


def _class_in(package: Any, name: str, base: str) -> Any:
    kind = getattr(package, name, None)
    if not (isinstance(kind, type) and issubclass(kind, getattr(package, base))):
        raise CheckpointError(
            f"{package.__name__} {package.__version__} has no model {name!r}, and no remote code is run. "
            "Upgrade it, or build the model and call load(folder, model)."
        )
    return kind


def _build_pretrained(name: str, settings: dict[str, Any], dtype: torch.dtype, folder: Path | None) -> Any:
    transformers = library("transformers", repr(name), CheckpointError)
    kind = _class_in(transformers, name, "PreTrainedModel")
    config = kind.config_class.from_dict(_with_special_floats(settings))
    with torch.device("meta"):
        model = kind._from_config(config, dtype=config.dtype or dtype)
    model.tie_weights()
    if folder is not None and (folder / GENERATION_CONFIG).exists():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(folder / GENERATION_CONFIG))
    return model


def _build_diffusers(name: str, settings: dict[str, Any], dtype: torch.dtype) -> Any:
    kind = _class_in(library("diffusers", repr(name), CheckpointError), name, "ModelMixin")
    # Only their constructors compute these models' buffers, such as RoPE's.
    with (
        library("accelerate", repr(name), CheckpointError).init_empty_weights(include_buffers=False),
        torch.random.fork_rng(devices=[]),
    ):
        model = kind.from_config(settings)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
    return model


def with_architecture(config: dict[str, Any]) -> dict[str, Any]:
    """Older configs name no class, or one that has since been renamed. Theirs is the family's causal model."""
    if "_class_name" in config or "auto_map" in config or not isinstance(config.get("model_type"), str):
        return config
    transformers = library("transformers", repr(config["model_type"]), CheckpointError)
    names = config.get("architectures")
    if isinstance(names, list) and names and hasattr(transformers, str(names[0])):
        return config
    causal = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config["model_type"])
    return config | {"architectures": [causal]} if causal else config


def build(config: dict[str, Any], tensors: int, dtype: torch.dtype, folder: Path | None = None) -> Any:
    """The architecture that the config names, with its weights on the meta device.

    `tensors` is how many there are to fill it. `dtype` serves where the config names none.
    """
    match config:
        case {"architectures": [str(name)]} | {"_class_name": str(name)}:
            settings = _without_code(config)
        case _:
            raise CheckpointError(
                "it names no Hugging Face architecture. Build the model, and call load(folder, model)."
            )
    _require_plausible_counts(settings, max(tensors, 1024))
    try:
        if name == config.get("_class_name"):
            return _build_diffusers(name, settings, dtype).eval()
        model = _build_pretrained(name, settings, dtype, folder).eval()
    except CheckpointError:
        raise
    except Exception as error:  # a model's constructor may raise anything on a wrong value
        raise CheckpointError(f"{CONFIG} does not build a {name} ({error!r}).") from error
    if "auto_map" in config and config.get("model_type") != model.config_class.model_type:
        raise CheckpointError(
            f"its model type {config.get('model_type')!r} has code of its own, and no remote code is run. "
            "Build the model, and call load(folder, model) or export."
        )
    return model


def unsaved_meta_buffers(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.is_meta and name in module._non_persistent_buffers_set:
                yield module, name


def compute_buffers(model: Any) -> None:
    """Fills buffers that no checkpoint holds, such as RoPE's, as `from_pretrained` does. Weights are still meta."""
    places = list(unsaved_meta_buffers(model))
    if not places:
        return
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
