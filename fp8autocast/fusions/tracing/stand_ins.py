"""The values that a traced forward holds. Each hands whatever is done to it to the tracer."""

from __future__ import annotations

import dis
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NoReturn, Protocol

from .graph import Node, Path


class Stop(BaseException):
    """Ends a trace. The text completes "its forward ..."."""


class Handler(Protocol):
    def attribute(self, owner: StandIn, name: str, default: Any = ...) -> Any: ...
    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def operator(self, name: str, *operands: Any) -> Any: ...
    def item(self, owner: StandIn, key: Any) -> Any: ...
    def elements(self, owner: StandIn, count: int | None = None) -> list[Any]: ...
    def truth(self, value: StandIn) -> bool: ...
    def effect(self, what: str, *operands: Any) -> Any: ...


class Computed:
    """Behind the stand-in for a value that depends on the call. A change in place gives it a new node."""

    def __init__(self, node: Node, trusted: bool, length: int | None = None) -> None:
        self.node, self.length = node, length  # of a shape or another tuple
        self.trusted = trusted  # a tensor, number or tuple, whose methods run none of the user's code


class Real:
    """Behind the stand-in for an object that exists already."""

    def __init__(self, value: Any, place: int, path: Path | None) -> None:
        self.value, self.place, self.path = value, place, path  # `place` is among the values that guards read


def behind(stand_in: StandIn) -> Computed | Real:
    return object.__getattribute__(stand_in, "behind")


def _tracer(stand_in: StandIn) -> Handler:
    return object.__getattribute__(stand_in, "tracer")


@functools.lru_cache(4096)
def _unpacked_count(code: CodeType, offset: int) -> int | None:
    """How many values the code unpacks there: 2 for `a, b = pair`, -1 for `*shape`, and None for a loop."""
    running = [instruction for instruction in dis.get_instructions(code) if instruction.offset <= offset][-1]
    if running.opname == "UNPACK_SEQUENCE":
        return running.argval
    return -1 if running.opname in ("LIST_EXTEND", "CALL_FUNCTION_EX") else None


class StandIn:
    def __init__(self, tracer: Handler, what: Computed | Real) -> None:
        object.__setattr__(self, "tracer", tracer)
        object.__setattr__(self, "behind", what)

    def __getattribute__(self, name: str) -> Any:
        return _tracer(self).attribute(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        _tracer(self).effect(f"sets the attribute {name}", self, value)

    def __call__(*self_and_args: Any, **kwargs: Any) -> Any:
        self, *args = self_and_args
        return _tracer(self).call(self, tuple(args), kwargs)

    def __getitem__(self, key: object) -> Any:
        return _tracer(self).item(self, key)

    def __enter__(self) -> Any:
        return _tracer(self).effect("enters a context", self)

    def __exit__(self, *_: object) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        frame = sys._getframe(1)
        return iter(_tracer(self).elements(self, _unpacked_count(frame.f_code, frame.f_lasti)))

    def __bool__(self) -> bool:
        return _tracer(self).truth(self)

    def __format__(self, _: str) -> str:
        _tracer(self).effect("formats a value", self)
        return "?"

    def _refuse(self, *_: object) -> NoReturn:
        raise Stop("needs the value of something that is only known when it runs")

    __delattr__ = __delitem__ = __hash__ = __repr__ = __str__ = __index__ = __int__ = __float__ = _refuse


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: StandIn, *others: object) -> Any:
        return _tracer(self).operator(name, *((*others, self) if reflected else (self, *others)))

    return method


_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow", "matmul": "matmul"}
_ARITHMETIC |= {"floordiv": "floor_divide", "mod": "remainder", "and": "bitwise_and", "or": "bitwise_or"}
_OTHERS = {name: name for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "contains")}
_OTHERS |= {"invert": "bitwise_not", "setitem": "index_put_"}
OPERATORS: dict[str, Callable[..., Any]] = {}  # Python's, by the names of torch's that the tracer is told
for _python, _torch in (_ARITHMETIC | _OTHERS | {f"i{key}": f"{op}_" for key, op in _ARITHMETIC.items()}).items():
    setattr(StandIn, f"__{_python}__", _operator(_torch))
    OPERATORS[_torch] = getattr(operator, f"__{_python}__")
for _python, _torch in _ARITHMETIC.items():
    setattr(StandIn, f"__r{_python}__", _operator(_torch, reflected=True))


def is_stand_in(value: object) -> bool:
    """`isinstance` would ask the stand-in for its `__class__`."""
    return type(value) is StandIn
