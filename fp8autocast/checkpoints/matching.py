"""Pairs a checkpoint's tensors with a model's. All of both sides must pair up. Nothing is changed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..conversion.selection import is_linear, select_layers
from ..inference.choice import is_transposed, matrices_of, unfit_form
from ..inference.frozen import FrozenModule
from ..nn.layers import is_pretrained
from ..tensor.encoding import BLOCKWISE, Encoded
from ..text import some
from . import huggingface, layout, links
from .layout import CheckpointError, Spec, Tied
from .links import LastLink, Link, Tensors
from .original_names import from_original_names
from .reader import CACHE_SCALE, Checkpoint
from .rows import Rows, keeps_blocks, trace_rows


def pair(model: nn.Module, stored: dict[str, Spec], converted: bool) -> tuple[dict[str, Tied], list[Link], list[str]]:
    """The model's tensors by each of their names, the links that lead to them, and the stored tensors left over."""
    places = {name: tied for tied in layout.tensors_of(model) for name in tied.places}
    # Conversions cannot run on every type.
    tensors = {name: Spec(torch.float32, spec.shape).on_meta() for name, spec in stored.items()}
    wanted = {name: tied.tensor for name, tied in places.items()}
    if converted and is_pretrained(model):
        found = links.from_disk(model, tensors, wanted)
    elif converted and huggingface.is_diffusers(model) and not tensors.keys() <= wanted.keys():
        found = from_original_names(model, tensors)
    else:
        found = links.same_names(tensors)
    unused = {name for link in found if not link.targets.keys() <= places.keys() for name in link.sources}
    return (
        places,
        [link for link in found if unused.isdisjoint(link.sources)],
        [name for name in stored if name in unused],
    )


def absent(places: dict[str, Tied], filled: Iterable[str]) -> list[str]:
    """One name for each tensor that is filled under none."""
    done = {id(places[name]) for name in filled}
    return list({id(tied): name for name, tied in places.items() if id(tied) not in done}.values())


class _Stored(NamedTuple):
    """A weight with scales."""

    scheme: str
    transposed: bool


class Match:
    """`frozen` has the modules to freeze, and `plain` the other tensors."""

    def __init__(self, checkpoint: Checkpoint, model: nn.Module) -> None:
        self._checkpoint = checkpoint
        companions = {name for weight in checkpoint.scaled for name in checkpoint.companions(weight)}
        stored = {name: spec for name, spec in checkpoint.specs.items() if name not in companions}
        converted = checkpoint.manifest.get("names") != "" if is_pretrained(model) else checkpoint.is_one_file
        self.places, self._links, unused = pair(model, stored, converted)
        self._link_to = {name: link for link in self._links for name in link.targets}
        self._require_all_paired(model, unused)
        self._stored: dict[str, _Stored] = {}
        self._rows: Tensors = {}  # for the targets of links that regroup rows
        self._links.sort(key=lambda link: checkpoint.scaled.isdisjoint(link.sources))  # their faults say the most
        in_fp8 = {name for link in self._links if self._checked(link) for name in link.targets}
        self.frozen = self._to_freeze(model, in_fp8)
        frozen = {layout.dotted(name, matrix) for name, module in self.frozen.items() for matrix in matrices_of(module)}
        self.plain = [name for name in self._link_to if name not in frozen]
        if unfit := [name for name in self.plain if not self._stored.keys().isdisjoint(self._link_to[name].sources)]:
            raise CheckpointError(
                f"{some(unfit)} cannot run in FP8 as stored. That takes linear layers or experts whose widths are "
                "multiples of 16, with one scheme and whole blocks of scales in matrices that are joined. "
                "Quantise the original model with fp8autocast.export instead."
            )
        modules = set(self.frozen.values())
        only_in_fp8 = [self.places[name].places for name in absent(self.places, self.plain)]
        if tied := [name for places in only_in_fp8 for name, (module, _) in places.items() if module not in modules]:
            raise CheckpointError(f"the model ties {some(tied)} to a weight that the checkpoint has only in FP8.")
        if already := [name for name in self.plain if self._is_frozen(name)]:
            raise CheckpointError(
                f"the model has frozen {some(already)}, and the checkpoint has not; pass an unquantised one."
            )
        self._gathered, self._converted = LastLink(self._gather), LastLink(self._convert)

    def _is_frozen(self, target: str) -> bool:
        module, attribute = self.places[target].places[target]
        return isinstance(module, FrozenModule) and attribute in module._frozen_names()

    def _require_all_paired(self, model: nn.Module, unused: list[str]) -> None:
        # Scales for an engine's cache, and parts that transformers lacks, such as a module for speculative decoding.
        known = set(self._checkpoint.manifest.get("unused", ()))
        known |= {name for name in unused if huggingface.predicts_more_tokens(self._checkpoint.config, name)}
        extra = [
            name
            for name in unused
            if not (name in known or CACHE_SCALE.search(name) or huggingface.ignores(model, name))
        ]
        if layers := [name.removesuffix(".weight") for name in extra if name in self._checkpoint.scaled]:
            raise CheckpointError(f"the model has no linear layer {some(layers)}.")
        if missing := absent(self.places, self._link_to):
            raise CheckpointError(f"the model has {some(missing)}, which the checkpoint lacks.")
        if extra:
            raise CheckpointError(f"the checkpoint has {some(extra)}, which the model lacks.")
        if twice := [name for link in self._links for name in link.targets if self._link_to[name] is not link]:
            raise CheckpointError(f"the checkpoint has {some(twice)} twice, under different names.")

    def _require_fitting(self, link: Link) -> None:
        checkpoint = self._checkpoint
        unscaled = [checkpoint.specs[name] for name in link.sources if name not in checkpoint.scaled]
        for name, found in link.targets.items():
            needed, (module, _) = Spec.of(self.places[name].tensor), self.places[name].places[name]
            for spec in [spec for spec in unscaled if spec.dtype != needed.dtype]:
                if layout.is_fp8(spec.dtype):
                    raise CheckpointError(
                        f"{name!r} is {spec}, but has no '*{checkpoint.dialect.weight_scale}' beside it."
                    )
                if not (layout.is_wide_float(spec.dtype) and layout.is_wide_float(needed.dtype)):
                    raise CheckpointError(f"{name!r} is {spec}, but the model needs {needed}.")
            shape = matrices_of(module)["weight"].shape if is_linear(module) and not unscaled else needed.shape
            if found.shape != shape:
                has = Spec(checkpoint.specs[next(iter(link.sources))].dtype, tuple(found.shape))
                raise CheckpointError(f"{name!r} is {has}, but the model needs the shape {list(shape)}.")

    def _checked(self, link: Link) -> bool:
        """Checks shapes, types and scales. Returns whether the link's targets can stay in FP8."""
        self._require_fitting(link)
        scaled = [name for name in link.sources if name in self._checkpoint.scaled]
        flipped = {name for name in link.targets if is_transposed(self.places[name].places[name][0])}
        for name in scaled:
            turned = link.only_transposes and link.sources[name].shape != next(iter(link.targets.values())).shape
            transposed = link.sources[name].dim() == 3 and bool(flipped) != turned
            self._stored[name] = _Stored(self._checkpoint.checked_scheme(name, transposed), transposed)
        schemes = {self._stored[name].scheme for name in scaled}
        if len(scaled) < len(link.sources) or len(schemes) != 1:
            return False
        if link.conversion is None:
            return True
        if link.only_transposes:  # a square matrix does not show which way it lies
            return len(set(link.sources[scaled[0]].shape[1:])) > 1
        rows = trace_rows(link, [name for name in scaled if self._stored[name].transposed], flipped)
        shapes = [
            (tensor.mT if self._stored[name].transposed else tensor).shape for name, tensor in link.sources.items()
        ]
        if rows is None or (BLOCKWISE in schemes and not keeps_blocks(shapes, rows)):
            return False
        self._rows |= rows
        return True

    def _to_freeze(self, model: nn.Module, in_fp8: set[str]) -> dict[str, nn.Module]:
        # With a filter, only what cannot run in FP8 gets a reason.
        able = [
            candidate
            for candidate in select_layers(model, (), lambda *_: True, True)
            if candidate.reason is None or isinstance(candidate.module, FrozenModule)
        ]
        return {
            name: candidate.module
            for candidate in able
            for name in candidate.names
            if not unfit_form(candidate.module)
            and all(layout.dotted(name, own) in in_fp8 for own in matrices_of(candidate.module))
        }

    def _encoded_source(self, name: str) -> Encoded:
        return self._checkpoint.encoded(name, *self._stored[name])

    def _gather(self, link: Link) -> Rows:
        return Rows([self._encoded_source(name) for name in link.sources])

    def encoded(self, target: str, device: torch.device) -> Encoded:
        link = self._link_to[target]
        if target in self._rows:
            parts = self._gathered(link).take(self._rows[target])
        else:
            parts = self._encoded_source(*link.sources)
        return parts.to(device, copy=target not in self._rows, memory_format=torch.contiguous_format)

    def _convert(self, link: Link) -> Tensors:
        return link.convert({name: self._checkpoint.shards.view(name) for name in link.sources})

    def values(self, target: str) -> Tensor:
        """They may lie on the file's pages."""
        return self._converted(self._link_to[target])[target]
