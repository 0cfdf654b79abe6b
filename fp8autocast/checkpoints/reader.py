"""Opens an FP8 checkpoint, trusting nothing in it."""

from __future__ import annotations

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import FP8Warning
from ..formats import E4M3
from ..tensor.encoding import BLOCKWISE, ROWWISE, SCHEMES, STATIC, Encoded
from ..text import some
from . import dialects, layout
from .layout import CheckpointError
from .shards import Shards, read_json, weight_files

_MANIFEST_FIELDS = {"scheme": str, "layers": list, "kept": dict, "cache_scales": list, "checksums": dict}
_NEWER_FIELDS = {"rowwise": list, "unused": list, "dtype": str, "names": str}  # that 0.1.1 did not write
_MODELOPT_CONFIG = "hf_quant_config.json"
CACHE_SCALE = re.compile(r"(^|\.)(q|k|v|kv)_(scale|zero_point)$")


def _read_manifest(path: Path) -> dict[str, Any]:
    manifest = {name: kind() for name, kind in _NEWER_FIELDS.items()} | read_json(path)
    if (version := manifest.get("format_version")) != layout.FORMAT_VERSION:
        raise CheckpointError(
            f"its format version is {version!r}, and this release reads {layout.FORMAT_VERSION}; upgrade fp8autocast."
        )
    for name, kind in (_MANIFEST_FIELDS | _NEWER_FIELDS).items():
        value = manifest.get(name)
        if not isinstance(value, kind) or not all(isinstance(item, str) for item in value):  # type: ignore[attr-defined]
            raise CheckpointError(f"{layout.MANIFEST} is damaged: {name!r} is missing or of the wrong type.")
    if manifest["scheme"] not in SCHEMES:
        raise CheckpointError(f"{layout.MANIFEST} names an unknown scheme, {manifest['scheme']!r}.")
    return manifest


def _open_comfyui_file(path: Path) -> Shards:
    """It may hold several models. The one in FP8 is under the prefix that its mark has."""
    if path.suffix not in (".safetensors", ".sft"):
        raise CheckpointError("it is neither a folder nor a .safetensors file; pass the checkpoint's folder.")
    marks = [name for name in Shards([path]).specs if f".{name}".endswith(f".{dialects.COMFYUI}")]
    if len(marks) != 1:
        raise CheckpointError(
            f"it has {len(marks)} tensors called {dialects.COMFYUI!r}. The only single files that load reads are "
            "ComfyUI's fp8_scaled ones, which have one; for any other, pass the folder with its config.json."
        )
    shards = Shards([path], marks[0].removesuffix(dialects.COMFYUI))
    del shards.specs[dialects.COMFYUI]
    return shards


class Checkpoint:
    """If `export` wrote it, there is a manifest, and every tensor has been read and found as it was written."""

    def __init__(self, path: Path) -> None:
        self.manifest: dict[str, Any] = {}
        self._settings: Any = None
        self.folder, self.config, self.is_one_file = path, dict[str, Any](), path.is_file()
        if self.is_one_file:
            self.shards, self._settings = _open_comfyui_file(path), {"quant_method": dialects.COMFYUI}
            candidates = dialects.matching_dialects(self._settings)
        else:
            self._read_settings(path)
            candidates, self.shards = (
                dialects.matching_dialects(self._settings),
                Shards(weight_files(path, self.config)),
            )
        self.specs = self.shards.specs
        if self.manifest:
            self._check_tensors(self.manifest["checksums"])
        self.dialect = dialects.most_fitting(candidates, self.specs)
        fp8 = [name for name, spec in self.specs.items() if layout.is_fp8(spec.dtype)]
        self.scaled = {name for name in fp8 if self.dialect.scale_names(name)[0] in self.specs}

    def _read_settings(self, folder: Path) -> None:
        if not folder.is_dir():
            raise CheckpointError("it is not a folder or a file; pass a checkpoint's path, or its name on the hub.")
        self.manifest = _read_manifest(folder / layout.MANIFEST) if (folder / layout.MANIFEST).exists() else {}
        self.config = read_json(folder / layout.CONFIG)
        if self.manifest:
            self._check_config()
        self._settings = dialects.settings_in(self.config)
        if not self._settings and (folder / _MODELOPT_CONFIG).exists():
            self._settings = read_json(folder / _MODELOPT_CONFIG).get("quantization")

    def _check_config(self) -> None:
        scheme, kept, cached, rowwise = (self.manifest[key] for key in ("scheme", "kept", "cache_scales", "rowwise"))
        found = self.config.get("quantization_config")
        for key, value in dialects.quantization_config(scheme, kept, bool(cached), rowwise).items():
            if not isinstance(found, dict) or found.get(key) != value:
                raise CheckpointError(f"quantization_config.{key} in {layout.CONFIG} does not describe its tensors.")
        if layout.config_checksum(self.config) != self.manifest.get("config_checksum"):
            warnings.warn(f"{self.folder / layout.CONFIG} has changed since it was exported.", FP8Warning, stacklevel=4)

    def _check_tensors(self, checksums: dict[str, Any]) -> None:
        if strays := self.specs.keys() ^ checksums.keys():
            raise CheckpointError(
                f"its shards and {layout.MANIFEST} disagree on whether it holds {some(sorted(strays))}."
            )
        for name, home in self.shards.homes.items():
            if layout.checksum(self.shards.view(name)) != checksums[name]:
                raise CheckpointError(f"{name!r} in {home.name} fails its checksum; copy or export it again.")

    @property
    def dtype(self) -> torch.dtype:
        """Of the weights that are not in FP8."""
        named = getattr(torch, self.manifest.get("dtype", ""), None)
        return named if isinstance(named, torch.dtype) else layout.main_dtype(self.specs)

    def companions(self, weight: str) -> list[str]:
        """The tensors that only describe a weight that has a scale."""
        zero_points = (layout.scale_name(weight, f"{role}_zero_point") for role in ("weight", "input"))
        names = (*self.dialect.scale_names(weight), *zero_points)
        return [name for name in names if name in self.specs]

    def _scale(self, name: str) -> Tensor:
        scale = self.shards.view(name)
        if scale.dtype == torch.uint8 and self._settings.get("scale_fmt") == "ue8m0":
            scale = scale.view(torch.float8_e8m0fnu)
        if not (layout.is_wide_float(scale.dtype) or scale.dtype == torch.float8_e8m0fnu):
            raise CheckpointError(f"{name!r} is {self.specs[name]}, which is no type for a scale.")
        return scale.to(torch.float32, copy=True)

    def checked_scheme(self, weight: str, transposed: bool) -> str:
        """Of a weight that has a scale, once all that goes with it has been found usable."""
        spec, found = self.specs[weight], self.companions(weight)
        if spec.dtype != E4M3.dtype or len(spec.shape) < 2:
            raise CheckpointError(f"{weight!r} is {spec}; an FP8 weight is a matrix in float8_e4m3fn.")
        for name in [name for name in found if name.endswith("zero_point")]:
            if self.shards.view(name).float().any():
                raise CheckpointError(f"{name!r} is not zero; load reads only symmetric quantisation.")
        scales = {name: self._scale(name) for name in found if not name.endswith("zero_point")}
        for name, scale in scales.items():
            if not (usable := scale.isfinite() & (scale >= torch.finfo(scale.dtype).tiny)).all():
                raise CheckpointError(f"{name!r} holds {scale[~usable][0].item()}; a scale is finite and positive.")
        names, (*stack, rows, columns) = self.dialect.scale_names(weight), spec.shape
        if STATIC not in self.dialect.schemes:  # each token is scaled as it comes
            scales.pop(names[1], None)
        is_one_each = all(scale.numel() == 1 or scale.squeeze().shape == tuple(stack) for scale in scales.values())
        for scheme in self.dialect.schemes:
            _, *needed = layout.encoded_specs(weight, spec.shape, scheme, names, transposed).items()
            if len(needed) != len(scales):
                continue
            # Tools differ in the dimensions of size 1 that they store.
            found_shape, shape = scales[names[0]].shape, needed[0][1].shape
            is_flat = scheme == ROWWISE and found_shape == (*stack, columns if transposed else rows)
            if (is_one_each and scheme != BLOCKWISE) or is_flat or (found_shape == shape and scheme != STATIC):
                return scheme
        has, needs = (
            ", ".join(f"{name!r} {list(scale.shape)}" for name, scale in both) for both in (scales.items(), needed)
        )
        raise CheckpointError(f"it has {has}, but a {scheme} weight of {list(spec.shape)} needs {needs}.")

    def encoded(self, weight: str, scheme: str, transposed: bool) -> Encoded:
        """As [..., out, in]. The weight lies on the file's pages. Stacks of experts are never static."""
        scale_name, input_name = self.dialect.scale_names(weight)
        data, scale = self.shards.view(weight), self._scale(scale_name)
        if scheme == BLOCKWISE:
            return layout.flipped(Encoded(data, scale, None), transposed)
        if scheme == STATIC and data.dim() == 2:
            return Encoded(data, scale.view(1), self._scale(input_name).view(1))
        data = data.mT if transposed else data
        by_row = scale.view(*data.shape[:-2], -1, 1) if scale.numel() > 1 else scale.view(1)
        return Encoded(data, by_row.expand(*data.shape[:-1], 1).contiguous(), None)
