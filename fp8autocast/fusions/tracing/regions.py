"""A few pure statements, cut out of a transcript so that one step can take their place.

What they compute depends on types and widths, which a transcript does not know. So the step proves it for each kind of
input that it gets, and otherwise runs the statements themselves.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...torch_private.dynamo import at_trace_time
from . import torch_ops
from .graph import INPUT, TENSOR, Node, NotFusable, Trace
from .guards import is_constant
from .stand_ins import Computed, StandIn, Stop, is_stand_in
from .statements import RETURN, UNPACK, Block, Kind, Statement, Variable, as_function, has_effect, readers
from .tracer import Settings, Tracer


def _filled(value: Any, found: Mapping[Variable, Any]) -> Any:
    if type(value) is slice:
        return slice(*_filled((value.start, value.stop, value.step), found))
    if type(value) is dict:
        return {key: _filled(entry, found) for key, entry in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_filled(entry, found) for entry in value)
    return found[value] if type(value) is Variable else value


class TensorKind(NamedTuple):
    dtype: torch.dtype
    width: int
    is_vector: bool = False


@dataclass(frozen=True)
class Region:
    """A function of one tensor and some further inputs."""

    text: str  # equal for the same statements in each layer of a model, which then share their proofs
    run: Callable[..., Any] = field(compare=False)
    parameters: list[Variable] = field(compare=False)
    statements: Block = field(compare=False)

    def trace(self, autocast: torch.dtype | None, x: TensorKind, *inputs: Any) -> Trace:
        """Raises NotFusable. A tensor among the inputs has its position as its path."""
        tracer = Tracer(None, autocast, Settings(lambda _: False))
        tracer.begin(trace := Trace(Node(INPUT, dtype=x.dtype, width=x.width)), [])
        values: list[Any] = [trace.input, *inputs]
        for at, operand in enumerate(inputs):
            if type(operand) is TensorKind:
                shape = (operand.width,) if operand.is_vector else None
                values[1 + at] = Node(TENSOR, (shape,), dtype=operand.dtype, width=operand.width, path=(str(at),))
        values = [StandIn(tracer, Computed(value, True)) if type(value) is Node else value for value in values]
        found = dict(zip(self.parameters, values, strict=True))
        try:
            for statement in self.statements:
                args, kwargs = _filled(statement.args, found), _filled(statement.kwargs, found)
                if statement.function is RETURN:
                    trace.result = tracer.as_nodes(args[0])
                elif statement.function is UNPACK:
                    parts = tracer.elements(args[0], len(statement.targets)) if is_stand_in(args[0]) else args[0]
                    found.update(zip(statement.targets, parts, strict=True))
                else:
                    name = torch_ops.name_of(statement.function)
                    found[statement.targets[0]] = (
                        tracer.apply(name, args, kwargs) if name else statement.function(*args, **kwargs)
                    )
        except (Stop, Exception):
            raise NotFusable("it cannot be followed") from None
        trace.require_complete_and_pure()
        return trace


def cut_out(statements: Block, x: Variable, result: Any) -> tuple[Region, tuple[Variable, ...]]:
    """The statements as a region of x, and its further inputs."""
    own = [target for statement in statements for target in statement.targets]
    inputs = dict.fromkeys(
        value for statement in statements for value in statement.operands() if value != x and value not in own
    )
    names = {variable: Variable(f"r{at}") for at, variable in enumerate([x, *inputs, *own])}
    renamed = [
        Statement(
            _filled(statement.targets, names),
            statement.function,
            _filled(statement.args, names),
            _filled(statement.kwargs, names),
        )
        for statement in [*statements, Statement((), RETURN, (result,))]
    ]
    parameters = [names[variable] for variable in (x, *inputs)]
    return Region(repr(renamed), as_function("region", parameters, renamed), parameters, renamed), tuple(inputs)


def escapes(statements: Collection[Statement], results: Collection[Variable], block: Block) -> bool:
    """Whether the rest of the block reads anything of theirs but the results."""
    private = [target for statement in statements for target in statement.targets if target not in results]
    return any(reader not in statements for variable in private for reader in readers(variable, block))


def between(x: Variable, results: Collection[Variable], block: Block, ops: Collection[str]) -> Block | None:
    """The statements that lead from x to the results, if they have only these ops and serve nothing else.

    They include what reads x's shape or type, unless the rest of the block needs that too.
    """
    for follows_reads in (True, False):
        reached, needed, found = {x}, set(results), list[Statement]()
        for statement in block:
            if not reached.isdisjoint(statement.operands()) and (follows_reads or statement.kind is not Kind.READ):
                reached.update(statement.targets)
        for statement in reversed(block):
            if not (needed & reached).isdisjoint(set(statement.targets) - {x}):
                found.insert(0, statement)
                needed.update(statement.operands())
        is_plain = all(statement.op in ops and statement.kind is not Kind.EFFECT for statement in found)
        if found and is_plain and reached.issuperset(results) and not escapes(found, results, block):
            return found
    return None


def replace(old: Collection[Statement], new: Statement, block: Block, past_effects: bool = False) -> bool:
    """Puts `new` where its operands exist and its results are not yet read. False if there is no such place."""
    places, needed = sorted(map(block.index, old)), set(new.operands())
    span, rest = block[places[0] : places[-1] + 1], [statement for statement in block if statement not in old]
    ready = [at + 1 for at, statement in enumerate(rest) if not needed.isdisjoint(statement.targets)]
    at = max([places[0], *ready])
    # Dropout must draw its numbers in the same order.
    reorders = any(statement.op == "dropout" for statement in old) and any(
        statement.kind is Kind.PURE for statement in set(span) - set(old)
    )
    if reorders or any(readers(target, rest[:at]) for target in new.targets):
        return False
    if not past_effects and has_effect(block, span[0], span[-1]):
        return False
    block[:] = [*rest[:at], new, *rest[at:]]
    return True


@functools.lru_cache(1024)
def _remembered(prove: Callable[..., Any], region: Region, *given: Any) -> Any:
    try:
        return prove(region, *given)
    except NotFusable:
        return None


def _proved(region: Region, _text: str, prove: Callable[..., Any], *given: Any) -> Any:
    kinds = []
    for value in given:
        if isinstance(value, Tensor) and value.dim() and not value.is_nested:
            kinds.append(TensorKind(value.dtype, int(value.shape[-1]), value.dim() == 1))
        elif is_constant(value) or type(value) is TensorKind:
            kinds.append(value)
        else:
            return None
    return _remembered(prove, region, *kinds)


def proved(prove: Callable[..., Any], region: Region, given: Sequence[Any]) -> Any:
    """`prove(region, *given)`, with each tensor as its TensorKind. None where that raises NotFusable."""
    if is_dynamo_compiling():  # which guards on the text, since it is read
        return at_trace_time(_proved, region, region.text, prove, *given)
    return _proved(region, region.text, prove, *given)
