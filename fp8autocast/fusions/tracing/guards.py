"""What a trace read, in a form that is quick to read again. While all of it is unchanged, the trace still holds."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

ABSENT = type("Absent", (), {})()
_CONSTANTS = frozenset(
    {type(None), bool, int, float, str, bytes, type(...), torch.dtype, torch.device, torch.memory_format, CodeType}
)
Reader = Callable[[Any, Any, object], Any]  # (owner, key, default), like getattr


def is_constant(value: object) -> bool:
    kind = type(value)
    return kind in _CONSTANTS or (kind in (tuple, torch.Size) and all(map(is_constant, value)))  # type: ignore[call-overload]


def signature(value: Any) -> object:
    """All of a value that a trace can depend on without a further read. It keeps no module or tensor alive."""
    kind = type(value)
    if issubclass(kind, nn.Module):
        return kind, id(value)
    if issubclass(kind, Tensor):
        return Tensor, value.dtype, value.shape  # FSDP swaps a parameter for another at every step
    if kind is MethodType:
        return MethodType
    if kind is BuiltinFunctionType:  # as a method, it is a new object each time
        return value.__name__, id(value.__self__)
    return kind, value if is_constant(value) else id(value)


class Guard(NamedTuple):
    owner: int  # the place of an earlier value: the module is first, and each guard adds what it read
    read: Reader
    key: object
    expected: object
    shortcut: object  # the very value, where keeping that alive does no harm

    @staticmethod
    def on(owner: int, read: Reader, key: object, value: object) -> Guard:
        harmless = (
            value is ABSENT
            or is_constant(value)
            or isinstance(value, (FunctionType, BuiltinFunctionType, ModuleType, type, Enum))
        )
        return Guard(owner, read, key, signature(value), value if harmless else object())


def hold(guards: Sequence[Guard], module: object) -> bool:
    values = [module]
    for owner, read, key, expected, shortcut in guards:
        value = read(values[owner], key, ABSENT)
        if value is not shortcut and signature(value) != expected:
            return False
        values.append(value)
    return True


def merged(lists: Iterable[Sequence[Guard]]) -> list[Guard]:
    """Guards that hold when all the lists do, and read each value once. The lists must all hold now."""
    result: list[Guard] = []
    known: dict[tuple[int, Reader, object], int] = {}
    for guards in lists:
        places = [0]
        for owner, read, key, *rest in guards:
            if (places[owner], read, key) not in known:
                result.append(Guard(places[owner], read, key, *rest))
                known[places[owner], read, key] = len(result)
            places.append(known[places[owner], read, key])
    return result


def read_global(function: FunctionType, name: str, default: object) -> Any:
    found = function.__globals__.get(name, default)
    return getattr(builtins, name, default) if found is default else found


def read_cell(function: Any, index: int, default: object) -> Any:
    try:
        return function.__closure__[index].cell_contents
    except ValueError:
        return default


def read_item(container: Any, key: object, default: object) -> Any:
    try:
        return container[key]
    except LookupError:
        return default


def read_keys(container: Any, _: None, default: object) -> Any:
    return tuple(container if isinstance(container, dict) else range(len(container)))


def read_class_attribute(owner: object, name: str, default: object) -> Any:
    return getattr(type(owner), name, default)


def read_inherited(owner: Any, class_and_name: tuple[Any, str], default: object) -> Any:
    kind, name = class_and_name
    return getattr(super(kind, type(owner)), name, default) if isinstance(owner, kind) else default


def read_part(module: nn.Module, table_and_name: tuple[str, str], default: object) -> Any:
    """A child, parameter or buffer. `getattr` finds those only after a failed look-up, which is slow."""
    (table, name), fields = table_and_name, module.__dict__
    if name in fields or name not in fields[table] or name in type(module).__dict__:
        return getattr(module, name, default)
    return fields[table][name]
