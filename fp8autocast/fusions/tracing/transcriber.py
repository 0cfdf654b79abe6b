"""Lists the statements that a forward would execute, so that a fusion can replace some and run the rest.

The Tracer simplifies what it sees, for the sake of proofs. Here each operation on a computed value is kept exactly as
written. Only the forward's Python control flow disappears, where guards settle it. Where data decides, both branches
are kept. Whatever cannot be reproduced exactly ends the attempt, and the module's own forward then runs.
"""

from __future__ import annotations

import inspect
import math
import operator
import sys
from collections.abc import Hashable, Sequence
from types import FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ...errors import StateError
from . import objects, sandbox, torch_ops
from .graph import ARGUMENT, Node, NotFusable, Path, Trace
from .guards import (
    ABSENT,
    ATTRIBUTE,
    CLASS_ATTRIBUTE,
    GLOBAL,
    HOOKS,
    ITEM,
    KEYS,
    Reader,
    is_constant,
    is_harmless_to_hold,
)
from .stand_ins import OPERATORS, Computed, Real, StandIn, Stop, behind, is_stand_in
from .statements import IF, RETURN, UNPACK, Kind, Statement, Variable
from .tracer import (
    MAX_TRACES,
    PAIR,
    THE_INPUT,
    USUAL_RANK,
    Missing,
    Settings,
    Signature,
    Tracer,
    gets_module,
    is_unknown,
    objects_in,
)

MODULE, ORIGINAL = Variable("self"), Variable("original")  # the latter calls the module's own forward
_ASKS_ONLY = torch.is_grad_enabled, torch.compiler.is_compiling, isinstance, len, hasattr, type
MAX_OPTIONAL_BRANCHES = 3
_UNKNOWN_LOOP = "loops over something that is only known when it runs"
_NORMS_AND_ACTIVATIONS = {"rms_norm", "layer_norm", "rsqrt", "sqrt", "relu", "gelu", "silu", "erf", "tanh", "sigmoid"}
_SEE_THE_CALLER = globals, locals, eval, exec, breakpoint, sys._getframe, inspect.currentframe, inspect.stack


class Restart(BaseException):
    """What the transcriber has just learnt changes earlier statements."""


class Held(Computed):
    """Behind the stand-in for a variable."""

    def __init__(self, variable: Variable, origin: Hashable = None) -> None:
        super().__init__(Node(ARGUMENT), False)
        self.variable = variable
        self.origin = origin  # the instruction that computed it, if it may yet turn out to be None
        self.rank: int | None = None  # of a tensor
        self.rank_of_parts: int | None = None  # of a tuple of them
        self.method: tuple[Held, str] | None = None  # whose attribute it is
        self.dtype: torch.dtype | None = None  # of a tensor that was just cast
        self.number: float | None = None  # as it was when it was read


def held(value: Any) -> Held | None:
    what = behind(value) if is_stand_in(value) else None
    return what if isinstance(what, Held) else None


def _held_in(value: Any, depth: int = 4) -> list[Held]:
    """Also in containers, and in what a local function has captured."""
    if type(value) is FunctionType:
        value = [cell.cell_contents for cell in value.__closure__ or ()]
    if type(value) in (tuple, list, dict) and depth:
        return [
            inner for part in (value.values() if type(value) is dict else value) for inner in _held_in(part, depth - 1)
        ]
    return [found] if (found := held(value)) else []


def _is_helper(function: FunctionType, args: Sequence[Any]) -> bool:
    """Whether it may call a module's layers, compute a norm or an activation, or do no more than arithmetic."""
    names = function.__code__.co_names
    is_likely = gets_module(args) or len(names) < 2 or not _NORMS_AND_ACTIVATIONS.isdisjoint(names)
    return is_likely and not str(function.__globals__.get("__name__")).startswith(("torch.", "fp8autocast."))


def _joined(before: tuple[Any, ...], sizes: Any, after: tuple[Any, ...]) -> tuple[Any, ...]:
    return *before, *sizes, *after


def _require_unchanged(name: str, found: Any, expected: Any) -> None:
    if type(expected) is dict:
        same = found.keys() == expected.keys() and all(map(operator.is_, found.values(), expected.values()))
    else:
        same = found is expected or (type(found) is type(expected) and found == expected)
    if not same:
        raise StateError(f"A call within a fused forward changed {name}, which that reads; convert with fuse=False.")


def _fail_as_original(original: Any) -> NoReturn:
    original()
    raise StateError("A fused forward came to a `raise` that the module's own did not; convert with fuse=False.")


class Transcriber(Tracer):
    def __init__(self, module: nn.Module, signature: Signature, mixin: type) -> None:
        super().__init__(module, signature.autocast, Settings(lambda _: False))
        self.signature, self.mixin = signature, mixin
        count = len(signature.args) + len(signature.kwargs)
        self.parameters = [MODULE, ORIGINAL, *(Variable(f"a{at}") for at in range(count))]
        # Learnt by earlier attempts.
        self.may_be_none: set[Hashable] = set()
        self.not_followed: dict[Hashable, str] = {}  # with the reason

    def transcribe(self) -> list[Statement]:
        """Raises NotFusable. The statements' function takes `parameters`: the two above, and the call's arguments."""
        while True:
            self.followed: list[Hashable] = []
            try:
                return self._all_branches([], [0])
            except Restart:
                continue

    def _all_branches(self, choices: list[bool], count: list[int]) -> list[Statement]:
        """The statements from the last of these choices on."""
        count[0] += 1
        if count[0] > 2 * MAX_TRACES:
            reason = "has too many branches that depend on data"
            self._give_up_on(self.followed.pop() if self.followed else None, reason)
        trace = self.run(self.signature, list(choices), self.mixin)
        forks = [at for at, statement in enumerate(self.statements) if statement.function is IF]
        block = self.statements[forks[len(choices) - 1] + 1 if choices else 0 :]
        if len(forks) > len(choices):
            del block[block.index(fork := self.statements[forks[len(choices)]]) + 1 :]
            fork.branches = tuple(self._all_branches([*choices, taken], count) for taken in (False, True))
            return block
        trace.stopped = trace.stopped or (_UNKNOWN_LOOP if self._starred is not None else None)
        if trace.stopped is None and not self.made_text:
            return [*block, Statement((), RETURN, (trace.result,))]
        if not (trace.raised and choices):
            self._give_up_on(self.failed_in, trace.stopped or "formats a value")
        return [Statement((), _fail_as_original, (ORIGINAL,), kind=Kind.EFFECT)]

    def _give_up_on(self, function: Hashable, reason: str) -> NoReturn:
        """A function or child that cannot be transcribed can still be called."""
        if function is None:
            raise NotFusable(f"its forward {reason}")
        self.not_followed[function] = reason
        raise Restart

    def begin(self, trace: Trace, choices: list[bool]) -> StandIn:
        self.statements: list[Statement] = []
        self.marks: dict[Variable, object] = {}  # of the arguments
        self.failed_in: Hashable = None
        self.made_text = False
        self._starred: Any = None  # stands for sizes of an unknown number, on their way into a `view`
        self._variables = {0: MODULE}  # by place
        self._touched: set[int] = set()  # objects whose own code has run, and may have changed them
        return super().begin(trace, choices)

    def arguments(self, signature: Signature) -> list[Any]:
        found: dict[Variable, Any] = {}
        marks = [*signature.args, *dict(signature.kwargs).values()]
        variables = [
            self.parameters[2 + (marks.index(mark) if mark == THE_INPUT else at)] for at, mark in enumerate(marks)
        ]
        for variable, mark, rank in zip(variables, marks, signature.ranks or [USUAL_RANK] * len(marks), strict=True):
            what, self.marks[variable] = Held(variable), mark
            what.rank, what.length = rank, 2 if mark == PAIR else None
            found.setdefault(variable, StandIn(self, what) if is_unknown(mark) else mark)
        return [found[variable] for variable in variables]

    # Statements.

    def as_nodes(self, value: Any) -> Any:
        """What a statement holds for a value of the transcribed code."""
        kind = type(value)
        if kind is StandIn:
            if value is self._starred:
                raise Stop(_UNKNOWN_LOOP)
            what = behind(value)
            return what.variable if isinstance(what, Held) else self.variable_for(what)  # type: ignore[arg-type]
        if kind in (tuple, list):
            return kind(map(self.as_nodes, value))
        if kind is dict:
            return {key: self.as_nodes(entry) for key, entry in value.items()}
        if kind is slice:
            return slice(*self.as_nodes((value.start, value.stop, value.step)))
        if not is_constant(value) and kind is not type:
            raise Stop(f"passes on a {kind.__name__} that it has made")
        return value

    def variable_for(self, what: Real) -> Any:
        """A proof must keep no module or tensor alive, so the statements read those again."""
        return self._variable_at(what.place)

    def _variable_at(self, place: int) -> Any:
        if place not in self._variables:
            owner, reader, key, *_ = self.guards[place - 1]
            if is_harmless_to_hold(value := self._places[owner, reader, key][1]):
                return value
            (self._variables[place],) = self.emit(reader, (self._variable_at(owner), key), Kind.READ).targets
        return self._variables[place]

    def emit(self, function: Any, args: tuple[Any, ...], kind: Kind, count: int = 1, **fields: Any) -> Statement:
        targets = tuple(Variable(f"v{len(self.statements)}" + f"_{at}" * (count > 1)) for at in range(count))
        self.statements.append(Statement(targets, function, args, kind=kind, **fields))
        self.has_effects |= kind is Kind.EFFECT
        return self.statements[-1]

    def _compute(self, function: Any, args: tuple[Any, ...], kind: Kind) -> Any:
        return self._unknown(self.emit(function, self.as_nodes(args), kind).targets[0])

    def _unknown(self, variable: Variable, index: int = 0) -> Any:
        """No stand-in can answer `is None`. So where the code will ask that, the statements ask it right away."""
        frames = sandbox.contained_frames()
        origin = (frames[0].f_code, frames[0].f_lasti, index) if frames else None
        tests = [test for frame in frames for test in sandbox.identity_tests_at(frame.f_code, frame.f_lasti)]
        if not all(test.against_none for test in tests):
            raise Stop("uses `is` on something that is only known when it runs")
        if not tests and origin not in self.may_be_none:
            return StandIn(self, Held(variable, origin))
        (is_none,) = self.emit(operator.is_, (variable, None), Kind.READ).targets
        return None if self.truth(StandIn(self, Held(is_none))) else StandIn(self, Held(variable))

    def _check_identity_test(self, variables: list[Any], attributes: list[str], against_none: bool) -> None:
        found = _held_in(variables)
        if found and not against_none:
            raise Stop("uses `is` on something that is only known when it runs")
        if origins := {tensor.origin for tensor in found} - {None}:
            self.may_be_none |= origins
            raise Restart

    def was_raised(self, error: BaseException) -> bool:
        """Also on a branch that the module is not made for, where it misses a name or uses None."""
        misses = isinstance(error, (Missing, UnboundLocalError)) or "'NoneType' object" in str(error)
        return misses or super().was_raised(error)

    def effect(self, what: str, *operands: Any, callee: object = None) -> Any:
        if what != "formats a value":  # the message of an exception, unless forward returns after all
            raise Stop(what)
        self.made_text = True

    # Reads.

    def _wrap(self, value: Any, place: int, path: Path | None) -> Any:
        if not isinstance(value, Tensor):
            return super()._wrap(value, place, path)
        self._variables.pop(place, None)  # a call may have put another tensor there
        return StandIn(self, Held(self._variable_at(place)))

    def read(self, owner: Real, reader: Reader, key: Any, path: Path | None = None) -> Any:
        """Guards are checked before the call. So after an effect, numbers are read again and flags checked again."""
        is_data = reader in (GLOBAL, ITEM, KEYS) or (reader is ATTRIBUTE and not objects.is_function(owner.value))
        value = reader.read(owner.value, key)
        if not (self.has_effects and is_data and (value is ABSENT or is_constant(value))):
            return super().read(owner, reader, key, path)
        (now,) = self.emit(reader, (self._variable_at(owner.place), key), Kind.READ, known=value).targets
        if type(value) in (int, float):
            if number := held(found := self._unknown(now)):
                number.number = value
            return found
        self.emit(_require_unchanged, (str(key or "a container"), now, value), Kind.READ, 0)
        return super().read(owner, reader, key, path)

    def _is_settled(self, value: Any) -> bool:
        what = behind(value)
        return isinstance(what, Real) and id(what.value) not in self._touched

    def attribute(self, owner: StandIn, name: str, default: Any = ABSENT) -> Any:
        what = behind(owner)
        if isinstance(what, Real) and objects.is_safe_to_read(what.value, name):
            is_child = isinstance(what.value, nn.Module) and name in what.value._modules
            if is_child or self._is_settled(owner):
                return super().attribute(owner, name, default)
        if isinstance(what, Real) and type(what.value) in objects.CONTAINERS:
            self._touched.add(id(what.value))  # its method may change it
        found = self._compute(getattr, (owner, name) if default is ABSENT else (owner, name, default), Kind.READ)
        if isinstance(what, Held) and (result := held(found)):
            result.method, result.length = (what, name), what.rank if name == "shape" else None
        return found

    def item(self, owner: StandIn, key: Any) -> Any:
        if self._is_settled(owner) and is_constant(key):
            value = self._real(owner).value
            if type(value) in objects.CONTAINERS or (type(key) is int and objects.holds_children_in_order(value)):
                return super().item(owner, key)
        shape = held(owner)
        found = self._compute(operator.getitem, (owner, key), Kind.READ if shape and shape.length else Kind.PURE)
        is_slice = type(key) is slice and is_constant((key.start, key.stop, key.step))
        if shape and shape.length is not None and is_slice and (part := held(found)):
            part.length = len(range(shape.length)[key])
        if (
            shape
            and type(key) is tuple
            and all(part is ... or type(part) is slice for part in key)
            and (part := held(found))
        ):
            part.rank = shape.rank
        return found

    def elements(self, owner: StandIn, count: int | None = None) -> list[Any]:
        if self._is_settled(owner):
            return super().elements(owner, count)
        what, is_star = held(owner), count is not None and count < 0
        if count is None or is_star:
            count = what.length if what else None
        if count is None and what and is_star and self._starred is None and sandbox.unpacks_into_a_call():
            self._starred = StandIn(self, Held(what.variable))
            return [self._starred]
        if count is None:
            raise Stop(_UNKNOWN_LOOP)
        targets = self.emit(UNPACK, (self.as_nodes(owner),), Kind.READ, count).targets
        parts = [self._unknown(target, index) for index, target in enumerate(targets)]
        for part in filter(None, map(held, parts)):
            part.rank = what.rank_of_parts if what else None
        return parts

    def _without_star(self, function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """`x.view(*sizes, -1)` becomes `x.view((*sizes, -1))`, of a tuple that a statement makes."""
        sizes, what = args[0] if len(args) == 1 and type(args[0]) is tuple else args, held(function)
        at = next((at for at, size in enumerate(sizes) if size is self._starred), None)
        if at is None or not (what and what.method and what.method[1] in ("view", "reshape")):
            return args
        self._starred = None
        return (self._compute(_joined, (sizes[:at], sizes[at], sizes[at + 1 :]), Kind.READ),)

    def truth(self, value: StandIn) -> bool:
        if self._is_settled(value):
            return super().truth(value)
        self.emit(IF, (self.as_nodes(value),), Kind.READ, 0)
        return self.next_choice()

    def operator(self, name: str, *operands: Any) -> Any:
        if all(self._is_settled(operand) for operand in operands if is_stand_in(operand)):
            container = self._real(operands[0]).value if name == "contains" else []
            if type(container) in objects.CONTAINERS:
                return super().operator(name, *operands)
        return self.apply(name, operands, {})

    def apply(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.endswith("_") and is_stand_in(args[0]) and isinstance(target := behind(args[0]), Real):
            self._touched.add(id(target.value))
        found = self._compute(OPERATORS[op], args, Kind.EFFECT if op.endswith("_") else Kind.PURE)
        lengths = [
            len(argument) if type(argument) is tuple else getattr(held(argument), "length", None) for argument in args
        ]
        if op == "add" and None not in lengths and (joined := held(found)):
            joined.length = sum(lengths)  # type: ignore[arg-type]
        return found

    def _len(self, value: Any) -> Any:
        if not is_stand_in(value) or self._is_settled(value):
            return super()._len(value)
        return what.length if (what := held(value)) and what.length else self._compute(len, (value,), Kind.READ)

    def _isinstance(self, value: Any, classes: Any) -> Any:
        return (
            self._compute(isinstance, (value, classes), Kind.READ)
            if held(value)
            else super()._isinstance(value, classes)
        )

    def _hasattr(self, owner: Any, name: str) -> Any:
        if not is_stand_in(owner):
            return hasattr(owner, name)
        if self._is_settled(owner) and objects.is_safe_to_read(self._real(owner).value, name):
            return self.read_attribute(self._real(owner), name) is not ABSENT
        return self._compute(hasattr, (owner, name), Kind.READ)

    # Calls.

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value = None if held(function) else self._real(function).value
        first = behind(args[0]) if args and is_stand_in(args[0]) else None
        owner = first.value if isinstance(first, Real) else None
        if any(value is builtin for builtin in (*_SEE_THE_CALLER, *(() if args else (vars, dir)))):
            raise Stop(f"calls {value.__name__}(), which would see the generated function")  # type: ignore[union-attr]
        if isinstance(value, nn.Module):
            return self._call_module(function, args, kwargs)
        if type(value) is MethodType or (value is type and owner is not None):
            return super().call(function, args, kwargs)
        if type(value) is FunctionType and owner is not None and hasattr(type(owner), value.__name__):
            is_own = isinstance(owner, nn.Module) and not str(value.__module__).startswith("torch.nn.modules.module")
            if is_own and value.__name__ == "forward":  # under a decorator, so it succeeds or fails with its module
                return self._inline(function, args, kwargs)
            if is_own and value.__code__ not in self.not_followed:
                return self.follow(value.__code__, function, args, kwargs)
            self._touched.add(id(owner))
        elif (names := self.signature_of(value, args, kwargs)) is not None:
            return names
        elif objects.has_python_call(value) and isinstance(owner, nn.Module):
            return self.call(self.read(self._real(function), CLASS_ATTRIBUTE, "__call__"), (function, *args), kwargs)
        follows = type(value) is FunctionType and value.__code__ not in self.not_followed and _is_helper(value, args)
        if follows and (fixed := self._with_fixed_numbers(args)) is not None:
            return self.follow(value.__code__, function, fixed, kwargs, optional=True)  # type: ignore[union-attr]
        return self.call_as_it_is(function, args, kwargs)

    def _with_fixed_numbers(self, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """A helper that is given a method may loop over it, as `apply_chunking_to_forward` does.

        So it is followed for its integers as they are now. On the other branch, which gets None, it is only called.
        """
        if not any(type(argument) is MethodType for argument in objects_in(args)):
            return args
        fixed = [
            what.number if (what := held(argument)) and type(what.number) is int else argument for argument in args
        ]
        changed = [(argument, number) for argument, number in zip(args, fixed, strict=True) if argument is not number]
        return tuple(fixed) if all(self.apply("eq", pair, {}) for pair in changed) else None

    def follow(
        self, name: Hashable, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], optional: bool = False
    ) -> Any:
        """An `optional` function is followed only in the hope of a merge, and so is not worth many branches."""
        self.followed += [name] * (name not in self.followed)
        branches, starred = self._branches, self._starred
        try:
            result = self._inline(function, args, kwargs)
            if self._starred is not None and self._starred is not starred:
                raise Stop(_UNKNOWN_LOOP)
            if optional and self._branches - branches > MAX_OPTIONAL_BRANCHES:
                raise Stop("has too many branches that depend on data")
        except (Stop, Exception):
            self.failed_in = self.failed_in or name
            raise
        return result

    def touch(self, module: nn.Module) -> None:
        self._touched.update(map(id, module.modules()))

    def _call_module(self, module: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        what = self._real(module)
        self.touch(what.value)
        found = self.call_as_it_is(module, args, kwargs)
        if isinstance(what.value, nn.Linear) and args and not self.read(what, HOOKS, None):
            x, y = held(args[0]), held(found)
            if x and y:
                y.rank = x.rank
        return found

    def _kind_of(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kind:
        if what := held(function):
            method = what.method[1] if what.method else ""
            name = method if hasattr(Tensor, method) and torch_ops.is_pure(method) else None
        else:
            value = self._real(function).value
            if any(value is builtin for builtin in _ASKS_ONLY) or getattr(value, "__self__", None) is math:
                return Kind.READ
            name = torch_ops.name_of(value)
        if name is None or name.endswith("_"):
            return Kind.EFFECT
        options = torch_ops.named(name, args, kwargs)[1]
        if "out" in options or options.get("inplace", False) is not False:
            return Kind.EFFECT
        return Kind.READ if name in ("size", "dim") else Kind.PURE

    def call_as_it_is(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], through: Any = ()) -> Any:
        """`through` is a step that makes the call, and what it takes between the function and the arguments."""
        args = args if self._starred is None else self._without_star(function, args)
        kind, given = self._kind_of(function, args, kwargs), [*args, *kwargs.values()]
        operands = list(self.as_nodes(given))
        lent = self._lend(given, operands) if kind is Kind.EFFECT else []
        named = dict(zip(kwargs, operands[len(args) :], strict=True))
        callee, operands = self.as_nodes(function), operands[: len(args)]
        if through:
            callee, operands = through[0], [callee, *through[1:], *operands]
        statement = self.emit(callee, tuple(operands), kind, kwargs=named)
        for variable, contents in lent:
            self.emit(_require_unchanged, ("a dictionary", variable, contents), Kind.READ, 0)
        if result := held(found := self._unknown(statement.targets[0])):
            self._infer_sizes(result, function, args, kwargs)
        return found

    def _infer_sizes(self, result: Held, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Enough to unpack the usual shapes. The statement that unpacks one would raise if this were wrong."""
        what = held(function)
        owner, name = what.method if what and what.method else (None, None)
        if not what and args and any(self._real(function).value is splitter for splitter in (torch.chunk, torch.split)):
            owner, name, args = held(args[0]), self._real(function).value.__name__, args[1:]
        if owner and name in ("chunk", "split"):
            result.rank_of_parts = owner.rank
        if name == "float" or (name == "to" and len(args) == 1 and args[0] is torch.float32):
            result.dtype = torch.float32
        if name == "chunk" and args and type(args[0]) is int:
            result.length = args[0]
        elif owner and name == "size" and not (args or kwargs):
            result.length = owner.rank
        elif owner and name in ("to", "float", "contiguous", "transpose", "permute"):
            result.rank = owner.rank
        elif name in ("view", "reshape") and (len(args) > 1 or (args and type(args[0]) is tuple)):
            result.rank = len(args if len(args) > 1 else args[0])

    def _lend(self, given: Sequence[Any], operands: list[Any]) -> list[tuple[Variable, Any]]:
        """The forward reads its own containers while it is transcribed, so it would miss what a callee puts in."""
        lent = []
        for at, value in enumerate(given):
            if is_stand_in(value) and isinstance(what := behind(value), Real) and not isinstance(what.value, nn.Module):
                self._touched.add(id(what.value))
            if type(value) is dict and (_held_in(value) or sandbox.is_keyword_dictionary(value)):
                lent.append((self.emit(dict, (operands[at],), Kind.READ).targets[0], operands[at]))
                operands[at], value = lent[-1][0], tuple(value.values())
            if any(type(part) in (list, dict) for part in (value if type(value) is tuple else (value,))):
                raise Stop("gives a list or dictionary to a call, which may fill it")
        return lent
