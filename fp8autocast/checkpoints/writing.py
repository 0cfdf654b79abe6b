"""Writes a checkpoint's folder, whole and checked or not at all."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..errors import FP8Error, FP8Warning
from ..inference.quantize import LayerCount, report
from ..tensor.encoding import BLOCKWISE, Encoded
from . import dialects, engines, huggingface, layout
from .contents import Contents
from .folder import appearing_whole
from .ignoring import ignored
from .layout import CheckpointError, Spec
from .links import Link
from .matching import Match
from .reader import Checkpoint
from .shards import Entry, Shards, write_json, write_shards


class Weights(Protocol):
    """Makes what is written for one of a link's targets. The targets of one link are asked for in a row."""

    def plain(self, link: Link, target: str) -> Tensor: ...

    def encoded(self, link: Link, target: str) -> Encoded: ...


def _make(contents: Contents, weights: Weights, link: Link, target: str) -> Sequence[Tensor | None]:
    if contents.in_fp8(link):
        return layout.flipped(weights.encoded(link, target), contents.is_stored_transposed(link))
    return [weights.plain(link, target).to(link.targets[target].dtype)]


def entries_of(contents: Contents, weights: Weights) -> list[Entry]:
    return [
        Entry(contents.specs(link, name), functools.partial(_make, contents, weights, link, name))
        for link in contents.links
        for name in link.targets
    ]


def _validate(folder: Path, model: nn.Module) -> None:
    """Reads everything back, and pairs it with the model that a loader would build."""
    try:
        checkpoint = Checkpoint(folder)
        if huggingface.stock_class(model) is not None:
            model = huggingface.build(checkpoint.config, len(checkpoint.specs), checkpoint.dtype, folder)
        Match(checkpoint, model)
        checkpoint.shards.close()
    except CheckpointError as error:
        raise CheckpointError(f"Nothing was written, because the export would not load: {error}") from None


def _run(write_files: Callable[[Path], None], folder: Path) -> None:
    try:
        write_files(folder)
    except (OSError, FP8Error):
        raise
    except Exception as error:  # tokenizers reports a full disk as a bare Exception
        raise CheckpointError(f"Cannot write the files beside the weights ({error}). Nothing was written.") from error


def write(
    target: Path,
    contents: Contents,
    weights: Weights,
    write_files: Callable[[Path], None],
    *,
    max_shard_bytes: int,
    fuse: bool = True,
    cache_scales: Mapping[str, Tensor] = {},
    unused: tuple[Shards, Sequence[str]] | None = None,
) -> LayerCount:
    """`write_files` adds the tokenizer and the like. `unused` are stored tensors that the model lacks, to be copied."""
    model, scheme, config = contents.model, contents.scheme, contents.config
    entries = entries_of(contents, weights)
    entries += [
        Entry({name: Spec.of(tensor)}, functools.partial(list, [tensor])) for name, tensor in cache_scales.items()
    ]
    copied: dict[str, Spec] = {}
    if unused is not None:
        source, names = unused
        copied = {name: source.specs[name] for name in names}
        entries += [
            Entry({name: spec}, functools.partial(lambda key: [source.view(key)], name))
            for name, spec in copied.items()
        ]
    kept = ignored(contents, {name: spec.on_meta() for name, spec in copied.items()})
    rowwise = contents.rowwise_patterns()
    config["quantization_config"] = dialects.quantization_config(scheme, kept, bool(cache_scales), rowwise)
    cautions = list(contents.cautions)
    if contents.for_engines and cache_scales:
        cautions += engines.cache_caution(model)
    for caution in cautions:
        warnings.warn(caution, FP8Warning, stacklevel=3)
    with appearing_whole(target) as staging:
        _run(write_files, staging)
        huggingface.drop_absent_code(config, staging)
        if (staging / "modules.json").exists() and scheme != BLOCKWISE:
            # sentence-transformers calls `forward` itself, past the hook by which transformers decodes the weights.
            config["quantization_config"]["dequantize"] = True
        write_json(staging / layout.CONFIG, config)
        manifest: dict[str, Any] = {
            "format_version": layout.FORMAT_VERSION,
            "scheme": scheme,
            "names": "transformers" if contents.for_engines else "",
            "dtype": str(_dtype_of(contents)).removeprefix("torch."),
            "layers": list(contents.choice.modules),
            "kept": kept,
            "rowwise": rowwise,
            "unused": list(copied),
            "cache_scales": list(cache_scales),
            "fuse": fuse,
            "config_checksum": layout.config_checksum(config),
            "checksums": write_shards(staging, entries, max_shard_bytes),
        }
        write_json(staging / layout.MANIFEST, manifest)
        _validate(staging, model)
    return report(len(contents.choice.modules), contents.choice.reasons())


def _dtype_of(contents: Contents) -> torch.dtype:
    """That the FP8 weights had."""
    return layout.main_dtype({name: Spec.of(contents.places[name].tensor) for name in contents.owners})
