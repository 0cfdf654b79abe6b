"""Mixins that run a user's norm, feed-forward or attention module on the fused functions.

Each checks on every call that the module is still what conversion saw, and otherwise runs the module's own forward,
whose layers then compute in FP8 one by one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..formats import HIGH_PRECISION
from ..functional.mlp import feed_forward
from ..functional.norm import NormKind, normalize
from ..functional.stage import refuse_foreign_recomputation, scheme_of
from ..kernels import layout as L
from ..state import local
from ..torch_private import has_hooks, has_pre_hooks, versioned_view
from .linear import FP8Layer, as_matrix, output_dtype, shaped_like, stage_of, weight_of
from .origin import attach, norm_source
from .subclasses import is_plain


class Assumptions(NamedTuple):
    """What a module's forward read when it was recognised."""

    attributes: tuple[tuple[str, Any], ...] = ()
    children: tuple[tuple[str, type, Assumptions], ...] = ()  # those that fusing no longer calls

    def hold_for(self, module: nn.Module) -> bool:
        for name, value in self.attributes:
            if getattr(module, name, None) != value:
                return False
        for name, kind, assumptions in self.children:
            child = module._modules.get(name)
            if type(child) is not kind or child is None or has_hooks(child) or not assumptions.hold_for(child):
                return False
        return True


class NormPlan(NamedTuple):
    kind: NormKind
    width: int
    weight: str | None  # the parameters' names
    bias: str | None
    upcast_by_autocast: bool
    feeds_fp8: bool
    assumptions: Assumptions


class FeedForwardPlan(NamedTuple):
    layers: tuple[str, ...]  # gate, up and down; or up and down
    activation: int
    dropout: str | None  # a child that follows the last layer
    low_memory: bool
    assumptions: Assumptions


def _fusing(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    level = local.level
    one_tensor = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
    return level.enabled and not level.calibrating and one_tensor and is_plain(args[0])


def _fusable_weights(layers: Sequence[Any], stacked: int) -> list[Tensor] | None:
    """The layers' weights if they can run as one function, the first `stacked` of them as one weight."""
    weights: list[Tensor] = []
    for position, layer in enumerate(layers):
        if not isinstance(layer, FP8Layer) or has_pre_hooks(layer):
            return None
        site, first, weight = layer._fp8_site, layers[0]._fp8_site, weight_of(layer)
        weights.append(weight)
        if site.scheme != first.scheme or site.bank is not first.bank or weight.dtype != weights[0].dtype:
            return None
        misplaced = site.stack is None or site.stack is not first.stack or site.position != position
        if not is_plain(weight) or (1 < stacked > position and misplaced):
            return None
    scheme = scheme_of(layers[0]._fp8_site)
    step = L.TILE if scheme.weight.granularity > L.ROW else 16
    widths = [weight.shape[0 if position < stacked else 1] for position, weight in enumerate(weights)]
    return weights if scheme.symmetric and not any([width % step for width in widths]) else None


class FusedNorm(nn.Module):
    _fp8_plan: NormPlan

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        plan = self._fp8_plan
        # Inductor does better on short rows, such as an attention head's, which it fuses with their neighbours.
        if not _fusing(args, kwargs) or (
            torch.compiler.is_dynamo_compiling() and not plan.feeds_fp8 and plan.width < 512
        ):
            return super().forward(*args, **kwargs)
        x = args[0]
        weight, bias = (None if name is None else getattr(self, name) for name in (plan.weight, plan.bias))
        fits = x.dim() > 0 and x.shape[-1] == plan.width and x.dtype in HIGH_PRECISION and not x.is_meta
        for one in (weight, bias):
            fits = fits and (one is None or (is_plain(one) and one.dtype == x.dtype and one.device == x.device))
        if fits and plan.upcast_by_autocast and x.dtype != torch.float32:
            fits = not torch.is_autocast_enabled(x.device.type)
        if not (fits and plan.assumptions.hold_for(self)):
            return super().forward(x)
        y, source = normalize(as_matrix(x), weight, bias, plan.kind)
        y = shaped_like(y, x)
        return attach(y, source) if plan.feeds_fp8 and not has_hooks(self) else y


class FusedFeedForward(nn.Module):
    _fp8_plan: FeedForwardPlan

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        plan = self._fp8_plan
        if not _fusing(args, kwargs):
            return super().forward(*args, **kwargs)
        x = args[0]
        layers: list[Any] = [self._modules.get(name) for name in plan.layers]
        weights = _fusable_weights(layers, len(layers) - 1)
        if weights is None or any([has_hooks(layer) for layer in layers]) or not plan.assumptions.hold_for(self):
            return super().forward(x)
        biases = [layer.bias for layer in layers]
        refuse_foreign_recomputation(layers[0]._fp8_site)
        dtype, origin = output_dtype(x, weights[0]), None if has_pre_hooks(self) else norm_source(x)
        stages = stage_of(layers[:-1], x.device), stage_of(layers[-1:], x.device)
        y = feed_forward(as_matrix(x), weights, biases, stages, plan.activation, plan.low_memory, dtype, origin)
        return shaped_like(y, x) if plan.dropout is None else getattr(self, plan.dropout)(shaped_like(y, x))


def share_input(module: nn.Module, layers: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The module's arguments, with the one that the layers will read marked as theirs to share."""
    width, values = weight_of(layers[0]).shape[1], [*args, *kwargs.values()]
    inputs = [x for x in values if isinstance(x, Tensor) and x.dim() > 0 and x.is_floating_point() and is_plain(x)]
    # With a second tensor of that width this may be cross-attention, whose layers do not share an input.
    inputs = [x for x in inputs if x.dim() == inputs[0].dim() and x.shape[-1] == width]
    if not inputs or not all([x is inputs[0] for x in inputs]):
        return args, kwargs
    x = inputs[0]
    # A new view, so that nothing stays attached to the caller's tensor.
    shared = attach(versioned_view(x), None if has_pre_hooks(module) else norm_source(x), layers)
    args = tuple([shared if value is x else value for value in args])
    return args, {name: shared if value is x else value for name, value in kwargs.items()}


class SharedInput(nn.Module):
    """A module, such as attention, that passes its input to several layers. Its own forward always runs."""

    _fp8_plan: tuple[str, ...]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        level = local.level
        layers: tuple[Any, ...] = tuple([self._modules.get(name) for name in self._fp8_plan])
        if not level.enabled or level.calibrating or _fusable_weights(layers, len(layers)) is None:
            return super().forward(*args, **kwargs)
        args, kwargs = share_input(self, layers, args, kwargs)
        return super().forward(*args, **kwargs)
