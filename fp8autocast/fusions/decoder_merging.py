"""Merges neighbouring statements of a transcribed decoder layer, where nothing between them can tell."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any

import torch

from . import decoder_steps as steps
from .tracing.graph import Path
from .tracing.statements import Kind, Statement, Variable, every, readers
from .tracing.transcriber import MODULE

# Where each step has its input. The norm's producer comes right after it.
_TAKES_NORM: dict[Any, int] = {steps.linear: 1, steps.child: 1, steps.fused: 2, steps.stacked: 2}
_METADATA = "shape", "dtype", "device", "ndim", "size", "dim"
_NOT_LAST = 0, 1, 2, -2, -3, -4  # of the four dimensions of queries and keys
Block = list[Statement]


@dataclass
class Merged:
    any: bool = False
    residual_norms: dict[Path, None] = field(default_factory=dict)
    own_rotations: list[tuple[Path, ...]] = field(default_factory=list)  # the norms within each


def _is_sum(statement: Statement) -> bool:
    is_add = statement.function is operator.add or statement.function is torch.add
    return is_add and not statement.kwargs and [type(one) for one in statement.args] == [Variable, Variable]


def _source(variable: Any, block: Block) -> Statement | None:
    return next((one for one in block if one.targets[:1] == (variable,)), None)


def _only_reads_metadata(statement: Statement) -> bool:
    return statement.function is getattr and statement.args[1] in _METADATA


def _add_before(norm: Statement, block: Block) -> bool:
    """`total = a + b; norm(total)` becomes one step."""
    site, module, (x,), passes_on = norm.args
    if (addition := _source(x, block)) is None or not _is_sum(addition):
        return False
    between = block[block.index(addition) + 1 : block.index(norm)]
    if readers(x, between) or any(one.kind is Kind.EFFECT for one in between):
        return False
    block.remove(addition)
    norm.args, norm.targets = (site, module, addition.args, passes_on), (*norm.targets[:2], x)
    return True


def _pass_on(norm: Statement, block: Block) -> bool:
    """Later additions take the norm's input from the norm. Any other reader might change it, which autograd refuses."""
    site, module, (x,), _ = norm.args
    later = [one for one in readers(x, block[block.index(norm) + 1 :]) if not _only_reads_metadata(one)]
    if not any(map(_is_sum, later)) or not all(_is_sum(one) or one.function is steps.norm for one in later):
        return False

    def renamed(values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(norm.targets[2] if one == x else one for one in values)

    for one in later:
        one.args = renamed(one.args) if _is_sum(one) else (*one.args[:2], renamed(one.args[2]), one.args[3])
    norm.args = site, module, (x,), True
    return True


def _hand_over(norm: Statement, block: Block) -> bool:
    """Only to the very next step: a write through `.data` in between would leave no sign."""
    y, producer, _ = norm.targets
    following = next(one for one in block[block.index(norm) + 1 :] if one.kind is not Kind.READ or one is block[-1])
    at = _TAKES_NORM.get(following.function)
    if at is None or following.args[at] != y:
        return False
    following.args = (*following.args[: at + 1], producer, *following.args[at + 2 :])
    return True


def _norm_of_heads(x: Any, rotary: Statement, block: Block) -> tuple[Block, tuple[Any, ...]] | None:
    """The RMSNorm and the transpositions that lead to x and to nothing else, and their dimensions."""
    chain: Block = []
    dims: list[tuple[int, ...]] = []
    while (source := _source(x, block)) is not None and len(readers(x, block)) == 1:
        if source.function is steps.norm:
            site, _, terms, passes_on = source.args
            between = block[block.index(source) : block.index(rotary)]
            is_rms = site.match.weight is not None and site.match.bias is None and not site.match.centered
            fits = is_rms and len(terms) == 1 and not passes_on and all(one.kind is not Kind.EFFECT for one in between)
            return ([source, *chain], (*dims,)) if fits else None
        method = _source(source.function, block)
        if method is None or method.function is not getattr or method.args[1:] != ("transpose",):
            break
        if len(readers(source.function, block)) > 1 or source.kwargs or any(d not in _NOT_LAST for d in source.args):
            break
        x, chain, dims = method.args[0], [method, source, *chain], [source.args, *dims]
    return None


def _norms_before(rotary: Statement, block: Block) -> tuple[Path, ...]:
    """The norms of queries and keys move into RoPE's kernel."""
    function, attention, _, q, k, *rest = rotary.args
    found: list[Any] = [_norm_of_heads(one, rotary, block) for one in (q, k)]
    if not all(found) or len({chain[0].args[0].match.one_plus for chain, _ in found}) > 1:
        return ()
    norms = [(*chain[0].args[:2], dims) for chain, dims in found]
    rotary.args = function, attention, tuple(norms), *[chain[0].args[2][0] for chain, _ in found], *rest
    block[:] = [one for one in block if not any(one in chain for chain, _ in found)]
    return tuple(site.path for site, *_ in norms)


def merge(block: Block) -> Merged:
    """In place."""
    merged = Merged()
    for part in [block, *(branch for one in every(block) for branch in one.branches)]:
        for rotary in [one for one in part if one.function is steps.rotary]:
            norms, merged.any = _norms_before(rotary, part), True
            merged.own_rotations += [norms] * (rotary.args[1] == MODULE)
        for norm in [one for one in part if one.function is steps.norm]:
            if _add_before(norm, part) or _pass_on(norm, part):
                merged.residual_norms[norm.args[0].path], merged.any = None, True
            merged.any |= _hand_over(norm, part)
    return merged
