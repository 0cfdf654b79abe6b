"""An unquantised checkpoint on disk, to be quantised without ever being whole in memory."""

from __future__ import annotations

import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..inference.plan import finite_amax
from ..nn.layers import is_pretrained
from ..tensor.encoding import Encoded, encode_as
from ..text import some
from . import dialects, hub, huggingface, layout
from .contents import Contents
from .layout import CheckpointError
from .links import LastLink, Link, Tensors
from .matching import absent, pair
from .shards import Shards, read_json

# Weights, in any format, and what describes only them.
_NOT_COPIED = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.onnx", "*.onnx_data", "*.h5", "*.msgpack"),
    *("*.ot", "*.tflite", "*.index.json", ".*", layout.CONFIG, layout.MANIFEST),
)
_CHAT_TEMPLATES = "additional_chat_templates"


def fetch(name: str, weights: bool) -> Path:
    """A local folder, or the hub's copy of a model's own files. Without `weights`, only the small ones."""
    hub.fetch(name, hub.FOR_LOADING if weights else [f"{_CHAT_TEMPLATES}/*"])
    return hub.fetch(name, None, ["*/*", *(one for one in _NOT_COPIED if one != layout.CONFIG)])


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / layout.CONFIG)
    if dialects.settings_in(config):
        raise CheckpointError("it is already quantised; start from the unquantised original.")
    return huggingface.with_architecture(config)


class Source:
    """`model` is the checkpoint's own architecture, on the meta device. `unused` are the tensors that it lacks."""

    def __init__(self, folder: Path) -> None:
        self.folder, config, self.shards = folder, read_config(folder), Shards(folder)
        specs = self.shards.specs
        if quantised := [name for name, spec in specs.items() if layout.is_fp8(spec.dtype)]:
            raise CheckpointError(f"it is already quantised, with {some(quantised)} in FP8; start from the original.")
        self.model = huggingface.build(config, len(specs), layout.main_dtype(specs), folder)
        places, self._links, unused = pair(self.model, specs, is_pretrained(self.model))
        self._link_to = {name: link for link in self._links for name in link.targets}
        if missing := absent(places, self._link_to):
            raise CheckpointError(f"it has no weights for {some(missing)}; they would be random.")
        self.unused = [name for name in unused if not huggingface.is_obsolete(name)]
        for name, link in self._link_to.items():
            tensor, stored = places[name].tensor, specs[next(iter(link.sources))].dtype
            if link.targets[name].shape != tensor.shape or stored.is_floating_point != tensor.is_floating_point():
                found = layout.Spec(stored, tuple(link.targets[name].shape))
                raise CheckpointError(f"{name!r} is {found}, but its config asks for {layout.Spec.of(tensor)}.")
            tensor.data = tensor.data.to(huggingface.dtype_for(self.model, name, tensor.dtype, stored))
        self._require_ties_hold(places)
        for name, tied in places.items():
            self._link_to.setdefault(name, next(self._link_to[one] for one in tied.places if one in self._link_to))

    def _require_ties_hold(self, places: dict[str, layout.Tied]) -> None:
        for tied in {id(one): one for one in places.values()}.values():
            first, *others = [name for name in tied.places if name in self._link_to]
            if differing := [name for name in others if not torch.equal(self.values(first), self.values(name))]:
                raise CheckpointError(
                    f"its config ties {differing[0]!r} to {first!r}, but they differ; correct the config."
                )

    def values(self, name: str) -> Tensor:
        """Of one of the model's tensors."""
        link = self._link_to[name]
        values = link.convert({one: self.shards.view(one) for one in link.sources})
        return values[name] if name in values else next(iter(values.values()))  # stored under its tie's name

    def has_as_it_is(self, link: Link) -> bool:
        """Whether the tensors that an export would write for the link are stored under the same names and shapes."""
        stored = self._link_to[next(iter(link.sources))]
        same_shapes = all(
            name in stored.sources and stored.sources[name].shape == one.shape for name, one in link.targets.items()
        )
        return same_shapes and stored.targets.keys() == link.sources.keys() and len(stored.sources) == len(link.targets)

    def copy_files(self, target: Path) -> None:
        """The tokenizer, the processor, chat templates, code, the licence: all but weights."""
        for path in self.folder.iterdir():
            if path.is_file() and not any(fnmatch(path.name, pattern) for pattern in _NOT_COPIED):
                shutil.copyfile(path, target / path.name)
        if (self.folder / _CHAT_TEMPLATES).is_dir():
            shutil.copytree(self.folder / _CHAT_TEMPLATES, target / _CHAT_TEMPLATES, copy_function=shutil.copyfile)


class StoredWeights:
    """Read, cast and forgotten one matrix at a time. A stack of experts is built only if it is stored as one."""

    def __init__(self, source: Source, contents: Contents, device: torch.device) -> None:
        self._source, self._contents, self._device = source, contents, device
        self._converted, self._is_direct = LastLink(self._convert), LastLink(source.has_as_it_is)

    def _convert(self, link: Link) -> Tensors:
        return link.convert({name: self._source.values(name) for name in link.sources})

    def _read(self, link: Link, target: str) -> Tensor:
        if self._is_direct(link):
            self._converted.forget()
            return self._source.shards.view(target)
        return self._converted(link)[target]

    def plain(self, link: Link, target: str) -> Tensor:
        values = self._read(link, target)
        is_weight = all(isinstance(self._contents.places[name].tensor, torch.nn.Parameter) for name in link.sources)
        if is_weight and values.is_floating_point() and values.numel():
            finite_amax(target, values)
        return values

    def encoded(self, link: Link, target: str) -> Encoded:
        values = self._read(link, target).to(self._device, link.targets[target].dtype)
        finite_amax(target, values)
        return encode_as(values, self._contents.scheme)
