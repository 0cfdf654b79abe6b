"""A forward as a list of plain statements, and the function that runs them."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from . import torch_ops
from .codegen import Namespace, is_name
from .guards import Reader, namespace
from .stand_ins import OPERATORS

# In place of a statement's function.
UNPACK, IF, RETURN = "unpack", "if", "return"
_OPERATOR_NAMES = {id(function): name for name, function in (OPERATORS | {"getitem": operator.getitem}).items()}


@dataclass(frozen=True)
class Variable:
    name: str


@dataclass(frozen=True)
class Method:
    """As a statement's function: that method of its first argument."""

    name: str

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.name)(*args, **kwargs)


class Kind(enum.Enum):
    READ = enum.auto()  # of an attribute or a size
    PURE = enum.auto()  # computes a tensor, and changes none
    EFFECT = enum.auto()  # may do anything


@dataclass(eq=False)
class Statement:
    """`targets = function(*args, **kwargs)`. Arguments are variables, constants, and containers of those."""

    targets: tuple[Variable, ...]
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    kind: Kind = Kind.PURE
    branches: tuple[list[Statement], ...] = ()  # of an IF, which ends its block: the false one and the true one
    known: Any = None  # what was known of it when it was transcribed, such as the number that it reads

    @property
    def op(self) -> str | None:
        """The name of its method, attribute, operator or function of torch's, however it was spelled."""
        function = self.function
        if type(function) is Method:
            return function.name
        if function is getattr:
            return self.args[1]
        return function if type(function) is str else _OPERATOR_NAMES.get(id(function)) or torch_ops.name_of(function)

    def operands(self) -> list[Variable]:
        return _variables_in([self.function, self.args, self.kwargs])


Block = list[Statement]


def _variables_in(value: Any) -> list[Variable]:
    if type(value) in (dict, slice):
        value = list(value.values()) if type(value) is dict else [value.start, value.stop, value.step]
    if type(value) in (tuple, list):
        return [found for part in value for found in _variables_in(part)]
    return [value] if type(value) is Variable else []


def every(block: Block) -> Iterator[Statement]:
    """With those of its branches."""
    for statement in block:
        yield statement
        for branch in statement.branches:
            yield from every(branch)


def readers(variable: Variable, block: Block) -> list[Statement]:
    """One for each time that it is read."""
    return [statement for statement in every(block) for operand in statement.operands() if operand == variable]


def source_of(value: Any, block: Block) -> Statement | None:
    return (
        next((statement for statement in block if value in statement.targets), None)
        if type(value) is Variable
        else None
    )


def only_reader(variable: Variable, block: Block) -> Statement | None:
    """If it stands in the block itself, and not in a branch."""
    found = set(readers(variable, block))
    return found.pop() if len(found) == 1 and not found.isdisjoint(block) else None


def has_effect(block: Block, first: Statement, last: Statement) -> bool:
    """Whether anything between the two may do more than compute."""
    return any(statement.kind is Kind.EFFECT for statement in block[block.index(first) + 1 : block.index(last)])


def join_methods(block: Block) -> None:
    """`method = x.view; y = method(shape)` becomes one statement, in place."""
    for call in [
        statement for statement in block if type(statement.function) is Variable and statement.kind is not Kind.EFFECT
    ]:
        read = source_of(call.function, block)
        is_method = read is not None and read.function is getattr and len(read.args) == 2 and is_name(read.args[1])
        if read is not None and is_method and readers(call.function, block) == [call]:
            block.remove(read)
            call.function, call.args = Method(read.args[1]), (read.args[0], *call.args)


def _expression(value: Any, names: Namespace) -> str:
    if type(value) is Variable:
        return value.name
    if type(value) is slice:
        return f"slice{_expression((value.start, value.stop, value.step), names)}"
    if type(value) is dict:
        return (
            "{" + ", ".join(f"{names.literal(key)}: {_expression(entry, names)}" for key, entry in value.items()) + "}"
        )
    if type(value) in (tuple, list):
        parts = ", ".join(_expression(entry, names) for entry in value)
        return f"[{parts}]" if type(value) is list else f"({parts}{',' * (len(value) == 1)})"
    return names.literal(value)


def _value_of(statement: Statement, names: Namespace) -> str:
    function, args = statement.function, [_expression(argument, names) for argument in statement.args]
    if isinstance(function, Reader):
        return function.if_present.format(*args)
    if type(function) is str:
        return args[0]
    if function is getattr and len(args) == 2 and type(statement.args[0]) is Variable and is_name(statement.args[1]):
        return f"{args[0]}.{statement.args[1]}"
    if all(map(is_name, statement.kwargs)):
        args += [f"{name}={_expression(argument, names)}" for name, argument in statement.kwargs.items()]
    else:
        args.append("**" + _expression(statement.kwargs, names))
    if type(function) is Method:
        return f"{args[0]}.{function.name}({', '.join(args[1:])})"
    # The underscore keeps a function's name apart from variables, builtins and the readers' names.
    hint = f"{function.__name__}_" if is_name(getattr(function, "__name__", None)) else "c"
    return f"{function.name if type(function) is Variable else names.literal(function, hint)}({', '.join(args)})"


def _lines(block: Block, alive: set[Variable], names: Namespace) -> Iterator[str]:
    """Each variable is deleted after its last use, so that no tensor lives longer than in the original forward."""
    last_use = {
        variable: at for at, outer in enumerate(block) for inner in every([outer]) for variable in inner.operands()
    }
    for at, statement in enumerate(block):
        if dead := {variable for variable in alive if last_use.get(variable, -1) < at}:
            yield "del " + ", ".join(sorted(variable.name for variable in dead))
        alive, value = alive - dead | set(statement.targets), _value_of(statement, names)
        if statement.function is IF:
            yield f"if {value}:"
            yield from (f"    {line}" for line in _lines(statement.branches[True], alive, names))
            yield from _lines(statement.branches[False], alive, names)
        elif statement.function is RETURN:
            yield f"return {value}"
        else:
            targets = ", ".join(target.name for target in statement.targets)
            yield f"[{targets}] = {value}" if statement.function is UNPACK else f"{targets or '_'} = {value}"


def as_function(name: str, parameters: list[Variable], block: Block) -> Callable[..., Any]:
    names = namespace()
    return names.function(name, [parameter.name for parameter in parameters], list(_lines(block, set(), names)))
