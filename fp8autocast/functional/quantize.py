"""From a recipe's rule to quantised operands. This is the one place that branches on the recipe."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats import E4M3
from ..kernels import layout as L
from ..kernels import ops
from ..kernels.operand import Operand
from ..recipe import Rule
from .stage import Slots, Stage


class Source(NamedTuple):
    """A matrix as a cast computes it; layout.py lists the inputs of each producer."""

    inputs: list[Tensor]
    producer: int = L.ROWS
    variant: int = 0


class Cast(NamedTuple):
    """Parts that were not wanted hold empty tensors."""

    row: Operand
    col: Operand
    sums: Tensor
    hidden: Operand


def report(slots: Slots | None, role: int, info: Tensor) -> None:
    if slots is not None and slots.sink is not None:
        ops.record(slots.sink, [slots.layers], [role], [info])


def quantize(
    source: Source, rule: Rule, wants: int, slots: Slots | None = None, role: int = 0, after: Tensor | None = None
) -> Cast:
    granularity = rule.granularity
    if granularity != L.TENSOR:
        parts = ops.cast_lines(*source, wants, rule.encoding, granularity, rule.policy == L.CURRENT_POW2, after)
        row, col, hidden = (Operand(parts[at], parts[at + 1], granularity) for at in (0, 2, 5))
        return Cast(row, col, parts[4], hidden)
    arguments = (*source, wants, rule.encoding, rule.policy, rule.target)
    if slots is None or rule.policy >= L.CURRENT:
        parts = ops.cast_tensor(*arguments, None, None, role)
    elif slots.sink is not slots.scales:
        parts = ops.cast_tensor(*arguments, slots.scales, slots.layers, role)
        report(slots, role, parts[2])
    else:
        # Compiled code gets here only in backward.
        op = ops.cast_gradient if torch.compiler.is_dynamo_compiling() else ops.cast_and_record
        parts = op(*arguments, slots.sink, slots.layers, role)
    info = parts[2]
    hidden = Operand(parts[4], source.inputs[-1] if wants & L.WANT_HIDDEN else info, granularity)
    return Cast(Operand(parts[0], info, granularity), Operand(parts[1], info, granularity), parts[3], hidden)


def measured(matrix: Tensor) -> Tensor:
    """The info of a cast that writes nothing, with a scale of one."""
    return ops.cast_tensor([matrix], L.ROWS, 0, 0, E4M3.code, L.UNGUARDED, E4M3.max, None, None, 0)[2]


def measure(matrix: Tensor, slots: Slots | None, role: int) -> None:
    """Reports the amax without casting."""
    report(slots, role, measured(matrix))


def measure_gradient(dy: Tensor, slots: Slots | None) -> Tensor:
    """The same in backward; returns dy."""
    if slots is None or slots.sink is None:
        return dy
    info = measured(dy.detach().reshape(-1, dy.shape[-1]))
    info = ops.record_gradient(slots.sink, slots.layers, L.GRAD_OUTPUT, info)
    # The product with one keeps a compiler from dropping the record.
    return dy * info[L.INFO_SCALE] if torch.compiler.is_dynamo_compiling() else dy


# How a transposed operand waits for backward.
ABSENT, READY, RECAST, RECAST_WITH_INFO, UNQUANTIZED = range(5)


class Held(NamedTuple):
    tensors: list[Tensor]
    form: int
    producer: int = L.ROWS
    variant: int = 0


def hold_source(source: Source, row: Operand) -> Held:
    """Casts again in backward, with the same scale where that is one number."""
    if row.granularity == L.TENSOR:
        return Held([*source.inputs, row.scale], RECAST_WITH_INFO, source.producer, source.variant)
    return Held(source.inputs, RECAST, source.producer, source.variant)


def _cast_and_hold(
    source: Source, rule: Rule, rule_t: Rule | None, slots: Slots | None, role: int, needed: bool, recompute: bool
) -> tuple[Operand, Held]:
    both = needed and rule_t == rule and not recompute
    cast = quantize(source, rule, L.WANT_ROW | (L.WANT_COL if both else 0), slots, role)
    if not needed:
        return cast.row, Held([], ABSENT)
    if rule_t is None:
        return cast.row, Held(source.inputs, UNQUANTIZED)
    if rule_t == rule and recompute:
        return cast.row, hold_source(source, cast.row)
    col = cast.col if both else quantize(source, rule_t, L.WANT_COL).col
    return cast.row, Held([col.data, col.scale], READY)


def cast_input(source: Source, stage: Stage, hold: bool) -> tuple[Operand, Held]:
    # A norm keeps its input for its own backward, so casting from it again holds nothing more.
    recompute = stage.recompute and source.producer == L.NORM
    return _cast_and_hold(source, stage.scheme.input, stage.scheme.input_t, stage.forward, L.INPUT, hold, recompute)


def cast_weights(weights: Sequence[Tensor], stage: Stage, hold: bool) -> tuple[Operand, Held]:
    rule, slots, kept = stage.scheme.weight, stage.forward, stage.kept
    if kept is None:
        return _cast_and_hold(
            Source(list(weights)), rule, stage.scheme.weight_t, slots, L.WEIGHT, hold, stage.recompute
        )
    if stage.refresh is not None:
        table, layers = (None, None) if slots is None else (slots.scales, slots.layers)
        # An earlier call's backward may still hold these, and only a changed weight makes them stale for it.
        buffers = kept if torch.compiler.is_dynamo_compiling() else [one.data for one in kept]
        ops.keep_weight(list(weights), rule.policy, rule.target, table, layers, L.WEIGHT, stage.refresh, *buffers)
        if rule.policy <= L.UNGUARDED:
            report(slots, L.WEIGHT, kept.info)
    return Operand(kept.row, kept.info, L.TENSOR), Held([kept.col, kept.info], READY) if hold else Held([], ABSENT)


def transposed(held: Held, rule: Rule, after: Tensor) -> Operand:
    """The operand for a backward product. `after` is any result of backward; see ops.py."""
    if held.form == READY:
        return Operand(held.tensors[0], held.tensors[1], rule.granularity)
    if held.form == RECAST:
        return quantize(Source(held.tensors, held.producer, held.variant), rule, L.WANT_COL, after=after).col
    *inputs, info = held.tensors
    return Operand(
        ops.cast_fixed(inputs, held.producer, held.variant, L.WANT_COL, rule.encoding, info, after)[1], info, L.TENSOR
    )


def save(ctx: Any, *held: Held) -> None:
    ctx.forms = [(len(one.tensors), one.form, one.producer, one.variant) for one in held]
    ctx.save_for_backward(*[tensor for one in held for tensor in one.tensors])


def restore(ctx: Any) -> list[Held]:
    tensors, held = list(ctx.saved_tensors), []
    for count, form, producer, variant in ctx.forms:
        held.append(Held(tensors[:count], form, producer, variant))
        tensors = tensors[count:]
    return held
