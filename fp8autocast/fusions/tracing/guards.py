"""What a trace read, in a form that is quick to read again. While all of it is unchanged, the trace still holds."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
    if isinstance(value, Tensor):
        return Tensor, value.dtype, value.shape  # FSDP swaps a parameter for another at every step
    if type(value) is MethodType:
        return MethodType
    if type(value) is BuiltinFunctionType:  # as a method, it is a new object each time
        return value.__name__, id(value.__self__)
    return (type(value), value) if is_constant(value) else (type(value), id(value))


class Guard(NamedTuple):
    owner: int  # the place of an earlier value: the module is first, and each guard adds what it read
    read: Reader
    key: object
    expected: object
    shortcut: object  # the very value, where keeping that alive does no harm

    @staticmethod
    def on(owner: int, read: Reader, key: object, value: object) -> Guard:
        harmless = value is ABSENT or is_constant(value) or isinstance(value, (FunctionType, ModuleType, type))
        return Guard(owner, read, key, signature(value), value if harmless else object())


def hold(guards: Sequence[Guard], module: object) -> bool:
    values = [module]
    for owner, read, key, expected, shortcut in guards:
        value = read(values[owner], key, ABSENT)
        if value is not shortcut and signature(value) != expected:
            return False
        values.append(value)
    return True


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


def read_inherited(owner: object, class_and_name: tuple[type, str], default: object) -> Any:
    kind, name = class_and_name
    return next((vars(one)[name] for one in _after(kind, type(owner)) if name in vars(one)), default)


def _after(kind: type, derived: type) -> tuple[type, ...]:
    return derived.__mro__[derived.__mro__.index(kind) + 1 :] if kind in derived.__mro__ else ()
