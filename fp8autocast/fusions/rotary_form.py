"""Proves, column by column, that a function of (q, k, cos, sin) is the rotary embedding that the kernel computes."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from ..formats import HIGH_PRECISION
from ..kernels.enums import MAX_HEAD_WIDTH
from .tracing.algebra import Formula
from .tracing.graph import INPUT, Node, NotFusable, Trace
from .tracing.guards import Guards
from .tracing.torch_ops import CAST, COLUMNS, METADATA
from .tracing.tracer import trace_function

_ARITHMETIC = {"add": Formula.__add__, "sub": Formula.__sub__, "mul": Formula.__mul__}


class Arguments(NamedTuple):
    """All that a proof assumes of a call. Queries and keys have four dimensions."""

    dtype: torch.dtype
    width: int
    table_dtype: torch.dtype
    table_width: int
    table_rank: int
    args: tuple[Any, ...] = ()  # constants, after the four tensors
    kwargs: tuple[tuple[str, Any], ...] = ()


class RotaryForm(NamedTuple):
    rotary_dim: int  # see kernels/rotary.py
    unsqueezed: tuple[int, ...]  # the tables' new dimensions
    arithmetic: torch.dtype
    result: torch.dtype


class _Value(NamedTuple):
    columns: list[Formula]
    unsqueezed: tuple[int, ...] | None  # None for what has the heads' shape


def _value(step: Node, values: dict[Any, _Value], dtype: torch.dtype, shapings: set[Any]) -> _Value:
    """Adds to `shapings` how each table was unsqueezed by the time it met the heads."""
    operands = [values.get(operand) for operand in step.operands()]
    known: list[Any] = [operand for operand in operands if operand is not None]
    if step.in_place or not known or len(known) < len(operands) or step.dtype not in (dtype, *HIGH_PRECISION):
        raise NotFusable(f"uses {step.op} in a way that RoPE does not")
    first, options, shapes = known[0], step.args[1:], {operand.unsqueezed for operand in known}
    if step.op == COLUMNS:
        return _Value(first.columns[slice(*options)], first.unsqueezed)
    if step.op == "unsqueeze" and step.width and first.unsqueezed is not None:
        return _Value(first.columns, (*first.unsqueezed, step.kwargs["dim"]))  # type: ignore[arg-type]
    if step.op == "cat" and step.width and len(shapes) == 1:
        return _Value([column for operand in known for column in operand.columns], first.unsqueezed)
    if step.op == "neg" or (step.op == CAST and step.dtype in (dtype, torch.float32)):
        return _Value([column * -1 for column in first.columns], first.unsqueezed) if step.op == "neg" else first
    if step.op in _ARITHMETIC and len(known) == len(step.args) == 2 and not step.kwargs and None in shapes:
        shapings |= shapes - {None}
        if len(first.columns) == len(known[1].columns):
            return _Value(list(map(_ARITHMETIC[step.op], first.columns, known[1].columns)), None)
    raise NotFusable(f"uses {'an index' if step.op == 'getitem' else step.op}")


def _rotated(x: list[Formula], cos: list[Formula], sin: list[Formula], rotary_dim: int) -> list[Formula]:
    half, entries = rotary_dim // 2, len(cos)
    across = [x[j + half] * -1 if j < half else x[j - half] for j in range(rotary_dim)]
    return [x[j] * cos[j % entries] + across[j] * sin[j % entries] for j in range(rotary_dim)] + x[rotary_dim:]


def _form(trace: Trace, inputs: list[Node], given: Arguments) -> RotaryForm:
    trace.require_complete_and_pure()
    values: dict[Any, _Value] = {
        node: _Value([Formula.atom((place, j)) for j in range(node.width or 0)], None if place < 2 else ())
        for place, node in enumerate(inputs)
    }
    shapings: set[Any] = set()
    for step in trace.steps:
        if step.op != METADATA:
            values[step] = _value(step, values, given.dtype, shapings)
    results: Any = trace.result
    if (
        type(results) is tuple
        and len(results) == 2
        and all(isinstance(node, Node) and node in values for node in results)
    ):
        q, k, cos, sin = (values[node].columns for node in inputs)
        found = [[column.key() for column in values[node].columns] for node in results]
        dtypes: list[Any] = [step.dtype for step in trace.steps if step.op == "mul"]
        for rotary_dim in (given.table_width, 2 * given.table_width):
            if (
                rotary_dim % 16
                or rotary_dim > given.width
                or len(shapings) != 1
                or results[0].dtype != results[1].dtype
            ):
                continue
            if found == [[column.key() for column in _rotated(x, cos, sin, rotary_dim)] for x in (q, k)]:
                arithmetic = functools.reduce(torch.promote_types, dtypes)
                return RotaryForm(rotary_dim, next(iter(shapings)), arithmetic, results[0].dtype)
    raise NotFusable("does not turn the two halves of each head")


def prove_rotary(function: Any, given: Arguments) -> tuple[RotaryForm | str, Guards]:
    """Its form, or the reason why it has none; and the guards of either, which begin at the function."""
    if given.width % 16 or given.width > MAX_HEAD_WIDTH:
        return f"its heads' width, {given.width}, is not a multiple of 16 up to {MAX_HEAD_WIDTH}", Guards()
    heads = [Node(INPUT, dtype=given.dtype, width=given.width) for _ in "qk"]
    tables = [Node(INPUT, dtype=given.table_dtype, width=given.table_width, rank=given.table_rank) for _ in "cs"]
    trace, guards = trace_function(function, (*heads, *tables, *given.args), dict(given.kwargs))
    try:
        return _form(trace, heads + tables, given), guards
    except NotFusable as reason:
        return f"{function.__name__} {str(reason).removeprefix('its forward ')}", guards
