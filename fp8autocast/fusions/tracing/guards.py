"""What a trace read, in a form that is quick to read again. While all of it is unchanged, the trace still holds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from enum import Enum
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...torch_private import MAY_HAVE_HOOKS, has_hooks
from .codegen import Namespace, is_name

ABSENT = type("Absent", (), {})()
_CONSTANTS = frozenset(
    {type(None), bool, int, float, str, bytes, type(...), torch.dtype, torch.device, torch.memory_format, CodeType}
)


_COMPARED_BY_IDENTITY = type(None), bool, CodeType, torch.dtype


def is_constant(value: object) -> bool:
    kind = type(value)
    return kind in _CONSTANTS or (kind in (tuple, torch.Size) and all(map(is_constant, value)))  # type: ignore[call-overload]


def namespace() -> Namespace:
    """With the names that readers use."""
    return Namespace(ABSENT=ABSENT, Tensor=Tensor, EMPTY_CELL=CellType(), has_hooks=has_hooks)


class Reader:
    """One way to read a value: a Python expression of an owner `{0}` and a key `{1}`. It gives ABSENT for no value."""

    def __init__(self, expression: str, attribute_of: str | None = None, if_present: str | None = None) -> None:
        self.expression, self.attribute_of = expression, attribute_of
        self.if_present = if_present or expression  # a shorter one, for where a guard has found the value
        self.read = namespace().function("read", ("owner", "key"), ["return " + expression.format("owner", "key")])

    @staticmethod
    def of_attribute(owner: str) -> Reader:
        return Reader(f"getattr({owner}, {{1}}, ABSENT)", attribute_of=owner)

    def expecting(self, key: object) -> str:
        """The fastest expression. It may raise AttributeError where there is no value."""
        return f"{self.attribute_of}.{key}" if self.attribute_of and is_name(key) else self.expression


ATTRIBUTE = Reader.of_attribute("{0}")
CLASS_ATTRIBUTE = Reader.of_attribute("type({0})")
ORIGINAL_CLASS_ATTRIBUTE = Reader.of_attribute("type({0}).__dict__.get('_fp8_original', type({0}))")
INHERITED_FORWARD = Reader("super({1}, type({0})).forward if isinstance({0}, {1}) else ABSENT")
GLOBAL = Reader("{0}.__globals__[{1}] if {1} in {0}.__globals__ else {0}.__builtins__.get({1}, ABSENT)")
CELL = Reader("ABSENT if {0}.__closure__[{1}] == EMPTY_CELL else {0}.__closure__[{1}].cell_contents")
ITEM = Reader("{0}.get({1}, ABSENT) if isinstance({0}, dict) else {0}[{1}] if {1} < len({0}) else ABSENT")
KEYS = Reader("tuple({0} if isinstance({0}, dict) else range(len({0})))")
HOOKS = Reader(f"bool({MAY_HAVE_HOOKS}) and has_hooks({{0}})")
RESULT = Reader("{1}({0})")  # the key is a function
# A module's children, parameters and buffers. `getattr` finds those only after a failed look-up, which is slow.
PARTS = {
    table: Reader(
        f"{{0}}.{table}[{{1}}] if {{1}} in {{0}}.{table} and {{1}} not in {{0}}.__dict__"
        " and {1} not in type({0}).__dict__ else getattr({0}, {1}, ABSENT)",
        if_present=f"{{0}}.{table}[{{1}}]",
    )
    for table in ("_modules", "_parameters", "_buffers")
}


def is_harmless_to_hold(value: object) -> bool:
    """Whether it is no module, tensor or container of them, which a guard must not keep alive."""
    if type(value) is BuiltinFunctionType:
        return value.__self__ is None or type(value.__self__) is ModuleType
    return value is ABSENT or is_constant(value) or isinstance(value, (FunctionType, ModuleType, type, Enum))


def _test_for(value: Any) -> tuple[str, tuple[object, ...]]:
    """An expression of `{0}` and some constants that is true while a trace could not tell `{0}` from the value."""
    kind = type(value)
    if issubclass(kind, Tensor):  # FSDP swaps a parameter for another at every step
        return "isinstance({0}, Tensor) and {0}.dtype is {1} and {0}.shape == {2}", (value.dtype, value.shape)
    if kind is MethodType:
        return "type({0}) is {1}", (kind,)
    if kind is BuiltinFunctionType:  # as a method, it is a new object each time
        return "type({0}) is {1} and ({0}.__name__, id({0}.__self__)) == {2}", (
            kind,
            (value.__name__, id(value.__self__)),
        )
    if is_constant(value) and value == value and kind not in _COMPARED_BY_IDENTITY:
        return "type({0}) is {1} and {0} == {2}", (kind, value)
    if is_harmless_to_hold(value):
        return "{0} is {1}", (value,)
    return "type({0}) is {1} and (id({0}),) == {2}", (kind, (id(value),))


class Guard(NamedTuple):
    owner: int  # the place of an earlier value: the module is first, and each guard adds what it read
    reader: Reader
    key: object
    test: str
    constants: tuple[object, ...]

    @staticmethod
    def on(owner: int, reader: Reader, key: object, value: object) -> Guard:
        return Guard(owner, reader, key, *_test_for(value))


class Guards:
    def __init__(self, guards: Iterable[Guard] = ()) -> None:
        self.all = list(guards)

    @functools.cached_property
    def hold(self) -> Callable[[object], bool]:
        """One function for them all, since a decoder layer has hundreds."""
        names, lines = namespace(), []
        for place, (owner, reader, key, test, constants) in enumerate(self.all, 1):
            expression = reader.expression if constants[0] is ABSENT else reader.expecting(key)
            lines.append(f"    p{place} = " + expression.format(f"p{owner}", names.literal(key)))
            lines.append(f"    if not ({test.format(f'p{place}', *map(names.literal, constants))}): return False")
        lines = ["try:", *lines, "    return True", "except AttributeError:", "    return False"]
        return names.function("guards_hold", ["p0"], lines)
