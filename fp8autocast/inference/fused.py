"""Mixins that run a user's attention or feed-forward module on stacks of frozen layers.

Each checks on every call that the module is still what it was, and otherwise runs its layers one by one.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from ..conversion.fusion import Fusions, plan_fusions
from ..functional.quantize import Source
from ..kernels import layout as L
from ..nn.adoption import adopt, set_class
from ..nn.fused import FeedForwardPlan, FusedFeedForward, SharedInput, share_input
from ..nn.linear import as_matrix, shaped_like
from ..torch_private import has_hooks
from .encoding import cast, forward_product, weight_operand
from .linear import FrozenLinear, needs_gradient
from .stack import restack, stack_of


class _Stacking(nn.Module):
    _fp8_stacked: tuple[str, ...]

    def _stacked_layers(self) -> tuple[Any, ...]:
        return tuple([self._modules.get(name) for name in self._fp8_stacked])

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._apply(*args, **kwargs)
        _restack(self)
        return result


def _restack(module: Any, *_: Any) -> None:
    restack(module._stacked_layers())


class FrozenFeedForward(_Stacking):
    """Four launches: cast, gate and up, activation and cast, down."""

    _fp8_plan: FeedForwardPlan

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        plan, ups = self._fp8_plan, self._stacked_layers()
        stack, down = stack_of(ups), self._modules.get(plan.layers[-1])
        one_tensor = len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and not needs_gradient(args[0])
        if stack is None or not one_tensor or not isinstance(down, FrozenLinear) or not plan.assumptions.hold_for(self):
            return super().forward(*args, **kwargs)
        x = args[0]
        if any([has_hooks(layer) for layer in (*ups, down)]) or (down.bias is not None and needs_gradient(down.bias)):
            return super().forward(x)
        dtype = ups[0].output_dtype(x)
        pre = stack.multiply(ups, as_matrix(x), dtype)
        hidden = cast(Source([pre], L.ACTIVATION, plan.activation), down.input_info)
        y = shaped_like(forward_product(hidden, weight_operand(down.weight, down.weight_scale), dtype, down.bias), x)
        return y if plan.dropout is None else getattr(self, plan.dropout)(y)


class FrozenSharedInput(_Stacking):
    """A module, such as attention, that passes its input to several layers. Its own forward always runs."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        layers = self._stacked_layers()
        if stack_of(layers) is not None:
            args, kwargs = share_input(self, layers, args, kwargs)
        return super().forward(*args, **kwargs)


def _adopted_mixin(module: nn.Module) -> type | None:
    return vars(type(module)).get("_fp8_bases", (None,))[0]


def find_fusions(model: nn.Module, layers: Collection[nn.Module]) -> Fusions:
    """The fusions around `layers`, including those that `convert` has already found. Changes nothing."""
    members = set(layers)
    fusions = plan_fusions(model, members)
    for module in model.modules():
        mixin, plan = _adopted_mixin(module), module.__dict__.get("_fp8_plan", ())
        if mixin in (FusedFeedForward, FrozenFeedForward):
            if all(module._modules.get(name) in members for name in plan.layers):
                fusions.feed_forwards[module] = plan
                continue
            plan = plan.layers[:-1]
        if mixin in (FusedFeedForward, SharedInput):
            names = tuple(name for name in plan if module._modules.get(name) in members)
            if len(names) > 1:
                fusions.shared_inputs[module] = names
    return fusions


def apply_fusions(model: nn.Module, fusions: Fusions) -> None:
    for mixin, plans in ((FrozenSharedInput, fusions.shared_inputs), (FrozenFeedForward, fusions.feed_forwards)):
        for module, plan in plans.items():
            if not isinstance(module, _Stacking):
                module.register_load_state_dict_post_hook(_restack)
            if _adopted_mixin(module) is not None:
                set_class(module, type(module)._fp8_bases[1])  # type: ignore[attr-defined]
            stacked = plan.layers[:-1] if isinstance(plan, FeedForwardPlan) else plan
            module.__dict__.update(_fp8_plan=plan, _fp8_stacked=stacked)
            adopt(module, mixin)
    for module in model.modules():
        if isinstance(module, _Stacking):
            _restack(module)
