"""Merges neighbouring statements of a transcribed decoder layer, where nothing between them can tell."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any

import torch

from . import decoder_steps as steps
from . import inline_merging, inline_steps
from .tracing.graph import Path
from .tracing.statements import (
    Block,
    Kind,
    Method,
    Statement,
    Variable,
    every,
    has_effect,
    join_methods,
    readers,
    source_of,
)
from .tracing.transcriber import MODULE

# Where each step has its input. The norm's producer comes right after it.
_TAKES_NORM: dict[Any, int] = {steps.linear: 1, steps.child: 1, steps.fused: 2, steps.stacked: 2}
_TAKES_NORM |= {inline_steps.split: 2, inline_steps.feed_forward: 4}
_METADATA = "shape", "dtype", "device", "ndim", "size", "dim"
_NOT_LAST = 0, 1, 2, -2, -3, -4  # of the four dimensions of queries and keys


@dataclass
class Merged:
    any: bool = False
    residual_norms: dict[Path, None] = field(default_factory=dict)
    own_rotations: list[tuple[Path, ...]] = field(default_factory=list)  # the norms within each
    function_norms: dict[Path, None] = field(default_factory=dict)
    around_norms: dict[str, None] = field(default_factory=dict)
    around_layers: dict[str, None] = field(default_factory=dict)  # which a compiler would not find by itself


def _is_sum(statement: Statement) -> bool:
    is_add = statement.function is operator.add or statement.function is torch.add
    return is_add and not statement.kwargs and [type(argument) for argument in statement.args] == [Variable, Variable]


def _only_reads_metadata(statement: Statement) -> bool:
    return statement.kind is Kind.READ and statement.op in _METADATA


def _add_before(norm: Statement, block: Block) -> bool:
    """`total = a + b; norm(total)` becomes one step."""
    site, module, (x,), passes_on = norm.args
    if (addition := source_of(x, block)) is None or not _is_sum(addition):
        return False
    if len(readers(x, block[: block.index(norm) + 1])) > 1 or has_effect(block, addition, norm):
        return False
    block.remove(addition)
    norm.args, norm.targets = (site, module, addition.args, passes_on), (*norm.targets[:2], x)
    return True


def _pass_on(norm: Statement, block: Block) -> bool:
    """Later additions take the norm's input from the norm. Any other reader might change it, which autograd refuses."""
    site, module, (x,), _ = norm.args
    later = [reader for reader in readers(x, block[block.index(norm) + 1 :]) if not _only_reads_metadata(reader)]
    if not any(map(_is_sum, later)) or not all(_is_sum(reader) or reader.function is steps.norm for reader in later):
        return False

    def renamed(values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(norm.targets[2] if value == x else value for value in values)

    for reader in later:
        reader.args = (
            renamed(reader.args) if _is_sum(reader) else (*reader.args[:2], renamed(reader.args[2]), reader.args[3])
        )
    norm.args = site, module, (x,), True
    return True


def _hand_over(norm: Statement, block: Block) -> bool:
    """Not past an effect: a write through `.data` would leave no sign."""
    y, producer, _ = norm.targets
    takers = [
        statement
        for statement in block
        if statement.function in _TAKES_NORM and statement.args[_TAKES_NORM[statement.function]] == y
    ]
    takers = [taker for taker in takers if not has_effect(block, norm, taker)]
    for taker in takers:
        at = _TAKES_NORM[taker.function]
        taker.args = (*taker.args[: at + 1], producer, *taker.args[at + 2 :])
    return bool(takers)


def _norm_of_heads(x: Any, rotary: Statement, block: Block) -> tuple[Block, tuple[Any, ...]] | None:
    """The RMSNorm and the transpositions that lead to x and to nothing else, and their dimensions."""
    chain: Block = []
    dims: list[tuple[int, ...]] = []
    while (source := source_of(x, block)) is not None and len(readers(x, block)) == 1:
        if source.function is steps.norm:
            match = source.args[0].match
            is_rms = match.weight is not None and match.bias is None and not match.centered
            return ([source, *chain], (*dims,)) if is_rms and not has_effect(block, source, rotary) else None
        if source.function != Method("transpose") or source.kwargs or any(d not in _NOT_LAST for d in source.args[1:]):
            break
        x, chain, dims = source.args[0], [source, *chain], [source.args[1:], *dims]
    return None


def _norms_before(rotary: Statement, block: Block) -> tuple[Path, ...]:
    """The norms of queries and keys move into RoPE's kernel."""
    function, attention, _, q, k, *rest = rotary.args
    found: list[Any] = [_norm_of_heads(heads, rotary, block) for heads in (q, k)]
    if not all(found) or len({chain[0].args[0].match.one_plus for chain, _ in found}) > 1:
        return ()
    norms = [(*chain[0].args[:2], dims) for chain, dims in found]
    rotary.args = function, attention, tuple(norms), *[chain[0].args[2][0] for chain, _ in found], *rest
    block[:] = [statement for statement in block if not any(statement in chain for chain, _ in found)]
    return tuple(site.path for site, *_ in norms)


def merge(block: Block) -> Merged:
    """In place."""
    merged = Merged()
    for part in [block, *(branch for statement in every(block) for branch in statement.branches)]:
        join_methods(part)
        for rotary in [statement for statement in part if statement.function is steps.rotary]:
            norms, merged.any = _norms_before(rotary, part), True
            merged.own_rotations += [norms] * (rotary.args[1] == MODULE)
        inline_merging.find_function_norms(part)
        for find in (inline_merging.find_tails, inline_merging.find_gated_sums):
            merged.around_norms |= dict.fromkeys(find(part))
        for find in (inline_merging.find_feed_forwards, inline_merging.find_concatenations, inline_merging.find_splits):
            merged.around_layers |= dict.fromkeys(find(part))
        for norm in [statement for statement in part if statement.function is steps.norm]:
            if _add_before(norm, part) or _pass_on(norm, part):
                merged.residual_norms[norm.args[0].path], merged.any = None, True
            if isinstance(norm.args[0], inline_steps.FunctionNorm):
                merged.function_norms[norm.args[0].path] = None
            merged.any |= _hand_over(norm, part)
    merged.any |= bool(merged.function_norms or merged.around_norms or merged.around_layers)
    return merged
