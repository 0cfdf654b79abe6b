"""Applies a DelayedScaling recipe to tables: one kernel, or the reference's steps around the recipe's callables."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..errors import RecipeError
from ..formats import E4M3
from ..kernels import ops
from ..kernels.reference.update import largest, latest, update_table
from ..recipe import DelayedScaling
from .storage import Bank, Table


def _checked(result: Any, like: Tensor, name: str) -> Tensor:
    if not isinstance(result, Tensor) or result.numel() != like.numel():
        got = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
        raise RecipeError(f"{name} returned {got}; it must return a tensor with one value per slot ({like.numel()}).")
    return result.to(like).reshape(like.shape)


def _update_with_callables(
    table: Table, layers: Tensor | None, recipe: DelayedScaling, calibrating: bool, is_forward: bool
) -> tuple[Tensor, Tensor]:
    amax_algo, scale_algo = recipe.amax_compute_algo, recipe.scaling_factor_compute_algo
    fp8_max = (E4M3 if is_forward else recipe.fp8_format.gradients).max

    def pick_amax(histories: Tensor) -> Tensor:
        if not callable(amax_algo):
            return (largest if amax_algo == "max" else latest)(histories)
        picked = [_checked(amax_algo(one.t().contiguous()), one[:, 0], "amax_compute_algo") for one in histories]
        return torch.stack(picked)

    def pick_scale(amaxes: Tensor, scales: Tensor) -> Tensor:
        name = "scaling_factor_compute_algo"
        pairs = zip(amaxes.clone(), scales, strict=True)
        return torch.stack([_checked(getattr(recipe, name)(a, s, fp8_max, recipe), s, name) for a, s in pairs])

    slots, history = table.slots.clone(), table.history.clone()
    if slots.numel():
        target = fp8_max / 2**recipe.margin
        update_table(slots, history, layers, target, pick_amax, scale_algo and pick_scale, calibrating, is_forward)
    return slots, history


def update_tables(
    forward: Table, backward: Table, layers: Tensor | None, recipe: DelayedScaling, calibrating: bool
) -> None:
    forward.last_snapshot = None
    if callable(recipe.amax_compute_algo) or recipe.scaling_factor_compute_algo:
        # On copies, so that a callable that raises leaves nothing half updated.
        tables = (forward, backward)
        results = [_update_with_callables(table, layers, recipe, calibrating, table is forward) for table in tables]
        for table, (slots, history) in zip(tables, results, strict=True):
            table.slots.copy_(slots)
            table.history.copy_(history)
        return
    targets = recipe.scheme.input.target, recipe.scheme.grad.target
    most_recent = recipe.amax_compute_algo == "most_recent"
    ops.update(
        forward.slots, forward.history, backward.slots, backward.history, layers, *targets, most_recent, calibrating
    )


def update_bank(bank: Bank, uses: list[tuple[DelayedScaling, set[int]]], calibrating: bool) -> None:
    """Layers that ran under a later recipe of `uses` follow it; all others follow the first."""
    length = max(recipe.amax_history_len for recipe, _ in uses)
    bank.forward.resize(length)
    bank.backward.resize(length)
    # An update zeroes row 0, so the last, whole-table launch passes over the layers that are done.
    for recipe, rows in uses[:0:-1]:
        if rows:
            key = frozenset(rows)
            if key not in bank.subsets:
                bank.subsets[key] = torch.tensor(sorted(rows), dtype=torch.int32, device=bank.device)
            update_tables(bank.forward, bank.backward, bank.subsets[key], recipe, calibrating)
    update_tables(bank.forward, bank.backward, None, uses[0][0], calibrating)
