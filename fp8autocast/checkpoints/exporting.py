"""`export`."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..calibration.kv_cache import attention_layers
from ..conversion.selection import select_layers
from ..files import PathLike
from ..inference.encoding import STATIC, stored_scale
from ..inference.plan import CalibrationError, Plan, make_plan, unwrapped
from ..inference.quantize import LayerCount, report
from ..kernels.enums import Role
from ..nn.layers import fp8_layers
from ..nn.tensors import is_plain
from . import huggingface, layout
from .folder import appearing_whole, require_vacant
from .layout import CheckpointError, Spec
from .reader import Checkpoint, require_safetensors
from .shards import Entry, write_json, write_shards


def _cache_scales(model: nn.Module) -> dict[str, Tensor]:
    scales, layers = {}, fp8_layers(model)
    for prefix in attention_layers(model):
        for kind in "kv":
            layer = layers.get(f"{prefix}{kind}_proj")
            amaxes = None if layer is None else layer.fp8_meta["scaling_fwd"].to_numpy()["calibration_amax"]
            # Training since then has cleared the input's.
            if amaxes is None or not (amaxes[Role.INPUT] > 0 and amaxes[Role.OUTPUT] > 0):
                raise CalibrationError(
                    f"There are no KV-cache statistics for '{prefix}{kind}_proj'; "
                    "run fp8autocast.calibrate(model, batches, kv_cache=True), with that layer converted."
                )
            scales[f"{prefix}{kind}_scale"] = stored_scale(float(amaxes[Role.OUTPUT]), torch.device("cpu"))
    return scales


def _require_storable(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or not is_plain(tensor) or tensor.layout != torch.strided:
        raise CheckpointError(f"{name!r} is not a whole, dense tensor in memory; load or gather the weights first.")
    # Buffers may hold an infinity on purpose, as masks do.
    is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and tensor.itemsize > 1
    if is_weight and tensor.numel() and not torch.stack(torch.aminmax(tensor.detach())).isfinite().all():
        raise CheckpointError(f"The weight {name!r} is not finite; start from sound weights.")


def _entries(model: nn.Module, plan: Plan, scheme: str, extra: dict[str, Tensor]) -> list[Entry]:
    plain = {next(iter(tied.places)): tied.tensor for tied in layout.plain_tensors(model, plan.layers.values())} | extra
    for name, tensor in plain.items():
        _require_storable(name, tensor)
    entries = [Entry({name: Spec.of(tensor)}, functools.partial(list, [tensor])) for name, tensor in plain.items()]
    for name, layer in plan.layers.items():
        entries.append(Entry(layout.layer_specs(name, layer, scheme), functools.partial(plan.encode, name)))
    return entries


def _kept_under_every_name(model: nn.Module, plan: Plan) -> dict[str, str]:
    return {name: plan.kept[one.name] for one in select_layers(model) if one.name in plan.kept for name in one.names}


def _plan_export(model: nn.Module, scheme: str, skip: str | Iterable[str]) -> Plan:
    if any("lora_" in name for name, _ in model.named_modules()) and hasattr(model, "peft_config"):
        raise CheckpointError("The layout cannot express LoRA adapters; export model.merge_and_unload() instead.")
    plan = make_plan(model, scheme, skip, for_engines=huggingface.is_pretrained(model))
    if not plan.layers:
        why = "".join(f" {name!r}: {reason}." for name, reason in list(plan.kept.items())[:3])
        raise CheckpointError(f"The model has no linear layer that can go to FP8, so there is nothing to export.{why}")
    if huggingface.is_pretrained(model):
        huggingface.require_expressible(model, plan)
    return plan


def _validate(folder: Path, model: nn.Module) -> None:
    """Reads everything back, and pairs it with the model that a loader would build."""
    try:
        checkpoint = Checkpoint(folder)
        if huggingface.stock_class(model) is not None:
            model = huggingface.build(checkpoint)
        checkpoint.match(model)
    except CheckpointError as error:
        raise CheckpointError(f"Nothing was written, because the export would not load: {error}") from None


def export(
    model: nn.Module,
    folder: PathLike,
    scheme: str = STATIC,
    *,
    skip: str | Iterable[str] = (),
    kv_cache: bool = False,
    tokenizer: Any = None,
    max_shard_bytes: int = 5_000_000_000,
) -> LayerCount:
    """Writes an FP8 checkpoint in the compressed-tensors layout to a new or empty folder. The model is unchanged.

    "static" needs `calibrate` or FP8 training first; "rowwise" needs nothing. `kv_cache` adds the scales that
    `calibrate(kv_cache=True)` measured. The folder appears whole and checked, or not at all. `skip` and the result
    are as for `quantize_model_fp8`.
    """
    require_safetensors()
    if isinstance(max_shard_bytes, bool) or not isinstance(max_shard_bytes, int) or max_shard_bytes < 1:
        raise CheckpointError(f"max_shard_bytes={max_shard_bytes!r} is not valid; pass a positive integer.")
    if tokenizer is not None and not callable(getattr(tokenizer, "save_pretrained", None)):
        raise CheckpointError(f"tokenizer is a {type(tokenizer).__name__}; pass an object with save_pretrained.")
    target, model = require_vacant(folder), unwrapped(model)
    plan = _plan_export(model, scheme, skip)
    kept, cache_scales = _kept_under_every_name(model, plan), _cache_scales(model) if kv_cache else {}
    entries = _entries(model, plan, scheme, cache_scales)
    config: dict[str, Any] = {}
    if huggingface.is_pretrained(model):
        config = huggingface.config_of(model)
        kept |= huggingface.also_kept(model, plan)
    config["quantization_config"] = layout.quantization_config(scheme, kept, bool(cache_scales))
    with appearing_whole(target) as staging:
        if tokenizer is not None:
            tokenizer.save_pretrained(str(staging))
        if huggingface.is_pretrained(model):
            huggingface.write_generation_config(model, staging)
        write_json(staging / layout.CONFIG, config)
        manifest = {
            "format_version": layout.FORMAT_VERSION,
            "scheme": scheme,
            "layers": list(plan.layers),
            "kept": kept,
            "cache_scales": list(cache_scales),
            "fuse": plan.fusions is not None,
            "config_checksum": layout.config_checksum(config),
            "checksums": write_shards(staging, entries, max_shard_bytes),
        }
        write_json(staging / layout.MANIFEST, manifest)
        _validate(staging, model)
    return report(len(plan.layers), plan.kept)
