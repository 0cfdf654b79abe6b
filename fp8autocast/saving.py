"""A model's scaling state to and from one file."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import nn

from .conversion.roles import LM_HEAD, OUTPUT_HEAD, OUTSIDE_BLOCKS
from .errors import MetaError
from .files import PathLike
from .nn.grouped import ExpertWeight
from .nn.layers import named_modules, scaled_weights
from .nn.scaled import ScaledWeight
from .scaling.archive import DIRECTIONS, Contents, read_archive, write_archive
from .scaling.meta import as_arrays, write_row
from .scaling.tables import ScaleTable
from .scaling.weight_cache import invalidate


def converted_layers(model: nn.Module) -> dict[str, ScaledWeight]:
    if not (layers := scaled_weights(model)):
        raise MetaError("The model has no FP8 layer, and so no scaling state; call fp8autocast.convert(model) first.")
    return layers


def expected_in(saved: Collection[str], model: nn.Module) -> list[str]:
    """The names that saved state must have. Earlier releases chose other layers by default, and their files still load.

    They left experts and subclasses of nn.Linear in high precision, and converted layers that are now spared.
    """
    layers = scaled_weights(model)
    later = {
        name for name, layer in layers.items() if isinstance(layer, ExpertWeight) or layer._fp8.own_forward is not None
    }
    reasons = {name: vars(module).get("_fp8_reason") for name, module in named_modules(model)}
    spared = [
        name for name in saved if name not in layers and reasons.get(name) in (LM_HEAD, OUTPUT_HEAD, OUTSIDE_BLOCKS)
    ]
    return [name for name in layers if name not in later or name in saved or len(later) == len(layers)] + spared


def _tables(layer: ScaledWeight) -> dict[str, ScaleTable]:
    tables = layer._fp8.scales.tables
    return dict(zip(DIRECTIONS, (tables.forward, tables.backward), strict=True))


def _require_path(path: object) -> None:
    if not isinstance(path, (str, os.PathLike)):
        raise MetaError(f"path={path!r} is not valid; pass a file name.")


def meta_of(model: nn.Module) -> Contents:
    """A copy of all scaling state on the host."""
    layers = converted_layers(model)
    tables = {table for layer in layers.values() for table in _tables(layer).values()}
    host = {table: (table.slots.cpu().numpy(), table.history.cpu().numpy()) for table in tables}
    return {
        name: {
            key: as_arrays(*(part[layer._fp8.scales.row] for part in host[table]))
            for key, table in _tables(layer).items()
        }
        for name, layer in layers.items()
    }


def as_tensors(contents: Contents) -> dict[str, Any]:
    """In types that `torch.load(weights_only=True)` reads."""

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array.astype(np.int64) if array.dtype.kind == "u" else array)

    return {
        layer: {key: {field: tensor(array) for field, array in arrays.items()} for key, arrays in metas.items()}
        for layer, metas in contents.items()
    }


def install_meta(model: nn.Module, contents: Contents) -> None:
    """Copies validated contents into the model in place."""
    layers = {name: layer for name, layer in converted_layers(model).items() if name in contents}
    rows = [
        (table, layer._fp8.scales.row, contents[name][key])
        for name, layer in layers.items()
        for key, table in _tables(layer).items()
    ]
    lengths: dict[ScaleTable, list[int]] = {}
    for table, _, arrays in rows:
        lengths.setdefault(table, []).append(len(arrays["amax_history"]))
    for table, found in lengths.items():
        if table.is_sized and len(found) < len(table.slots):  # other layers share it, and must not lose history
            found.append(table.length)
        table.require_resizable(max(found))
    for table, found in lengths.items():
        table.resize(max(found))
    for table, row, arrays in rows:
        write_row(table, row, arrays)
    for scales in {layer._fp8.scales.model for layer in layers.values()}:
        scales.note_new_amaxes()
    invalidate({cast.cache for layer in layers.values() for cast in layer._fp8.scales.casts()})


def save_meta(model: nn.Module, path: PathLike) -> None:
    """Writes every layer's scales and histories to one .npz file at exactly `path`, atomically."""
    _require_path(path)
    write_archive(meta_of(model), path)


def load_meta(model: nn.Module, path: PathLike) -> None:
    """Loads what `save_meta` wrote, in place. On any error the model is unchanged."""
    _require_path(path)
    converted_layers(model)
    install_meta(model, read_archive(path, lambda saved: expected_in(saved, model)))
