"""The private parts of Dynamo that the core relies on. Importing this does not import the compiler."""

from __future__ import annotations

import contextlib
import inspect
import re
import sys
import threading
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def static_shape(tensor: Tensor) -> Tensor:
    """Keeps `dynamic=True` from taking one of its sizes for a token count that happens to be equal."""
    tensor._dynamo_static_indices = set(range(tensor.dim()))  # type: ignore[attr-defined]
    return tensor


def static_address(tensor: Tensor) -> Tensor:
    """Lets mode="reduce-overhead" use the tensor in place, without a graph for each address."""
    tensor._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
    return static_shape(tensor)


def run_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


_trace_time = threading.local()


@run_while_tracing
def _trace_time_result() -> Any:
    return _trace_time.result


def _call_with_real_values(context: Any) -> None:
    function, owner, constants = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
        for name in ("function", "owner", "constants")
    )
    _trace_time.result = function.fn(owner.value, *constants.as_python_constant())


def at_trace_time(function: Callable[..., T], owner: object, *constants: object) -> T:
    """While Dynamo traces: calls `function` on the real `owner`, and adds no guard. The result must be literals."""
    from torch._dynamo.comptime import comptime

    comptime(_call_with_real_values)
    return _trace_time_result()


def _note_position(context: Any) -> None:
    graph = context.graph()
    last = next((node.name for node in reversed(graph.nodes) if node.op.startswith("call")), "")
    _trace_time.result = f"{torch._guards.CompileContext.current_compile_id()} {id(graph)} {last}"


def traced_position() -> str:
    """While Dynamo traces: a constant that stays the same only as long as no op is added to the graph."""
    from torch._dynamo.comptime import comptime

    comptime(_note_position)
    return _trace_time_result()


def _note_checkpoint(context: Any) -> None:
    tracer, regions = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.current_tracer, []
    while tracer is not None:
        regions.append(getattr(tracer.source_target, "__name__", None))
        tracer = tracer.parent
    _trace_time.result = "tag_activation_checkpoint" in regions


def tracing_checkpoint() -> bool:
    """While Dynamo traces: whether it is inside a function that the compiled code gives to `checkpoint`."""
    from torch._dynamo.comptime import comptime

    comptime(_note_checkpoint)
    return _trace_time_result()


@run_while_tracing
def may_rerun_any_op() -> bool:
    """Whether the compiler has been told to save memory by running forward ops again, outside checkpoints too."""
    from torch._functorch import config

    by_budget = config.activation_memory_budget < 1
    return by_budget or config.aggressive_recomputation or not config.ban_recompute_not_in_allowlist


_OUR_GLOBAL = re.compile(r"G\['__import_(fp8autocast\w*)'\](?:\.(\w+)(.*))?")
_NOT_SHADOWED = "NOT_PRESENT_IN_GENERIC_DICT"
_CLASS_DICT = re.compile(r"dict\((type\(.*\)(?:\.__mro__\[\d+\])?)\.__dict__\)(?:\['\w+'\](?:\.fget)?)?")


def _is_ours(value: object) -> bool:
    return isinstance(value, (type, FunctionType)) and str(value.__module__).startswith("fp8autocast.")


def _value_of(source: str, scope: dict[str, Any]) -> object:
    """A guard's name is the Python expression for what it checks. One that cannot be read here is not ours."""
    with contextlib.suppress(Exception):
        return eval(source, scope)
    return None


def _guards_our_code(guard: Any, scope: dict[str, Any]) -> bool:
    """Whether it checks one of our modules, functions, classes or constants. The guard on an object's class stays."""
    if (name := getattr(guard.create_fn, "keywords", {}).get("attr")) and guard.create_fn_name() == _NOT_SHADOWED:
        # Libraries do hide `forward` behind an attribute of the instance.
        method = inspect.getattr_static(type(_value_of(guard.name, scope)), name, None)
        return name != "forward" and _is_ours(getattr(method, "fget", method))
    if found := _CLASS_DICT.fullmatch(guard.name):
        return _is_ours(_value_of(found[1], scope))
    if (found := _OUR_GLOBAL.fullmatch(guard.name)) is None:
        return False
    module, name, inside = found.groups()
    value = getattr(sys.modules.get(module.replace("_dot_", ".")), name or "", None)
    return not inside or isinstance(value, (FunctionType, type, tuple, frozenset))


def _drop_guards_at_the_end(context: Any) -> None:
    from torch._dynamo.guards import _get_closure_vars

    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output

    def drop() -> None:
        kept, scope = output.guards.inner, {**_get_closure_vars(), "G": output.global_scope, "L": output.local_scope}
        output.guards.inner = type(kept)(guard for guard in kept if not _guards_our_code(guard, scope))

    output.add_cleanup_hook(drop)


def assume_our_code_constant() -> None:
    """While Dynamo traces: it need not check on every call that nobody has redefined this package's code."""
    from torch._dynamo.comptime import comptime

    comptime(_drop_guards_at_the_end)


@run_while_tracing
def is_tracing_for_guards() -> bool:
    return getattr(_trace_time, "for_guards", False)


def _begin_guard_trace(context: Any) -> None:
    undo = _trace_time.undo = contextlib.ExitStack()
    undo.enter_context(torch._dynamo.config.patch(specialize_float=True, specialize_int=True))
    undo.callback(setattr, _trace_time, "for_guards", False)
    _trace_time.for_guards = True
    # Also if the trace ends early, at a graph break or an error.
    context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.add_cleanup_hook(undo.close)


def _end_guard_trace(context: Any) -> None:
    _trace_time.undo.close()


def trace_for_guards(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Has Dynamo trace a call whose result is unused, and guard on all that it reads, each number by its value."""
    from torch._dynamo.comptime import comptime

    comptime(_begin_guard_trace)
    with torch.no_grad():
        function(*args, **kwargs)
    comptime(_end_guard_trace)


def never_traced_code(code: CodeType) -> CodeType:
    """Dynamo skips its frames, and all that they call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    return code


def never_traced(function: F) -> F:
    """`torch.compiler.disable`, without its wrapper's time on every call and without importing the compiler."""
    never_traced_code(function.__code__)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    function._torchdynamo_disable_msg = "it changes FP8 state on the host"  # type: ignore[attr-defined]
    return function
