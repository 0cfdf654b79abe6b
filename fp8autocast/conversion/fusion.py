"""Plans a model's fusions without changing it, then applies them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..kernels import layout as L
from ..nn.adoption import adopt, overrides_forward
from ..nn.fused import FeedForwardPlan, FusedFeedForward, FusedNorm, NormPlan, SharedInput
from ..nn.layers import stack
from ..nn.linear import Linear, weight_of
from .probing import laboratory
from .recognition import Flow, recognise_feed_forward, recognise_norm

MIXINS = (FusedNorm, FusedFeedForward, SharedInput)


@dataclass
class Fusions:
    norms: dict[nn.Module, NormPlan] = field(default_factory=dict)
    feed_forwards: dict[nn.Module, FeedForwardPlan] = field(default_factory=dict)
    shared_inputs: dict[nn.Module, tuple[str, ...]] = field(default_factory=dict)

    def stacks(self) -> list[list[Any]]:
        names = self.shared_inputs | {module: plan.layers[:-1] for module, plan in self.feed_forwards.items()}
        return [[module._modules[name] for name in members] for module, members in names.items() if len(members) > 1]

    def apply(self, low_memory: bool) -> None:
        for layers in self.stacks():
            stack(layers)
        feed_forwards = {module: plan._replace(low_memory=low_memory) for module, plan in self.feed_forwards.items()}
        planned: tuple[dict[nn.Module, Any], ...] = self.norms, feed_forwards, self.shared_inputs
        for mixin, plans in zip(MIXINS, planned, strict=True):
            for module, plan in plans.items():
                module.__dict__["_fp8_plan"] = plan
                adopt(module, mixin)


def _has_own_forward(layer: nn.Module) -> bool:
    return isinstance(layer, Linear) and type(layer).forward is not Linear.forward


def _children_among(module: nn.Module, layers: set[nn.Module]) -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_children() if child in layers}


def _siblings(module: nn.Module, children: dict[str, nn.Module]) -> tuple[str, ...]:
    for width in dict.fromkeys(weight_of(child).shape[1] for child in children.values()):
        readers = dict.fromkeys(Flow(module, children, set(), width).readers.get("", ()))
        shapes = {name: weight_of(children[name]).shape for name in readers if name in children}
        names = tuple(name for name, (outputs, inputs) in shapes.items() if inputs == width and outputs % 16 == 0)
        if len(names) > 1:
            return names[: L.MAX_PARTS]
    return ()


def _link_norms(module: nn.Module, layers: set[nn.Module], fusions: Fusions) -> None:
    norms = {name: child for name, child in module.named_children() if child in fusions.norms}
    overwritten: set[nn.Module] = set()
    for width in {fusions.norms[norm].width for norm in norms.values()}:
        flow = Flow(module, _children_among(module, layers), set(norms), width)
        overwritten |= {norms[name] for name in flow.overwritten_norms()}
        for name, norm in norms.items():
            fed = [module._modules[reader] for reader in flow.readers.get(name, ())]
            if any(one in layers or one in fusions.feed_forwards or one in fusions.shared_inputs for one in fed):
                fusions.norms[norm] = fusions.norms[norm]._replace(feeds_fp8=True)
    # A fused norm keeps its input for backward, where the module's own forward may keep a copy.
    for norm in overwritten:
        del fusions.norms[norm]


def plan_fusions(model: nn.Module, layers: set[nn.Module]) -> Fusions:
    """The fusions around `layers`, which are about to be converted."""
    fusions, free = Fusions(), {layer for layer in layers if not _has_own_forward(layer)}
    modules = [one for one in model.modules() if not isinstance(one, MIXINS) and not overrides_forward(one)]
    with laboratory():
        for module in modules if layers else ():
            children = _children_among(module, free)
            if norm := recognise_norm(module):
                fusions.norms[module] = norm
            elif plan := recognise_feed_forward(module, children):
                fusions.feed_forwards[module] = plan
                free -= set(children.values())
            elif len(children) > 1 and (names := _siblings(module, children)):
                fusions.shared_inputs[module] = names
                free -= {children[name] for name in names}
        for module in model.modules():
            _link_norms(module, layers, fusions)
    return fusions
