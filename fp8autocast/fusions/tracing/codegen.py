"""Turns lines of Python into a function. Only names that this package makes up appear in them; values are globals."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from ...torch_private.dynamo import never_traced_code


@functools.lru_cache(1024)
def _compiled(source: str) -> CodeType:
    """A model's layers have the same source, and differ only in their globals."""
    file = f"<fp8autocast generated {hash(source) & 0xFFFFFFFF:08x}>"
    linecache.cache[file] = len(source), None, source.splitlines(True), file  # for tracebacks and inspect.getsource
    return compile(source, file, "exec")


class Namespace:
    def __init__(self, **names: object) -> None:
        self.globals: dict[str, Any] = names

    def literal(self, value: object, hint: str = "c") -> str:
        """An expression for this very object."""
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        taken = self.globals.get(hint, value) is not value
        name = f"{hint}_{len(self.globals)}" if taken else hint
        self.globals[name] = value
        return name

    def function(self, name: str, parameters: Sequence[str], lines: Sequence[str]) -> Callable[..., Any]:
        source = f"def {name}({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)
        exec(_compiled(source), self.globals)
        function = self.globals.pop(name)
        never_traced_code(function.__code__)
        return function
