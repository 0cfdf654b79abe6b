"""`export` and `export_tensors`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..calibration.kv_cache import attention_layers
from ..conversion.selection import FilterFn, is_linear
from ..errors import FP8Warning
from ..files import PathLike
from ..inference.choice import choose
from ..inference.frozen import FrozenModule
from ..inference.plan import CalibrationError, check_scheme, make_plan, require_current_statistics, should_fuse
from ..inference.quantize import LayerCount
from ..inference.staleness import why_stale
from ..kernels.enums import Role
from ..nn.layers import fp8_layers, scaled_weights
from ..nn.tensors import is_plain
from ..tensor.decoded import Decoded
from ..tensor.encoding import BLOCKWISE, ROWWISE, STATIC, Encoded, stored_scale
from . import huggingface
from .adapters import Merged
from .contents import Contents
from .embedders import body_of, write_around
from .folder import require_vacant
from .layout import CheckpointError
from .links import LastLink, Link, Tensors
from .rows import Rows
from .shards import require_safetensors
from .writing import entries_of, write

MAX_SHARD_BYTES = 5_000_000_000


def cache_scales(contents: Contents, merged: Merged) -> dict[str, Tensor]:
    if contents.scheme == BLOCKWISE:
        raise CheckpointError("The layout for blocks has no KV-cache scales; drop kv_cache, or pass scheme='rowwise'.")
    require_current_statistics(contents.model, merged.values, merged.adapters())
    scales, layers = {}, fp8_layers(contents.model)
    for prefix in attention_layers(contents.model):
        # The attention layer's name on disk.
        on_disk = contents.on_disk(f"{prefix}k_proj.weight")[0].removesuffix("weight").rstrip(".").rpartition(".")[0]
        for kind in "kv":
            layer = layers.get(f"{prefix}{kind}_proj")
            amaxes = None if layer is None else layer.fp8_meta["scaling_fwd"].to_numpy()["calibration_amax"]
            # Training since then has cleared the input's calibrated amax.
            if amaxes is None or not (amaxes[Role.INPUT] > 0 and amaxes[Role.OUTPUT] > 0):
                raise CalibrationError(
                    f"There are no KV-cache statistics for '{prefix}{kind}_proj'; "
                    "run fp8autocast.calibrate(model, batches, kv_cache=True), with that layer converted."
                )
            scale = stored_scale(float(amaxes[Role.OUTPUT]), torch.device("cpu"))
            scales[f"{on_disk}.{kind}_scale".lstrip(".")] = scale
    return scales


def _require_storable(name: str, tensor: Tensor) -> None:
    is_whole = is_plain(tensor) or isinstance(tensor, Decoded)
    if tensor.is_meta or not is_whole or tensor.layout != torch.strided:
        raise CheckpointError(f"{name!r} is not a whole, dense tensor in memory; load or gather the weights first.")
    # Buffers may hold an infinity on purpose, as masks do.
    is_weight = type(tensor) is nn.Parameter and tensor.is_floating_point() and tensor.itemsize > 1
    if is_weight and tensor.numel() and not torch.stack(torch.aminmax(tensor.detach())).isfinite().all():
        raise CheckpointError(f"The weight {name!r} is not finite; start from sound weights.")


class ModelWeights:
    """From a model in memory. With `as_in_training`, weights are rounded and scaled as its FP8 layers do it."""

    def __init__(self, contents: Contents, merged: Merged, as_in_training: bool = False) -> None:
        trained = scaled_weights(contents.model).values() if as_in_training else ()
        roundings = {layer._home(): layer._fp8.scales.model.roundings.get(layer._fp8.scales.row) for layer in trained}

        def values(module: nn.Module, name: str) -> Tensor:
            weight, dtype = merged.values(module, name), roundings.get((module, name))
            return weight.to(dtype) if dtype and weight.dtype == torch.float32 else weight

        fuse = None if contents.scheme == STATIC else False  # only static scales depend on it, and tracing takes time
        self._contents, self._merged = contents, merged
        self._plan = make_plan(contents.model, contents.scheme, contents.choice, fuse, values, not as_in_training)
        self._converted, self._gathered = LastLink(self._convert), LastLink(self._gather)
        for name in [name for link in contents.links for name in link.sources]:
            if name not in contents.owners or isinstance(contents.places[name].tensor, Decoded):
                _require_storable(name, contents.places[name].tensor)

    def _values(self, name: str) -> Tensor:
        """Adapters on one of two tied modules change both, as they do when PEFT merges them."""
        places = self._contents.places[name].places
        return self._merged.values(
            *next((place for place in places.values() if self._merged.is_adapted(place[0])), places[name])
        )

    def _convert(self, link: Link) -> Tensors:
        return link.convert({name: self._values(name) for name in link.sources})

    def _encode(self, name: str) -> Encoded:
        module, attribute = self._contents.places[name].places[name]
        encoded = self._plan.encode(*self._contents.owners[name])
        if isinstance(module, FrozenModule) and self._merged.is_adapted(module):
            data, scale = module._frozen(attribute).encoding_of(self._values(name))
            return Encoded(data, scale, encoded.input_scale)
        return encoded

    def _gather(self, link: Link) -> Rows:
        return Rows([self._encode(name) for name in link.sources])

    def plain(self, link: Link, target: str) -> Tensor:
        return self._converted(link)[target]

    def encoded(self, link: Link, target: str) -> Encoded:
        if link.conversion is None:
            return self._encode(next(iter(link.sources)))
        return self._gathered(link).take(self._contents.rows(link)[target])  # type: ignore[index]


def contents_of(
    merged: Merged, scheme: str | None, skip: str | Iterable[str], filter_fn: FilterFn | None, blocks_only: bool
) -> Contents:
    choice = choose(model := merged.model, skip, filter_fn, blocks_only)
    frozen: list[Any] = [module for module in choice.modules.values() if isinstance(module, FrozenModule)]
    if frozen and filter_fn is None:
        for name in [name for name, module in choice.modules.items() if not isinstance(module, FrozenModule)]:
            choice.keep(name, "it was left out when the model was frozen")
    if scheme is None and frozen:
        scheme = max(frozen, key=is_linear).scheme
    elif scheme is None and (change := why_stale(model, merged.values, merged.adapters())):
        warnings.warn(
            f"{change}, so the export is row-wise. For static scales, calibrate again.", FP8Warning, stacklevel=3
        )
        scheme = ROWWISE
    scheme = STATIC if scheme is None else scheme
    check_scheme(scheme)
    if scheme == STATIC and (adapters := merged.adapters()) and not frozen:
        require_current_statistics(model, adapters=adapters)
    return Contents(model, scheme, choice)


def export(
    model: nn.Module,
    folder: PathLike,
    scheme: str | None = None,
    *,
    skip: str | Iterable[str] = (),
    filter_fn: FilterFn | None = None,
    blocks_only: bool = False,
    kv_cache: bool = False,
    tokenizer: Any = None,
    max_shard_bytes: int = MAX_SHARD_BYTES,
) -> LayerCount:
    """Writes an FP8 checkpoint for transformers, vLLM and SGLang to a new or empty folder. The model is unchanged.

    Active adapters are merged. A frozen model keeps its scheme and its choice of layers. For any other the default is
    "static", which needs `calibrate` or FP8 training first, or "rowwise" if the weights have changed since. That and
    "blockwise" need nothing. `kv_cache` adds the scales that `calibrate(kv_cache=True)` measured. `tokenizer` may be a
    processor. The folder appears whole and checked, or not at all. `skip`, `filter_fn`, `blocks_only` and the result
    are as for `quantize_model_fp8`.
    """
    require_safetensors()
    if isinstance(max_shard_bytes, bool) or not isinstance(max_shard_bytes, int) or max_shard_bytes < 1:
        raise CheckpointError(f"max_shard_bytes={max_shard_bytes!r} is not valid; pass a positive integer.")
    if tokenizer is not None and not callable(getattr(tokenizer, "save_pretrained", None)):
        raise CheckpointError(f"tokenizer is a {type(tokenizer).__name__}; pass an object with save_pretrained.")
    target, merged = require_vacant(folder), Merged(body_of(model))
    contents = contents_of(merged, scheme, skip, filter_fn, blocks_only)
    weights = ModelWeights(contents, merged)

    def write_files(staging: Path) -> None:
        if tokenizer is not None:
            tokenizer.save_pretrained(str(staging))
        write_around(model, staging)
        huggingface.write_beside(merged.model, contents.config, staging)

    return write(
        target,
        contents,
        weights,
        write_files,
        max_shard_bytes=max_shard_bytes,
        fuse=should_fuse(merged.model, None),
        cache_scales=cache_scales(contents, merged) if kv_cache else {},
    )


def export_tensors(model: nn.Module, scheme: str = ROWWISE) -> Iterator[tuple[str, Tensor]]:
    """Each name and tensor that `export` would write, one layer at a time, as for updating a serving engine.

    Active adapters are merged, and the model is unchanged. Weights are rounded as `RowwiseScaling` and
    `BlockwiseScaling` round them with `power_of_two=False`, and under the `torch.autocast` of each layer's last FP8
    call. The tensors stay on their device, and those in high precision may be the model's own.
    """
    merged = Merged(body_of(model))
    contents = contents_of(merged, scheme, (), None, False)
    entries = entries_of(contents, ModelWeights(contents, merged, as_in_training=True))
    return (pair for entry in entries for pair in entry.tensors().items())
