"""Traces a forward, along every branch that depends on data."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from ...nn.base import LinearLayer, weight_of
from ...nn.class_swap import original_class
from ...nn.forwards import is_ours
from ...nn.lora_params import base_of
from ...torch_private.parallel_hooks import parallel_style
from . import objects, sandbox, torch_ops
from .graph import ARGUMENT, CALL, INPUT, LAYER, Node, Trace
from .guards import (
    ABSENT,
    ATTRIBUTE,
    CELL,
    CLASS_ATTRIBUTE,
    GLOBAL,
    HOOKS,
    INHERITED_FORWARD,
    ORIGINAL_CLASS_ATTRIBUTE,
    RESULT,
    Guards,
    is_constant,
)
from .recorder import Recorder
from .stand_ins import Computed, Real, StandIn, Stop, behind, is_stand_in
from .torch_ops import METADATA

MAX_TRACES = 64
USUAL_RANK = 3  # [batch, tokens, width], as a guess
_STOCK_CALLS = nn.Module.__call__, LinearLayer.__call__
# How a Signature marks the arguments whose values are unknown. Any other mark is the argument itself.
THE_INPUT, PLAIN_VALUE, PAIR, ANY_OBJECT = "<input>", "<tensor, number or tuple>", "<tuple of two>", "<object>"
# They only call their arguments' special methods, which on a stand-in come back to the tracer.
_BUILTINS = (
    range,
    enumerate,
    zip,
    reversed,
    tuple,
    list,
    dict,
    set,
    int,
    float,
    bool,
    str,
    min,
    max,
    any,
    all,
    sum,
    abs,
    iter,
)


class Missing(AttributeError):
    """The real object lacks the attribute."""


class _OnlyNames(dict[str, Any]):
    def _refuse(self, *_: object) -> NoReturn:
        raise Stop("inspects a method's parameters")

    __getitem__ = get = items = values = _refuse


class Signature(NamedTuple):
    """All that a trace assumes of a call."""

    args: tuple[object, ...]
    kwargs: tuple[tuple[str, object], ...]
    dtype: torch.dtype  # of the input
    width: int
    autocast: torch.dtype | None
    ranks: tuple[int | None, ...] = ()  # of the arguments that are tensors, if those are known

    @property
    def input_rank(self) -> int | None:
        marks = [*self.args, *dict(self.kwargs).values()]
        return self.ranks[marks.index(THE_INPUT)] if self.ranks else None


class Settings(NamedTuple):
    is_layer: Callable[[nn.Module], bool]  # calls of these are LAYER steps
    inlines: bool = True  # follows calls of other children, as opposed to recording each as one step
    evaluating: bool = False  # as if `eval()` had been called
    only_layers: bool = False  # matter, so a helper that branches after them, as attention's does, counts as an effect


def mark_of(value: object) -> object:
    """For an argument other than the input."""
    if value is None or value is True or value is False:
        return value
    if type(value) is tuple and len(value) == 2:  # such as RoPE's tables, which code may pass on with a star
        return PAIR
    return PLAIN_VALUE if isinstance(value, (Tensor, int, float, tuple)) else ANY_OBJECT


def is_unknown(mark: object) -> bool:
    return mark in (THE_INPUT, PLAIN_VALUE, PAIR, ANY_OBJECT)


def objects_in(args: Sequence[Any]) -> list[Any]:
    return [what.value for argument in args if is_stand_in(argument) and isinstance(what := behind(argument), Real)]


def gets_module(args: Sequence[Any]) -> bool:
    """Or a method of one."""
    return any(
        isinstance(argument.__self__ if type(argument) is MethodType else argument, nn.Module)
        for argument in objects_in(args)
    )


def _reason(error: BaseException) -> str:
    """For an exception from code that was written for real values."""
    if isinstance(error, Stop):
        return str(error)
    if sandbox.was_raised_on_purpose(error):
        return "may raise an exception"
    return f"cannot be followed ({'AttributeError' if isinstance(error, Missing) else type(error).__name__})"


class Tracer(Recorder):
    def __init__(self, root: Any, autocast: torch.dtype | None, settings: Settings) -> None:
        super().__init__(root, autocast)
        self.settings = settings
        self._in_helper = False  # a function that is given no module

    def arguments(self, signature: Signature) -> list[Any]:
        """The positional ones, and then the others."""
        x = StandIn(self, Computed(self.trace.input, True))

        def argument(mark: object) -> Any:
            if mark in (PLAIN_VALUE, PAIR, ANY_OBJECT):
                return StandIn(self, Computed(Node(ARGUMENT), mark != ANY_OBJECT, 2 if mark == PAIR else None))
            return x if mark == THE_INPUT else mark

        return [argument(mark) for mark in (*signature.args, *dict(signature.kwargs).values())]

    def run(self, signature: Signature, choices: list[bool], mixin: type) -> Trace:
        x = Node(INPUT, dtype=signature.dtype, width=signature.width, rank=signature.input_rank)
        root = self.begin(Trace(x), choices)
        given, count = self.arguments(signature), len(signature.args)
        kwargs = dict(zip(dict(signature.kwargs), given[count:], strict=True))
        return self.run_function(self.forward_under(self._real(root), mixin), (root, *given[:count]), kwargs)

    def forward_under(self, module: Real, mixin: type) -> Any:
        if isinstance(module.value, mixin):
            return self.read(module, INHERITED_FORWARD, mixin)
        return self.read(module, ORIGINAL_CLASS_ATTRIBUTE, "forward")

    def around_forward(self, module: Real) -> object:
        """What else a call of the module runs: nothing, "__call__", "hooks", or the hooks of a parallel style."""
        call, forward = (behind(self.read(module, CLASS_ATTRIBUTE, name)) for name in ("__call__", "forward"))
        if not isinstance(call, Real) or call.value not in _STOCK_CALLS:
            return "__call__"
        if type(module.value) is not original_class(module.value) and not is_ours(getattr(forward, "value", None)):
            return "hooks"  # the class that we gave it has been patched
        return self.read(module, HOOKS, None) and (self.read(module, RESULT, parallel_style) or "hooks")

    def run_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
        trace = self.trace
        try:
            with sandbox.limited(self._check_identity_test):
                trace.result = self.as_nodes(self._inline(function, args, kwargs))
        except sandbox.OutOfLines:
            trace.stopped = "loops for too long"
        except (Stop, Exception) as error:
            if trace.stopped is None:
                trace.stopped, trace.raised = _reason(error), self.was_raised(error)
        return trace

    def was_raised(self, error: BaseException) -> bool:
        """Whether the real forward would raise here too."""
        return sandbox.was_raised_on_purpose(error)

    def _check_identity_test(self, variables: list[Any], attributes: list[str], against_none: bool) -> None:
        """The branch that follows may be the wrong one, as in `x.is_cuda is True`."""
        computed = any(is_stand_in(variable) and isinstance(behind(variable), Computed) for variable in variables)
        of_tensors = any(hasattr(Tensor, name) or name in ("weight", "bias") for name in attributes)
        if self.trace.stopped is None and not against_none and (computed or of_tensors):
            self.trace.stopped = "uses `is` on something that is only known when it runs"
            self.effect(self.trace.stopped)

    @staticmethod
    def _real(value: Any) -> Real:
        what = behind(value) if is_stand_in(value) else None
        if not isinstance(what, Real):
            raise Stop("calls something that is only known when it runs")
        return what

    def attribute(self, owner: StandIn, name: str, default: Any = ABSENT) -> Any:
        what = behind(owner)
        if isinstance(what, Computed):
            return self.tensor_attribute(owner, what, name)
        if name == "training" and self.settings.evaluating and isinstance(what.value, nn.Module):
            return False
        if objects.is_getter(what.value, name):
            getter = self._real(self.read(what, CLASS_ATTRIBUTE, name))
            return self.call(self.read(getter, ATTRIBUTE, "fget"), (owner,), {})
        if not objects.is_safe_to_read(what.value, name):
            return self.effect(f"reads {name} of a {type(what.value).__name__}", owner)
        if (found := self.read_attribute(what, name)) is ABSENT and default is ABSENT:
            raise Missing(name)
        return default if found is ABSENT else found

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        what = behind(function)
        if isinstance(what, Computed):
            return self.effect("calls something that is only known when it runs", function, args, kwargs)
        value = what.value
        if isinstance(value, nn.Module):
            return self._call_module(function, args, kwargs)
        if type(value) is MethodType:
            return self.read(what, ATTRIBUTE, "__func__")(self.read(what, ATTRIBUTE, "__self__"), *args, **kwargs)
        if type(value) is functools.partial:
            inner, first, keywords = (self.read(what, ATTRIBUTE, name) for name in ("func", "args", "keywords"))
            return inner(*first, *args, **{name: keywords[name] for name in keywords} | kwargs)
        if value is type and len(args) == 1 and is_stand_in(args[0]) and isinstance(behind(args[0]), Real):
            return self.attribute(args[0], "__class__")
        if (names := self.signature_of(value, args, kwargs)) is not None:
            return names
        if objects.has_python_call(value) and not self.has_effects:
            return self.read(what, CLASS_ATTRIBUTE, "__call__")(function, *args, **kwargs)
        if name := torch_ops.name_of(value):
            return self.apply(name, args, kwargs)
        if type(value) is BuiltinFunctionType and value.__self__ is math and is_constant(args):
            return value(*args)
        # What follows an effect is past proving, and is followed only far enough to see where values go.
        if type(value) is FunctionType and not self.has_effects and not str(value.__module__).startswith("torch."):
            outer, self._in_helper = self._in_helper, not gets_module(args)
            try:
                return self._follow(function, args, kwargs)
            finally:
                self._in_helper = outer
        name = value.__name__ if isinstance(value, (FunctionType, BuiltinFunctionType, type)) else type(value).__name__
        return self.effect(f"calls {name}", args, kwargs, callee=value)

    def next_choice(self) -> bool:
        if self.settings.only_layers and self._in_helper and sum(step.op == LAYER for step in self.trace.steps) > 1:
            raise Stop("calls a function that branches on data")
        return super().next_choice()

    def signature_of(self, callee: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For `inspect.signature` of a method: the names of its parameters, and nothing that could pass for more."""
        what = behind(args[0]) if callee is inspect.signature and len(args) == 1 and is_stand_in(args[0]) else None
        if kwargs or not isinstance(what, Real) or type(what.value) is not MethodType:
            return None
        return SimpleNamespace(parameters=_OnlyNames.fromkeys(self.read(what, RESULT, objects.parameter_names)))

    def _call_module(self, module: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        what = self._real(module)
        child, name = what.value, ".".join(what.path or ()) or type(what.value).__name__
        hooks, forward = self.around_forward(what), self.read(what, ORIGINAL_CLASS_ATTRIBUTE, "forward")
        if hooks == "__call__":
            return self.effect(f"calls {name}, which has its own __call__", args, kwargs, callee=child)
        if not self.settings.inlines:
            options: dict[str, object] = {"is_layer": self.settings.is_layer(child)}
            operands = self.as_nodes((*args, *kwargs.values()))
            node = Node(CALL, operands, options, path=what.path, effect=f"calls {name}", callee=child)
            return self.add(node, trusted=False)
        is_layer = self.settings.is_layer(child) and what.path is not None
        if hooks == "hooks" or (hooks and not is_layer):
            return self.effect(f"calls {name}, which has hooks", args, kwargs)
        if not is_layer and isinstance(child, LinearLayer):
            return self.effect(f"calls {name}, which is another kind of FP8 layer", args, kwargs)
        if not is_layer and self.has_effects:
            return self.effect(f"calls {name}", args, kwargs)
        if not is_layer:
            return self._follow(forward, (module, *args), kwargs)
        x = behind(args[0]) if len(args) == 1 and not kwargs and is_stand_in(args[0]) else None
        if not isinstance(x, Computed):
            return self.effect(f"calls {name} with other arguments than one tensor", args, kwargs)
        layer = what if base_of(child) is child else self._real(self.read_attribute(what, "base_layer"))
        self.read_attribute(layer, "weight")
        outputs, inputs = weight_of(layer.value).shape
        options = {"in_features": inputs, "parallel_style": hooks}
        return self.add(Node(LAYER, (x.node,), options, self.autocast or x.node.dtype, outputs, what.path))

    def _follow(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that cannot be followed to its end counts as an effect, and its caller goes on."""
        try:
            return self._inline(function, args, kwargs)
        except (Stop, Exception) as error:
            if sandbox.was_raised_on_purpose(error):
                raise
            return self.effect(_reason(error), args, kwargs)

    def _inline(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        what = self._real(function)
        code = self.read(what, ATTRIBUTE, "__code__") if type(what.value) is FunctionType else None
        if code is not None and objects.only_selects_kernels(what.value):
            return self._inline(self.read(what, ATTRIBUTE, "__wrapped__"), args, kwargs)
        if code is None or not sandbox.is_containable(code):
            name = "a callable" if code is None else code.co_name
            return self.effect(f"has a try, match, global, nonlocal or unknown statement in {name}", args, kwargs)
        cells = [self._builtin(self.read(what, CELL, index)) for index in range(len(code.co_freevars))]
        defaults, keywords = (self.read(what, ATTRIBUTE, name) or () for name in ("__defaults__", "__kwdefaults__"))

        def look_up(name: str) -> Any:
            if (found := self.read(what, GLOBAL, name)) is ABSENT:
                raise NameError(name)
            return self._builtin(found)

        contained = sandbox.contained(
            code, look_up, cells, tuple(defaults), {name: keywords[name] for name in keywords}
        )
        return contained(*args, **kwargs)

    # Builtins.

    def _builtin(self, found: Any) -> Any:
        what = behind(found) if is_stand_in(found) else None
        value = what.value if isinstance(what, Real) else None
        ours = {
            len: self._len,
            isinstance: self._isinstance,
            getattr: self._getattr,
            hasattr: self._hasattr,
            super: self._super,
        }
        if type(value) not in (type, BuiltinFunctionType):
            return found
        return value if value in _BUILTINS else ours.get(value, found)

    def _len(self, value: Any) -> Any:
        parts = [behind(entry) for entry in (value if type(value) in (tuple, list) else ()) if is_stand_in(entry)]
        if any(isinstance(part, Computed) and part.node.op == METADATA for part in parts):
            return self.add(Node(METADATA))  # one of them may stand for several sizes
        if not is_stand_in(value):
            return len(value)
        return len(self.elements(value)) if isinstance(behind(value), Real) else self.apply("numel", (value,), {})

    def _isinstance(self, value: Any, classes: Any) -> Any:
        given = classes if type(classes) is tuple else (classes,)
        kinds = tuple(self._real(argument).value if is_stand_in(argument) else argument for argument in given)
        what = behind(value) if is_stand_in(value) else None
        if not isinstance(what, Computed):
            return isinstance(value if what is None else what.value, kinds)
        self.trace.inspected.add(what.node)
        if what.node.dtype is not None and (Tensor in kinds or not any(issubclass(kind, Tensor) for kind in kinds)):
            return issubclass(Tensor, kinds)
        return self.add(Node(METADATA))

    def _getattr(self, owner: Any, name: str, *default: Any) -> Any:
        return self.attribute(owner, name, *default) if is_stand_in(owner) else getattr(owner, name, *default)

    def _hasattr(self, owner: Any, name: str) -> Any:
        missing = object()
        found = self._getattr(owner, name, missing)
        return self.add(Node(METADATA)) if self.has_effects and is_stand_in(found) else found is not missing

    def _super(self, *explicit: Any) -> Any:
        """Offers `forward` only."""
        frame = sys._getframe(1)
        kind, module = explicit or (frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])
        forward = self.read(self._real(module), INHERITED_FORWARD, self._real(kind).value)
        return SimpleNamespace(forward=lambda *args, **kwargs: self._inline(forward, (module, *args), kwargs))


def trace_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, Guards]:
    """Of a function without branches. Each argument is a node, which stands for a tensor, or a constant."""
    tracer, choices = Tracer(function, None, Settings(lambda _: False)), list[bool]()
    root = tracer.begin(Trace(args[0]), choices)
    given = [StandIn(tracer, Computed(argument, True)) if isinstance(argument, Node) else argument for argument in args]
    trace = tracer.run_function(root, tuple(given), kwargs)
    trace.stopped = "takes a branch that depends on the input" if choices else trace.stopped
    return trace, Guards(tracer.guards)


def trace_forward(
    module: nn.Module, signature: Signature, settings: Settings, mixin: type
) -> tuple[list[Trace], Guards]:
    """Of the forward that lies under `mixin`, or would."""
    tracer, traces = Tracer(module, signature.autocast, settings), []
    choices: list[bool] = []
    while True:
        traces.append(tracer.run(signature, choices, mixin))
        # Depth first: the last branch that was not taken is taken next.
        while choices and choices[-1]:
            choices.pop()
        is_impure = traces[-1].stopped or any(step.effect for step in traces[-1].steps)
        if not choices or (is_impure and settings.inlines and not settings.only_layers):  # then no formula is proved
            return traces, Guards(tracer.guards)
        if len(traces) == MAX_TRACES:
            traces.append(Trace(traces[0].input, stopped="has too many branches that depend on data"))
            return traces, Guards(tracer.guards)
        choices[-1] = True
