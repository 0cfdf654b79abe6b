"""An unquantised checkpoint on disk, to be quantised without ever being whole in memory."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..inference.plan import finite_amax
from ..nn.layers import is_pretrained
from ..tensor.encoding import Encoded, encode_as
from ..text import library, one_line, some
from . import dialects, hub, huggingface, layout
from .contents import Contents
from .layout import CheckpointError
from .links import LastLink, Link, Tensors, note_names
from .matching import absent, pair
from .other_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, OTHER_FORMS, OtherFiles
from .shards import Shards, read_json, weight_files

_LARGE = "*.safetensors", "*.bin", "*.pt", "*.pth", "*.h5", "*.msgpack"


class Origin(NamedTuple):
    base: Path
    adapter: Path | None  # may be the same folder

    @property
    def folders(self) -> list[Path]:
        return list(dict.fromkeys(filter(None, self)))


def fetch(name: str, weights: bool) -> Origin:
    """Local folders, or copies of the hub's. Without `weights`, only their small files."""

    def folder_of(name: str) -> Path:
        if not (folder := hub.fetch(name, None, (*OTHER_FORMS, *(() if weights else _LARGE)))).is_dir():
            raise CheckpointError(f"{name} is not a folder; pass a model's folder, or its name on the hub.")
        return folder

    if not ((folder := folder_of(name)) / ADAPTER_CONFIG).exists():
        return Origin(folder, None)
    if (folder / layout.CONFIG).exists():
        return Origin(folder, folder)
    if not (isinstance(base := read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path"), str) and base):
        raise CheckpointError(f"its {ADAPTER_CONFIG} names no base; set base_model_name_or_path there.")
    return Origin(folder_of(base), folder)


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / layout.CONFIG)
    if dialects.settings_in(config):
        raise CheckpointError("it is already quantised; start from the unquantised original.")
    return huggingface.with_architecture(config)


def _merge_adapter(model: Any, folder: Path) -> Any:
    peft = library("peft", "An adapter", CheckpointError)
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise CheckpointError(f"it has {ADAPTER_CONFIG} and no {ADAPTER_WEIGHTS}; save the adapter as safetensors.")
    try:
        settings = peft.PeftConfig.from_pretrained(str(folder))
        settings.base_model_name_or_path = None  # or PEFT warns that the base has another name
        adapted = peft.get_peft_model(model, settings)
        result = adapted.load_adapter(str(folder), adapted.active_adapter, torch_device="cpu")
        if strays := [*result.missing_keys, *result.unexpected_keys]:
            raise ValueError(f"only one of them has {some(strays)}")
        return adapted.merge_and_unload().eval()
    except Exception as error:  # PEFT has many
        raise CheckpointError(f"its adapter cannot be merged into its base ({one_line(error)}).") from error


class Source:
    """`model` is the checkpoint's own architecture, on the meta device. `unused` are the tensors that it lacks."""

    def __init__(self, origin: Origin) -> None:
        self.origin, folder, config = origin, origin.base, read_config(origin.base)
        self.code: dict[str, Any] = {key: config[key] for key in ("auto_map", "custom_pipelines") if key in config}
        self.shards = Shards(paths := weight_files(folder, config))
        self.files = OtherFiles(origin.folders, paths)
        specs = self.shards.specs
        if quantised := [name for name, spec in specs.items() if layout.is_fp8(spec.dtype)]:
            raise CheckpointError(f"it is already quantised, with {some(quantised)} in FP8; start from the original.")
        self.model = huggingface.build(config, len(specs), layout.main_dtype(specs), folder)
        note_names(self.model, specs)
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
            self._link_to.setdefault(
                name, next(self._link_to[place] for place in tied.places if place in self._link_to)
            )

    def _require_ties_hold(self, places: dict[str, layout.Tied]) -> None:
        for tied in {id(tensor): tensor for tensor in places.values()}.values():
            first, *others = [name for name in tied.places if name in self._link_to]
            if differing := [name for name in others if not torch.equal(self.values(first), self.values(name))]:
                raise CheckpointError(
                    f"its config ties {differing[0]!r} to {first!r}, but they differ; correct the config."
                )

    def values(self, name: str) -> Tensor:
        """Of one of the model's tensors."""
        link = self._link_to[name]
        values = link.convert({source: self.shards.view(source) for source in link.sources})
        return values[name] if name in values else next(iter(values.values()))  # stored under its tie's name

    def has_as_it_is(self, link: Link) -> bool:
        """Whether the tensors that an export would write for the link are stored under the same names and shapes."""
        stored = self._link_to[next(iter(link.sources))]
        same_shapes = all(
            name in stored.sources and stored.sources[name].shape == tensor.shape
            for name, tensor in link.targets.items()
        )
        return same_shapes and stored.targets.keys() == link.sources.keys() and len(stored.sources) == len(link.targets)

    def in_memory(self) -> Any:
        """The whole model, with any adapter merged."""
        model = copy.deepcopy(self.model)
        if is_pretrained(model):
            huggingface.compute_buffers(model)
        for tied in layout.tensors_of(model):
            values = self.values(next(iter(tied.places)))
            tied.replace(values.to(tied.tensor.dtype, copy=True, memory_format=torch.contiguous_format))
        return model if self.origin.adapter is None else _merge_adapter(model, self.origin.adapter)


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
