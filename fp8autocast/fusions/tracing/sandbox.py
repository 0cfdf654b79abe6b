"""Runs a Python function's own code so that it can reach nothing but stand-ins, and cannot run for long."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from .opcodes import KNOWN_OPCODES

MAX_LINES = 5000
_LOADS, _ENDS = ("LOAD_FAST", "LOAD_DEREF"), ("POP_", "JUMP", "STORE_")


class OutOfLines(BaseException):
    """Contained code has run for too long."""


@functools.lru_cache(1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@functools.lru_cache(1024)
def is_containable(code: CodeType) -> bool:
    for step, following in itertools.pairwise(_instructions(code)):
        writes_closure = step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars
        # A `try` could catch the exception that ends a trace. A `with` cannot, since its manager is a stand-in.
        catches = step.opname == "PUSH_EXC_INFO" and following.opname != "WITH_EXCEPT_START"
        if writes_closure or catches or step.opname not in KNOWN_OPCODES:
            return False
    return all(is_containable(constant) for constant in code.co_consts if isinstance(constant, CodeType))


class IdentityTest(NamedTuple):
    """A use of `is`."""

    steps: list[dis.Instruction]  # all that may compute its operands
    against_none: bool


@functools.lru_cache(1024)
def _identity_tests(code: CodeType) -> dict[int | None, list[IdentityTest]]:
    """By line."""
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    steps, found = _instructions(code), dict[int | None, list[IdentityTest]]()
    for at, step in enumerate(steps):
        if step.opname != "IS_OP" and not step.opname.endswith("_NONE"):
            continue
        after_none = step.opname == "IS_OP" and (steps[at - 1].opname, steps[at - 1].argval) == ("LOAD_CONST", None)
        line, against_none, end = lines[step.offset], after_none or step.opname != "IS_OP", at - after_none
        start, last = end, steps[end - 1]
        while start and (lines[steps[start - 1].offset] == line or not steps[start - 1].opname.startswith(_ENDS)):
            start -= 1
        stored = [instruction.argval for instruction in steps[start:end] if instruction.opname.startswith("STORE_")]
        # The usual `name is None` reads nothing else.
        alone = against_none and last.opname.startswith(_LOADS) and not (stored or steps[end].is_jump_target)
        found.setdefault(line, []).append(IdentityTest([last] if alone else steps[start:end], against_none))
    return found


def contained_frames() -> list[FrameType]:
    """The innermost first."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe()) if type(frame.f_globals) is _Globals]


@functools.lru_cache(4096)
def identity_tests_at(code: CodeType, offset: int) -> list[IdentityTest]:
    """Those whose operand the instruction there may be computing."""
    tests = [test for on_line in _identity_tests(code).values() for test in on_line]
    # A running instruction's offset may be that of the caches after it.
    running = max(instruction.offset for instruction in _instructions(code) if instruction.offset <= offset)
    return [test for test in tests if any(step.offset == running for step in test.steps)]


def unpacks_into_a_call() -> bool:
    """Whether the innermost contained function is at the star of `f(*a, b)` or `f((*a, b))`, and so keeps no tuple."""
    frame = contained_frames()[0]
    running = max(
        instruction.offset for instruction in _instructions(frame.f_code) if instruction.offset <= frame.f_lasti
    )
    names = [
        instruction.opname
        for instruction in _instructions(frame.f_code)
        if instruction.offset >= running and instruction.opname != "PUSH_NULL"
    ]
    ends = (at for at, name in enumerate(names) if name in ("LIST_TO_TUPLE", "CALL_INTRINSIC_1", "BUILD_LIST"))
    end = next(ends, None) if names[0] == "LIST_EXTEND" else None
    return end is not None and names[end] != "BUILD_LIST" and names[end + 1].startswith(("CALL", "PRECALL"))


def is_keyword_dictionary(value: object) -> bool:
    """Whether it is the `**kwargs` of the innermost contained function."""
    arguments = inspect.getargvalues(contained_frames()[0])
    return arguments.keywords is not None and arguments.locals.get(arguments.keywords) is value


def _read_by(steps: list[dis.Instruction], frame: FrameType) -> tuple[list[Any], list[str]]:
    """The values of the variables, and the names of the attributes."""
    names = [instruction.argval for instruction in steps if instruction.opname.startswith((*_LOADS, "STORE_FAST_LOAD"))]
    variables = [
        frame.f_locals.get(name) for loaded in names for name in (loaded if isinstance(loaded, tuple) else [loaded])
    ]
    return variables, [
        instruction.argval for instruction in steps if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
    ]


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
    function = FunctionType(code, _Globals(look_up), None, defaults, tuple(CellType(value) for value in cells))
    function.__kwdefaults__ = keywords
    return function


@contextlib.contextmanager
def limited(on_identity_test: Callable[[list[Any], list[str], bool], None]) -> Iterator[None]:
    """Stops contained code after MAX_LINES lines. No stand-in sees an `is`, so this reports what leads up to one."""
    lines, before = 0, sys.gettrace()

    def on_event(frame: FrameType, _event: str, _argument: object) -> Any:
        nonlocal lines
        if type(frame.f_globals) is not _Globals:
            return None
        if (lines := lines + 1) > MAX_LINES:
            raise OutOfLines
        for test in _identity_tests(frame.f_code).get(frame.f_lineno, ()):
            on_identity_test(*_read_by(test.steps, frame), test.against_none)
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
