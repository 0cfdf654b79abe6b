"""torch's tensor-parallel styles redistribute in two hooks on each layer. A fusion runs those around itself instead."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch import Tensor, nn

from . import forward_hooks, has_backward_hooks, has_own_forward

COLWISE, ROWWISE = "ColwiseParallel", "RowwiseParallel"
_STYLE_MODULES = ("torch.distributed.tensor.parallel.style", "fp8autocast.distributed.styles")


def _style_function(hooks: list[Any], name: str) -> functools.partial[Any] | None:
    if len(hooks) != 1 or getattr(hooks[0], "__module__", "") != "torch.distributed.tensor._api":
        return None
    found = inspect.getclosurevars(hooks[0]).nonlocals.get(name)
    return found if type(found) is functools.partial and found.func.__module__ in _STYLE_MODULES else None


def parallel_style(layer: nn.Module) -> tuple[str, str, bool] | None:
    """If a style's hooks are all that the layer has: the style, what it does to the input, and whether the side that
    faces a feed-forward block's activation stays sharded by features, in plain tensors."""
    before, after = forward_hooks(layer)
    prepare, finish = _style_function(before, "input_fn"), _style_function(after, "output_fn")
    if prepare is None or finish is None or has_backward_hooks(layer) or has_own_forward(layer):
        return None
    style = next((style for style in (COLWISE, ROWWISE) if f"{style}." in prepare.func.__qualname__), None)
    if style is None:
        return None
    layouts, is_local = finish.args if style == COLWISE else (prepare.args[0], True)
    by_features = [getattr(layout, "dim", None) for layout in layouts] == [-1] and is_local
    return style, f"{prepare.func.__qualname__}{prepare.args}", by_features


def redistribute_input(layer: nn.Module, x: Tensor) -> Tensor:
    (hook,), _ = forward_hooks(layer)
    return hook(layer, (x,))


def redistribute_output(layer: nn.Module, y: Tensor) -> Tensor:
    _, (hook,) = forward_hooks(layer)
    return hook(layer, (), y)
