"""Text for terminals and error messages."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Sequence
from typing import Any


def printable(text: str) -> str:
    """Escapes what a terminal would obey instead of showing."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def one_line(error: BaseException, most: int = 300) -> str:
    """Another library's message, to quote in one of ours."""
    return " ".join(str(error).split())[:most]


def some(names: Iterable[str]) -> str:
    """The first few, quoted, for an error message."""
    listed = list(names)
    return ", ".join(map(repr, listed[:3])) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")


def library(name: str, wanted_for: str, error_type: type[Exception]) -> Any:
    """An optional package, or an error that says how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        raise error_type(f"{wanted_for} needs {package}; run `pip install {package}`.") from error


def table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Iterable[int] = ()) -> str:
    """Aligned columns; those whose numbers are in `right` to the right."""
    lines, right = [[printable(str(cell)) for cell in row] for row in (header, *rows)], set(right)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligned = (
        [cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(line)]
        for line in lines
    )
    return "\n".join("  ".join(line).rstrip() for line in aligned)
