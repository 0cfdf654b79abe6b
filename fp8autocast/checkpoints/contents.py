"""What an export holds: which modules are in FP8, and under which names."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import nn

from ..conversion.selection import is_linear, select_layers
from ..inference.choice import Choice, is_transposed, matrices_of
from ..inference.frozen import FrozenModule
from ..inference.plan import scheme_for
from ..kernels.enums import TILE
from ..nn.layers import is_pretrained
from ..tensor.encoding import BLOCKWISE, ROWWISE, STATIC
from ..text import some
from . import engines, huggingface, layout, links
from .dialects import dialect_for
from .layout import CheckpointError, Spec
from .links import LastLink, Link, Tensors
from .rows import keeps_blocks, trace_rows


def _require_exportable(model: Any) -> None:
    is_rescaled = is_pretrained(model) and getattr(model.base_model, "layers_are_rescaled", False)
    if is_rescaled and model.config.rescale_every:
        raise CheckpointError(
            "This RWKV model has divided its weights for inference, and a loader would divide them again. "
            "Export it row-wise before it has run, or use quantize_model_fp8."
        )


class Contents:
    """Narrows the choice to what a file can hold and loaders can read. Needs only shapes, and changes no model."""

    def __init__(self, model: nn.Module, scheme: str, choice: Choice) -> None:
        _require_exportable(model)
        self.model, self.scheme, self.choice = model, scheme, choice
        self.for_engines = is_pretrained(model)
        self.config = huggingface.config_of(model)
        self.cautions: list[str] = []
        self.places = {name: tied for tied in layout.tensors_of(model) for name in tied.places}
        self.all_links = self._find_links()
        self._link_from = {name: link for link in self.all_links for name in link.sources}
        self.rows = LastLink(self._trace_rows)
        if self.for_engines:
            self._narrow()
        self._require_something()
        if self.for_engines:
            self._require_loadable()
        # The module and the attribute of each FP8 weight.
        self.owners = {
            layout.dotted(name, attribute): (name, attribute)
            for name, module in choice.modules.items()
            for attribute in matrices_of(module)
        }
        written = self.owners.keys() | {self._name_to_write(tied) for tied in self.places.values()}
        self.links = [link for link in self.all_links if not written.isdisjoint(link.sources)]

    def _find_links(self) -> list[Link]:
        if lazy := [name for name, tied in self.places.items() if nn.parameter.is_lazy(tied.tensor)]:
            raise CheckpointError(f"{some(lazy)} have no shape yet; run the model once.")
        tensors = {name: Spec.of(tied.tensor).on_meta() for name, tied in self.places.items()}
        if not self.for_engines:
            return links.same_names(tensors)
        # transformers takes a class of ours for custom code, which has no conversions.
        is_stock = huggingface.stock_class(self.model) is not None
        plain = huggingface.build(self.config, len(tensors), torch.float32) if is_stock else self.model
        return links.to_disk(plain, tensors, self.scheme != BLOCKWISE, getattr(self.model, "_weight_conversions", None))

    def _name_to_write(self, tied: layout.Tied) -> str | None:
        """Of a tensor with several: one that loaders do not fill from another."""
        copies = getattr(self.model, "all_tied_weights_keys", None) or ()
        in_fp8 = {tied.places[name] for name in tied.places if name in self.owners}
        plain = [name for name, place in tied.places.items() if place not in in_fp8]
        return min(plain, key=lambda name: name in copies, default=None)

    def module_of(self, name: str) -> nn.Module:
        return self.places[name].places[name][0]

    def _trace_rows(self, link: Link) -> Tensors | None:
        return trace_rows(link, [name for name in link.sources if is_transposed(self.module_of(name))], ())

    def _obstacle(self, name: str, module: nn.Module, names: list[str]) -> str | None:
        """Why the file cannot hold the module in FP8."""
        if is_linear(module) and (not isinstance(module, nn.Linear) or hasattr(module, "nf")):
            return "the layout cannot express Conv1D layers"
        if len(names) > 1:
            return "the layout cannot express layers with several names"
        for link in [self._link_from[layout.dotted(name, matrix)] for matrix in matrices_of(module)]:
            are_layers = all(
                tensor.dim() == 2 and target.endswith(".weight") for target, tensor in link.targets.items()
            )
            if not (are_layers and (is_linear(module) or all(map(engines.expert_stack, link.targets)))):
                return "engines cannot read FP8 in the form that it has on disk"
            if link.conversion is None:
                continue
            if is_linear(module) and self.scheme != ROWWISE:
                return "transformers splits or joins it as it loads, which only row scales survive"
            shapes = [matrices_of(self.module_of(source))[source.rpartition(".")[2]].shape for source in link.sources]
            if (rows := self.rows(link)) is None or (self.scheme == BLOCKWISE and not keeps_blocks(shapes, rows)):
                return "its scales would not fit the matrices that it has on disk"
        return None

    def _has_experts(self) -> bool:
        return not all(map(is_linear, self.choice.modules.values()))

    def _narrow(self) -> None:
        names = {candidate.name: candidate.names for candidate in select_layers(self.model, experts=True)}
        frozen = [name for name, module in self.choice.modules.items() if isinstance(module, FrozenModule)]
        has_experts = self._has_experts()  # of the choice before it is narrowed
        for name, module in list(self.choice.modules.items()):
            obstacle = self._obstacle(name, module, names[name])
            if reason := obstacle or engines.objection(self.model, name, module, self.scheme, has_experts):
                self.choice.keep(name, reason)
        for name in [*engines.too_narrow_to_fuse(self.choice.modules)] if self.scheme == BLOCKWISE else ():
            self.choice.keep(name, f"engines fuse it, and its width is no multiple of {TILE}")
        self._keep_groups_whole()
        decoded: dict[str, list[str]] = {}
        for name in [name for name in frozen if name in self.choice.kept]:
            reason = re.sub(r"\.\d+\.", ".*.", self.choice.kept[name])  # one warning for all the numbered layers
            decoded.setdefault(reason, []).append(name)
        self.cautions += [f"{some(names)}: frozen, but written dequantised: {why}." for why, names in decoded.items()]

    def _require_something(self) -> None:
        if self.choice.modules:
            return
        examples = {reason: name for name, reason in self.choice.kept.items()}
        why = "".join(f" {name!r}: {reason}." for reason, name in list(examples.items())[:4])
        remedy = " Try scheme='rowwise'." if self.scheme == BLOCKWISE and re.search(f"of {TILE}|{ROWWISE}", why) else ""
        raise CheckpointError(f"The model has no layer that can go to FP8, so there is nothing to export.{why}{remedy}")

    def _require_loadable(self) -> None:
        """Some of transformers' own conversions break once a checkpoint has any quantization_config."""
        layers = [f"{name}.weight" for name, module in self.choice.modules.items() if is_linear(module)]
        for pattern in links.split_weights(self.model):
            if self.scheme == BLOCKWISE or not any(re.search(f"{pattern}$", name) for name in layers):
                raise CheckpointError(
                    f"transformers splits {pattern!r} off another tensor, which fails in a quantised checkpoint unless "
                    "that is a row-wise linear layer. Pass scheme='rowwise' and a filter_fn that chooses it, "
                    "or use quantize_model_fp8."
                )
        renamed = [name for link in self.all_links for name in link.targets if name not in link.sources]
        is_exempt = self.config.get("model_type", "").startswith("inkling2")  # from the renaming of ".scale"
        if (
            self.scheme == BLOCKWISE
            and not is_exempt
            and (scales := [name for name in renamed if name.endswith(".scale")])
        ):
            raise CheckpointError(
                f"transformers would take {some(scales)} for scales of blocks; pass scheme='rowwise'."
            )

    def _keep_groups_whole(self) -> None:
        modules = self.choice.modules
        groups = engines.bonds(self.model, [*modules, *self.choice.kept])
        joined = [link.sources for link in self.all_links if len(link.sources) > 1]
        groups += [([name.rpartition(".")[0] for name in names], "the file joins") for names in joined]
        count = None
        while count != len(modules):  # a layer kept for one group may break another
            count = len(modules)
            for group, bond in groups:
                cause = next((name for name in group if name not in modules), None)
                for name in dict.fromkeys(name for name in group if name in modules) if cause else ():
                    self.choice.keep(name, f"{bond} it with {cause}, which is kept")

    def in_fp8(self, link: Link) -> bool:
        return next(iter(link.sources)) in self.owners

    def scheme_of(self, link: Link) -> str:
        return scheme_for(self.module_of(next(iter(link.sources))), self.scheme)

    def is_stored_transposed(self, link: Link) -> bool:
        return link.conversion is None and is_transposed(self.module_of(next(iter(link.sources))))

    def specs(self, link: Link, target: str) -> dict[str, Spec]:
        """Of what is written for one of the link's targets."""
        spec, module = Spec.of(link.targets[target]), self.module_of(next(iter(link.sources)))
        if not self.in_fp8(link):
            return {target: spec}
        is_whole_layer = link.conversion is None and is_linear(module)  # a Conv1D's is stored as [out, in] too
        shape = tuple(matrices_of(module)["weight"].shape) if is_whole_layer else spec.shape
        scales = dialect_for(self.scheme).scale_names(target)
        return layout.encoded_specs(target, shape, self.scheme_of(link), scales, self.is_stored_transposed(link))

    def on_disk(self, name: str) -> list[str]:
        return list(self._link_from[name].targets)

    def rowwise_patterns(self) -> list[str]:
        return [engines.EXPERT_LAYERS] if self._has_experts() and self.scheme == STATIC else []
