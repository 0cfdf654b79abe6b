"""Turns lines of Python into a function. Only names that this package makes up appear in them; values are cells."""

from __future__ import annotations

import functools
import keyword
import linecache
from collections.abc import Callable, Sequence
from typing import Any

from ...torch_private.dynamo import never_traced_code


def is_name(text: object) -> bool:
    return type(text) is str and text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


@functools.lru_cache(1024)
def _factory(source: str) -> Callable[..., Any]:
    """A model's layers have the same source, and differ only in their cells.

    With globals in their place, Python would undo its specialisations at each layer, and Dynamo would guard on those
    of the first layer that it saw.
    """
    file, names = f"<fp8autocast generated {hash(source) & 0xFFFFFFFF:08x}>", dict[str, Any]()
    linecache.cache[file] = len(source), None, source.splitlines(True), file  # for tracebacks and inspect.getsource
    exec(compile(source, file, "exec"), names)
    return names["factory"]


class Namespace:
    def __init__(self, **names: object) -> None:
        self.values: dict[str, Any] = names
        self._names = {id(value): name for name, value in names.items()}

    def literal(self, value: object, hint: str = "c") -> str:
        """An expression for this very object."""
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        if id(value) not in self._names:
            name = self._names[id(value)] = f"{hint}_{len(self.values)}" if hint in self.values else hint
            self.values[name] = value
        return self._names[id(value)]

    def function(self, name: str, parameters: Sequence[str], lines: Sequence[str]) -> Callable[..., Any]:
        source = f"def factory({', '.join(self.values)}):\n    def {name}({', '.join(parameters)}):\n"
        source += "".join(f"        {line}\n" for line in lines) + f"    return {name}\n"
        function = _factory(source)(*self.values.values())
        never_traced_code(function.__code__)
        return function
