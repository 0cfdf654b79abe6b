"""The update under a recipe that has its own functions for the amax or the scale, in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor

from ..errors import RecipeError
from ..formats import E4M3
from ..kernels.update import largest, latest, update_table
from ..recipe import DelayedScaling
from .tables import ScaleTable


def _checked(result: object, like: Tensor, name: str) -> Tensor:
    if not isinstance(result, Tensor) or result.numel() != like.numel():
        got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
        raise RecipeError(f"{name} returned {got}; it must return a tensor with one value per slot ({like.numel()}).")
    return result.to(like).reshape(like.shape)


def _updated(
    table: ScaleTable, rows: Tensor | None, recipe: DelayedScaling, calibrating: bool, is_forward: bool
) -> tuple[Tensor, Tensor]:
    amax_algo, scale_algo = recipe.amax_compute_algo, recipe.scaling_factor_compute_algo
    fp8_max = (E4M3 if is_forward else recipe.fp8_format.gradients).max

    def pick_amax(histories: Tensor) -> Tensor:
        if not callable(amax_algo):
            return (largest if amax_algo == "max" else latest)(histories)
        picked = [
            _checked(amax_algo(history.t().contiguous()), history[:, 0], "amax_compute_algo") for history in histories
        ]
        return torch.stack(picked)

    def pick_scale(amaxes: Tensor, scales: Tensor) -> Tensor:
        name = "scaling_factor_compute_algo"
        pairs = zip(amaxes.clone(), scales, strict=True)
        return torch.stack([_checked(getattr(recipe, name)(a, s, fp8_max, recipe), s, name) for a, s in pairs])

    slots, history = table.slots.clone(), table.history.clone()
    if slots.numel():
        target = fp8_max / 2**recipe.margin
        update_table(slots, history, rows, target, pick_amax, scale_algo and pick_scale, calibrating, is_forward)
    return slots, history


def update_with_callables(
    forward: ScaleTable, backward: ScaleTable, rows: Tensor | None, recipe: DelayedScaling, calibrating: bool
) -> None:
    # On copies, so that a callable that raises leaves nothing half updated.
    results = {table: _updated(table, rows, recipe, calibrating, table is forward) for table in (forward, backward)}
    for table, (slots, history) in results.items():
        table.slots.copy_(slots)
        table.history.copy_(history)
