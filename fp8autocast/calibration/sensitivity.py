"""`rank_sensitivity`: how much each layer's FP8 error changes the model's output.

A layer's own relative error is about the same everywhere, so it ranks nothing. What differs is how much of it reaches
the output. One backward pass of a random probe measures that for all layers at once: with g the probe's gradient at a
layer's output and d the layer's FP8 error, the sum over tokens of (g . d)^2 estimates the squared change of the output.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..autocast import fp8_autocast
from ..errors import RecipeError
from ..functional.autograd import linear
from ..functional.weights import FrozenWeight
from ..inference.choice import LayerName, unwrapped
from ..inference.linear import frozen_call
from ..inference.plan import CalibrationError, Plan, plan_for_linear_layers
from ..kernels.quantized import as_matrix
from ..nn.base import weight_of
from ..tensor.encoding import ROWWISE, stats_for
from ..text import some, table
from .batches import NO_BATCHES, Forward, call, check_arguments, evaluating, input_of, with_progress
from .padding import Padding
from .uses import WeightUses


class Sensitivity(NamedTuple):
    layers: tuple[str, ...]  # one layer, or siblings that go to FP8 together; usable as `skip`
    error: float  # for logits, KL divergence per prediction; otherwise the output's relative squared error
    share: float  # of the weights that could go to FP8


@dataclass(frozen=True, repr=False)
class Ranking:
    rows: list[Sensitivity]  # worst first

    def worst(self, share: float) -> list[str]:
        """A `skip` list that avoids the most error while keeping at most `share` of the weights in high precision."""
        if isinstance(share, bool) or not isinstance(share, numbers.Real) or not 0 <= share <= 1:
            raise RecipeError(f"share={share!r} is not valid; pass a fraction of the weights, from 0 to 1.")
        names, left = list[str](), float(share) + 1e-9
        for row in sorted(self.rows, key=lambda row: -row.error / row.share):
            if row.share <= left:
                names += row.layers
                left -= row.share
        return names

    def __repr__(self) -> str:
        total = sum(row.error for row in self.rows) or 1.0
        rows = [(_label(row), f"{row.error:.2e}", f"{row.error / total:.1%}", f"{row.share:.1%}") for row in self.rows]
        return table(("layers", "error", "of all error", "of weights"), rows, right=(1, 2, 3))


def _label(row: Sensitivity) -> str:
    return ", ".join([row.layers[0] or "(root)", *(name.rpartition(".")[2] for name in row.layers[1:])])


class _Tap(torch.autograd.Function):
    """Hands a layer's input and output gradient to `score`. `anchor` makes autograd come here, and skip weights."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, anchor: Tensor, score: Any) -> Tensor:
        ctx.x, ctx.score = x.clone(), score
        return y.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        ctx.score(as_matrix(ctx.x), as_matrix(dy))
        return dy, None, torch.zeros((), dtype=torch.float32, device="cpu"), None


def _squared_change(plan: Plan, name: str, x: Tensor, dy: Tensor) -> float:
    weight, scale, input_scale = plan.encode(name)
    with torch.autocast(x.device.type, enabled=False):
        call = frozen_call(FrozenWeight([weight], scale), stats_for(input_scale), x.float(), (weight, None))
        (rounded,) = linear(x, (weight, None), call, None)
        exact = x.float() @ weight_of(plan.modules[name]).float().t()
    return float(((rounded - exact) * dy).sum(1).double().square().sum())


def _probe(result: Any, generator: torch.Generator, padding: Padding) -> tuple[Tensor, Tensor]:
    """The model's output, and a random direction whose covariance is the metric on it."""
    is_logits = isinstance(result, Mapping) and isinstance(result.get("logits"), Tensor)
    parts = [result["logits"]] if is_logits else list(result.values()) if isinstance(result, Mapping) else result
    parts = parts if isinstance(parts, (list, tuple)) else [parts]
    output = next((part for part in parts if isinstance(part, Tensor) and part.requires_grad), None)
    if output is None:
        raise CalibrationError(
            f"The model returned a {type(result).__name__} with no differentiable tensor in it. "
            "Pass forward=lambda model, batch: ..., which returns the output that matters."
        )
    values = output.detach().to(torch.float32, copy=True)
    signs = torch.empty(values.shape, device="cpu").bernoulli_(0.5, generator=generator).to(values) * 2 - 1
    if (mask := padding.mask_for("decoder", values)) is not None:
        values[~mask], signs[~mask] = 0, 0
    if not is_logits or values.shape[-1] == 1:
        return output, signs / values.norm().clamp(min=1e-30)
    # Covariance diag(p) - p p^T, the curvature of KL divergence.
    probabilities = values.softmax(-1)
    weighted = probabilities.sqrt() * signs
    direction = weighted - probabilities * weighted.sum(-1, keepdim=True)
    return output, direction / (2 * padding.removed("decoder", values)[..., 0].numel()) ** 0.5


def _measure(model: nn.Module, plan: Plan, batches: Iterable[Any], forward: Forward) -> dict[str, float]:
    errors, count, generator = dict[str, float](), 0, torch.Generator().manual_seed(0)
    uses = WeightUses(plan.modules)
    called: set[nn.Module] = set()
    anchor = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
    with evaluating(model) as hooks, torch.enable_grad(), fp8_autocast(enabled=False):
        padding = Padding(model, hooks)
        for name, layer in plan.modules.items():

            def score(x: Tensor, dy: Tensor, name: str = name) -> None:
                errors[name] = errors.get(name, 0.0) + _squared_change(plan, name, x, dy)

            def tap(layer: Any, args: Any, kwargs: Any, y: Tensor, score: Any = score) -> Tensor:
                called.add(layer)
                return _Tap.apply(y, input_of(args, kwargs), anchor, score)

            hooks.enter_context(layer.register_forward_hook(tap, with_kwargs=True))
        for batch in batches:
            with uses:
                result = forward(model, batch)
            output, direction = _probe(result, generator, padding)
            torch.autograd.grad(output, anchor, direction.to(output.dtype), allow_unused=True)
            count += 1
    if not count:
        raise CalibrationError(NO_BATCHES)
    # Only the weight's rounding would reach the output from these, and that is not measured.
    never_called = {name: 0.0 for name in uses.names if plan.modules[name] not in called}
    return never_called | {name: error / count for name, error in errors.items()}


def rank_sensitivity(
    model: nn.Module,
    batches: Iterable[Any],
    scheme: str = ROWWISE,
    *,
    skip: str | Iterable[str] = (),
    forward: Forward | None = None,
    progress: bool = True,
) -> Ranking:
    """Ranks linear layers by the error that each, alone in FP8, causes in the model's output. The model is unchanged.

    Costs a forward and a backward pass per batch. Print the result, read its `rows`, or pass its `worst(share)` as
    `skip`. "static" needs `calibrate` first. Batches and `forward` are as for `calibrate`.
    """
    check_arguments(batches, forward)
    plan = plan_for_linear_layers(model, scheme, skip, "rank")
    with torch.inference_mode(False):
        errors = _measure(unwrapped(model), plan, with_progress(batches, "ranking", progress), forward or call)
    if broken := [name for name, error in errors.items() if not error < torch.inf]:
        raise CalibrationError(f"Ranking met inf or NaN at {some(broken)}; check the batches and the weights.")
    if unreached := [name for name in plan.modules if name not in errors]:
        raise CalibrationError(
            f"On these batches the output never depended on {some(unreached)}; add data, or skip them."
        )
    sizes = {name: weight_of(layer).numel() for name, layer in plan.modules.items()}
    total = sum(sizes.values())
    rows = [
        Sensitivity(
            tuple(map(LayerName, names)),
            sum(errors[name] for name in names),
            sum(sizes[name] for name in names) / total,
        )
        for names in plan.groups
    ]
    return Ranking(sorted(rows, key=lambda row: -row.error))
