"""Opens an exported folder, trusting nothing in it."""

from __future__ import annotations

import contextlib
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..conversion.selection import is_linear
from ..errors import FP8Warning
from ..inference.encoding import SCHEMES
from ..nn.layers import named_modules
from ..text import some
from . import layout
from .layout import CheckpointError, Spec

MAX_JSON_BYTES = 32 << 20
_MANIFEST_FIELDS = {"scheme": str, "layers": list, "kept": dict, "cache_scales": list, "checksums": dict}


def require_safetensors() -> Any:
    try:
        import safetensors
    except ImportError as error:
        raise CheckpointError("Checkpoints need safetensors; run `pip install 'fp8autocast[export]'`.") from error
    return safetensors


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise CheckpointError(f"{path.name} is missing; copy the whole folder.")
    return path


def read_json(path: Path) -> dict[str, Any]:
    if (size := _existing(path).stat().st_size) > MAX_JSON_BYTES:
        raise CheckpointError(f"{path.name} has {size} bytes; the limit is {MAX_JSON_BYTES}.")
    try:
        contents = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path.name} is damaged or cut short ({error}).") from None
    if not isinstance(contents, dict):
        raise CheckpointError(f"{path.name} holds a {type(contents).__name__}, not a JSON object.")
    return contents


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise CheckpointError("it is not a folder. Pass one that fp8autocast.export wrote.")
    if not (folder / layout.MANIFEST).exists():
        raise CheckpointError(
            f"it has no {layout.MANIFEST}, so fp8autocast.export did not write it. "
            "Load other checkpoints with their own library; quantize_model_fp8 takes an unquantised model."
        )
    manifest = read_json(folder / layout.MANIFEST)
    if (version := manifest.get("format_version")) != layout.FORMAT_VERSION:
        raise CheckpointError(
            f"its format version is {version!r}, and this release reads {layout.FORMAT_VERSION}; upgrade fp8autocast."
        )
    for name, kind in _MANIFEST_FIELDS.items():
        value = manifest.get(name)
        if not isinstance(value, kind) or not all(isinstance(item, str) for item in value):  # type: ignore[attr-defined]
            raise CheckpointError(f"{layout.MANIFEST} is damaged: {name!r} is missing or of the wrong type.")
    if manifest["scheme"] not in SCHEMES:
        raise CheckpointError(f"{layout.MANIFEST} names an unknown scheme, {manifest['scheme']!r}.")
    return manifest


def _shard_names(folder: Path) -> list[str]:
    if not (folder / layout.INDEX).exists():
        return [layout.SINGLE_SHARD]
    homes = read_json(folder / layout.INDEX).get("weight_map")
    if not isinstance(homes, dict):
        raise CheckpointError(f"{layout.INDEX} has no weight_map.")
    for name in homes.values():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise CheckpointError(f"{layout.INDEX} names {name!r}, which is not a .safetensors file in the folder.")
    return sorted(set(homes.values()))


class Checkpoint:
    """Once built, every tensor has been read and found as it was written."""

    def __init__(self, folder: Path) -> None:
        manifest = _read_manifest(folder)
        self.folder, self.config = folder, read_json(folder / layout.CONFIG)
        self.scheme: str = manifest["scheme"]
        self.layers: list[str] = manifest["layers"]
        self.kept: dict[str, str] = manifest["kept"]
        self.cache_scales: list[str] = manifest["cache_scales"]
        self.fuse = manifest.get("fuse") is not False
        self._check_config(manifest.get("config_checksum"))
        self._homes: dict[str, Path] = {}
        for shard in _shard_names(folder):
            with self._open(_existing(folder / shard)) as file:
                self._homes |= dict.fromkeys(file.keys(), folder / shard)
        if strays := self._homes.keys() ^ manifest["checksums"].keys():
            raise CheckpointError(
                f"its shards and {layout.MANIFEST} disagree on whether it holds {some(sorted(strays))}."
            )
        self.specs = {name: self._verified(name, expected) for name, expected in manifest["checksums"].items()}

    def _check_config(self, checksum: object) -> None:
        expected = layout.quantization_config(self.scheme, self.kept, bool(self.cache_scales))
        found = self.config.get("quantization_config")
        for key, value in expected.items():
            if not isinstance(found, dict) or found.get(key) != value:
                raise CheckpointError(f"quantization_config.{key} in {layout.CONFIG} does not describe its tensors.")
        if layout.config_checksum(self.config) != checksum:
            warnings.warn(f"{self.folder / layout.CONFIG} has changed since it was exported.", FP8Warning, stacklevel=4)

    @contextlib.contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        safetensors = require_safetensors()
        try:
            with safetensors.safe_open(path, "pt") as file:
                yield file
        except (safetensors.SafetensorError, RuntimeError, ValueError, TypeError, OverflowError) as error:
            raise CheckpointError(f"{path.name} is damaged or cut short ({error}).") from None

    def read(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        # A copy, and a mapping that ends at once: the file may change later, and its pages are not held.
        with self._open(self._homes[name]) as file:
            tensor = file.get_tensor(name)
        return tensor.to(device, copy=True)

    def _verified(self, name: str, checksum: object) -> Spec:
        tensor = self.read(name)
        if layout.checksum(tensor) != checksum:
            raise CheckpointError(f"{name!r} in {self._homes[name].name} fails its checksum; copy or export it again.")
        return Spec.of(tensor)

    def match(self, model: nn.Module) -> tuple[dict[str, nn.Module], dict[str, layout.Tied]]:
        """The model's layers to freeze and its other tensors, by their names here. All of both sides must pair up."""
        modules = dict(named_modules(model))
        if absent := [name for name in self.layers if name not in modules or not is_linear(modules[name])]:
            raise CheckpointError(f"the model has no linear layer {some(absent)}.")
        layers = {name: modules[name] for name in self.layers}
        exact = dict.fromkeys(self.cache_scales, layout.ONE_SCALE)
        for name, layer in layers.items():
            exact |= layout.layer_specs(name, layer, self.scheme)
        tensors = {
            next((name for name in tied.places if name in self.specs), next(iter(tied.places))): tied
            for tied in layout.plain_tensors(model, layers.values())
        }
        expected = exact | {name: Spec.of(tied.tensor) for name, tied in tensors.items()}
        if missing := [name for name in expected if name not in self.specs]:
            raise CheckpointError(f"the model has {some(missing)}, which the checkpoint lacks.")
        if extra := [name for name in self.specs if name not in expected]:
            raise CheckpointError(f"the checkpoint has {some(extra)}, which the model lacks or ties to another tensor.")
        for name, spec in expected.items():
            found = self.specs[name]
            castable = name not in exact and all(_is_wide_float(one.dtype) for one in (spec, found))
            if found.shape != spec.shape or not (found.dtype == spec.dtype or castable):
                raise CheckpointError(f"{name!r} is {found}, but the model needs {spec}.")
        for name in [name for name, spec in exact.items() if spec.dtype == torch.float32]:
            scale = self.read(name)
            if not (usable := scale.isfinite() & (scale >= torch.finfo(scale.dtype).tiny)).all():
                raise CheckpointError(f"{name!r} holds {scale[~usable][0].item()}; a scale is finite and positive.")
        return layers, tensors


def _is_wide_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1
