"""What an export holds: which modules are in FP8, under which names, and which names loaders must leave alone."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..conversion.selection import is_linear, select_layers
from ..errors import ConversionError
from ..inference.choice import Choice, is_transposed, matrices_of
from ..inference.encoding import BLOCKWISE, ROWWISE, STATIC
from ..inference.frozen import FrozenModule
from ..inference.plan import scheme_for
from ..text import some
from . import engines, huggingface, layout, links
from .dialects import dialect_for
from .layout import CheckpointError, Spec
from .links import Link, Tensors
from .rows import keeps_blocks, trace_rows


def _require_exportable(model: Any) -> None:
    if any("lora_" in name for name, _ in model.named_modules()) and hasattr(model, "peft_config"):
        raise CheckpointError("The layout cannot express LoRA adapters; export model.merge_and_unload() instead.")
    is_rescaled = huggingface.is_pretrained(model) and getattr(model.base_model, "layers_are_rescaled", False)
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
        self.for_engines = huggingface.is_pretrained(model)
        self.config = huggingface.config_of(model)
        self.cautions: list[str] = []
        self.places = {name: tied for tied in layout.tensors_of(model) for name in tied.places}
        self._all_links = self._find_links()
        self._link_from = {name: link for link in self._all_links for name in link.sources}
        self._rows: dict[str, Tensors | None] = {}
        self._narrow()
        # The module and the attribute of each FP8 weight.
        self.owners = {
            layout.dotted(name, attribute): (name, attribute)
            for name, module in choice.modules.items()
            for attribute in matrices_of(module)
        }
        written = self.owners.keys() | {self._name_to_write(tied) for tied in self.places.values()}
        self.links = [link for link in self._all_links if not written.isdisjoint(link.sources)]

    def _find_links(self) -> list[Link]:
        if lazy := [name for name, tied in self.places.items() if nn.parameter.is_lazy(tied.tensor)]:
            raise CheckpointError(f"{some(lazy)} have no shape yet; run the model once.")
        tensors = {name: Spec.of(tied.tensor).on_meta() for name, tied in self.places.items()}
        if not self.for_engines:
            return links.same_names(tensors)
        # Conversions ask the model for parameters, which a frozen one lacks.
        is_stock = huggingface.stock_class(self.model) is not None
        plain = huggingface.build(self.config, len(tensors), torch.float32) if is_stock else self.model
        return links.to_disk(plain, tensors, split_experts=self.scheme != BLOCKWISE)

    def _name_to_write(self, tied: layout.Tied) -> str | None:
        """Of a tensor with several: one that loaders do not fill from another."""
        copies = getattr(self.model, "all_tied_weights_keys", None) or ()
        in_fp8 = {tied.places[name] for name in tied.places if name in self.owners}
        plain = [name for name, place in tied.places.items() if place not in in_fp8]
        return min(plain, key=lambda name: name in copies, default=None)

    def _module_of(self, name: str) -> nn.Module:
        return self.places[name].places[name][0]

    def rows(self, link: Link) -> Tensors | None:
        """Where the rows of a converted weight go."""
        first = next(iter(link.sources))
        if first not in self._rows:
            transposed = [name for name in link.sources if is_transposed(self._module_of(name))]
            self._rows[first] = trace_rows(link, transposed, ())
        return self._rows[first]

    def _obstacle(self, name: str, module: nn.Module, names: list[str]) -> str | None:
        """Why the file cannot hold the module in FP8."""
        if is_linear(module) and (not isinstance(module, nn.Linear) or hasattr(module, "nf")):
            return "the layout cannot express Conv1D layers"
        if len(names) > 1:
            return "the layout cannot express layers with several names"
        for link in [self._link_from[layout.dotted(name, one)] for one in matrices_of(module)]:
            if not all(one.dim() == 2 and target.endswith(".weight") for target, one in link.targets.items()):
                return "engines cannot read FP8 in the form that it has on disk"
            if link.conversion is None:
                continue
            if is_linear(module) and self.scheme != ROWWISE:
                return "transformers splits or joins it as it loads, which only row scales survive"
            shapes = [matrices_of(self._module_of(one))[one.rpartition(".")[2]].shape for one in link.sources]
            if (rows := self.rows(link)) is None or (self.scheme == BLOCKWISE and not keeps_blocks(shapes, rows)):
                return "its scales would not fit the matrices that it has on disk"
        return None

    def _narrow(self) -> None:
        choice, frozen = (
            self.choice,
            {name for name, one in self.choice.modules.items() if isinstance(one, FrozenModule)},
        )
        if self.for_engines:
            names = {one.name: one.names for one in select_layers(self.model, experts=True)}
            decoded: dict[str, list[str]] = {}
            misread: dict[str, list[str]] = {}
            for name, module in list(choice.modules.items()):
                if reason := self._obstacle(name, module, names[name]):
                    choice.keep(name, reason)
                    decoded.setdefault(reason, []).extend({name} & frozen)
                elif reason := engines.objection(self.model, name, module, self.scheme):
                    misread.setdefault(reason, []).append(name) if name in frozen else choice.keep(name, reason)
            self._keep_groups_whole({name for names in decoded.values() for name in names})
            self.cautions += [
                f"{some(names)} are frozen, but written dequantised: {why}." for why, names in decoded.items() if names
            ]
            self.cautions += [
                f"{some(names)} are frozen, and so written in FP8, although {why}." for why, names in misread.items()
            ]
        if not choice.modules:
            first = {reason: name for name, reason in reversed(choice.kept.items())}
            why = "".join(f" {name!r}: {reason}." for reason, name in list(first.items())[::-1][:4])
            remedy = " Try scheme='rowwise'." * (self.scheme == BLOCKWISE)
            raise CheckpointError(
                f"The model has no layer that can go to FP8, so there is nothing to export.{why}{remedy}"
            )

    def _keep_groups_whole(self, decoded: set[str]) -> None:
        modules = self.choice.modules
        groups = engines.bonds(self.model, [*modules, *self.choice.kept])
        joined = [link.sources for link in self._all_links if len(link.sources) > 1]
        groups += [([name.rpartition(".")[0] for name in names], "the file joins") for names in joined]
        count = None
        while count != len(modules):  # a layer kept for one group may break another
            count = len(modules)
            for group, bond in groups:
                cause = next((name for name in group if name not in modules), None)
                for name in dict.fromkeys(name for name in group if name in modules) if cause else ():
                    if isinstance(modules[name], FrozenModule) and cause not in decoded:
                        raise ConversionError(
                            f"Layer {name!r} is frozen in FP8 and {cause!r} is not, but {bond} the two. "
                            "Export the original model, or skip both when quantising."
                        )
                    self.choice.keep(name, f"{bond} it with {cause}, which is kept")

    def in_fp8(self, link: Link) -> bool:
        return next(iter(link.sources)) in self.owners

    def scheme_of(self, link: Link) -> str:
        return scheme_for(self._module_of(next(iter(link.sources))), self.scheme)

    def is_stored_transposed(self, link: Link) -> bool:
        return link.conversion is None and is_transposed(self._module_of(next(iter(link.sources))))

    def specs(self, link: Link, target: str) -> dict[str, Spec]:
        """Of what is written for one of the link's targets."""
        spec, module = Spec.of(link.targets[target]), self._module_of(next(iter(link.sources)))
        if not self.in_fp8(link):
            return {target: spec}
        shape = (
            tuple(matrices_of(module)["weight"].shape) if link.conversion is None and is_linear(module) else spec.shape
        )
        suffix = dialect_for(self.scheme).suffix
        return layout.encoded_specs(target, shape, self.scheme_of(link), suffix, self.is_stored_transposed(link))

    def on_disk(self, name: str) -> list[str]:
        return list(self._link_from[name].targets)

    def rowwise_patterns(self) -> list[str]:
        has_experts = not all(map(is_linear, self.choice.modules.values()))
        return [engines.EXPERT_LAYERS] if has_experts and self.scheme == STATIC else []

    def ignored(self, unused: dict[str, Tensor]) -> dict[str, str]:
        """Every name under which a loader may look for a matrix that is not in FP8, and why it is not."""
        kept = self.choice.kept
        reasons = {
            name: kept[one.name]
            for one in select_layers(self.model, experts=True)
            if one.name in kept
            for name in one.names
        }
        if not self.for_engines:
            return reasons
        found = dict(reasons)
        for link in [link for link in self._all_links if not self.in_fp8(link)]:
            first = next(iter(link.sources))
            if not isinstance(self._module_of(first), nn.Embedding):
                reason = reasons.get(first.rpartition(".")[0], "not a linear layer")
                found |= {one: reason for both in (link.sources, link.targets) for one in self._names_of_matrices(both)}
        found |= dict.fromkeys(self._names_of_matrices(unused), "the model does not use it")
        if self.scheme == BLOCKWISE:  # this method has no patterns, and names a layer's experts together
            return {
                alias: why
                for name, why in found.items()
                for one in {name, engines.expert_stack(name) or name}
                for alias in engines.aliases(one)
            }
        everywhere = not any(
            engines.expert_stack(one) for link in self.links if self.in_fp8(link) for one in link.targets
        )
        result = {}
        for name, why in found.items():
            if stack := name if name.endswith(".experts") else engines.expert_stack(name):
                result[engines.EXPERT_LAYERS if everywhere else engines.pattern_for_experts(stack)] = why
            if not engines.expert_stack(name):
                result |= dict.fromkeys(engines.aliases(name), why)
        return result

    @staticmethod
    def _names_of_matrices(tensors: Tensors) -> list[str]:
        """Of the modules that hold them."""
        is_matrix = {name: one.dim() == 2 and name.endswith(".weight") for name, one in tensors.items()}
        return [
            name.rpartition(".")[0]
            for name, one in tensors.items()
            if is_matrix[name] or (one.dim() == 3 and ".experts." in name)
        ]
