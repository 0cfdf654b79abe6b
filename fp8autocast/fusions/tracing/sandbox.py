"""Runs a Python function's own code so that it can reach nothing but stand-ins, and cannot run for long."""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

MAX_LINES = 5000
# They write past the stand-ins, or ask questions that a stand-in cannot intercept.
_REFUSED = {"STORE_GLOBAL", "DELETE_GLOBAL", "MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"}


class OutOfLines(BaseException):
    """Contained code has run for too long."""


@functools.lru_cache(1024)
def is_containable(code: CodeType) -> bool:
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        writes_closure = step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars
        # A `try` could catch the exception that ends a trace. A `with` cannot, since its manager is a stand-in.
        catches = step.opname == "PUSH_EXC_INFO" and following.opname != "WITH_EXCEPT_START"
        if writes_closure or catches or step.opname in _REFUSED or step.opname == "SETUP_FINALLY":
            return False
    return all(is_containable(one) for one in code.co_consts if isinstance(one, CodeType))


@functools.lru_cache(1024)
def _identity_tests(code: CodeType) -> dict[int | None, list[dis.Instruction]]:
    """For each line that uses `is` on something other than None, the instructions that lead up to it."""
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    found, since_branch = dict[int | None, list[dis.Instruction]](), list[dis.Instruction]()
    for step in dis.get_instructions(code):
        last = since_branch[-1] if since_branch else step
        if step.opname == "IS_OP" and (last.opname, last.argval) != ("LOAD_CONST", None):
            found.setdefault(lines[step.offset], []).extend(since_branch)
        since_branch = [] if step.opname.startswith(("POP_", "JUMP", "STORE_")) else [*since_branch, step]
    return found


def _read_by(steps: list[dis.Instruction], frame: FrameType) -> tuple[list[Any], list[str]]:
    """The values of the variables, and the names of the attributes."""
    names = [one.argval for one in steps if one.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))]
    variables = [frame.f_locals.get(name) for one in names for name in (one if isinstance(one, tuple) else [one])]
    return variables, [one.argval for one in steps if one.opname in ("LOAD_ATTR", "LOAD_METHOD")]


class _Globals(dict[str, Any]):
    def __init__(self, look_up: Callable[[str], Any]) -> None:
        super().__init__(__builtins__={})  # without them, an import fails
        self.look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self.look_up(name)


def contained(
    code: CodeType, look_up: Callable[[str], Any], cells: list[Any], defaults: tuple[Any, ...], keywords: dict[str, Any]
) -> FunctionType:
    """The code as a function whose globals and builtins all come from `look_up`."""
    function = FunctionType(code, _Globals(look_up), None, defaults, tuple(CellType(one) for one in cells))
    function.__kwdefaults__ = keywords
    return function


@contextlib.contextmanager
def limited(on_identity_test: Callable[[list[Any], list[str]], None]) -> Iterator[None]:
    """Stops contained code after MAX_LINES lines. No stand-in sees an `is`, so this reports what leads up to one."""
    lines, before = 0, sys.gettrace()

    def on_event(frame: FrameType, _event: str, _argument: object) -> Any:
        nonlocal lines
        if type(frame.f_globals) is not _Globals:
            return None
        if (lines := lines + 1) > MAX_LINES:
            raise OutOfLines
        if steps := _identity_tests(frame.f_code).get(frame.f_lineno):
            on_identity_test(*_read_by(steps, frame))
        return on_event

    sys.settrace(on_event)
    try:
        yield
    finally:
        sys.settrace(before)


def was_raised_on_purpose(error: BaseException) -> bool:
    """Whether contained code was at a `raise` statement."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or type(last.tb_frame.f_globals) is not _Globals:
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
