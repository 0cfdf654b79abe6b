"""The private parts of Dynamo that the core relies on. Importing this does not import the compiler."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from types import CodeType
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


def _value_of(variable: Any) -> Any:
    """A constant; for a tensor, its fake. A symbolic number becomes static."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if (variable := variable.realize()).is_python_constant():
        return variable.as_python_constant()
    if isinstance(vars(variable).get("items"), list):
        return tuple(map(_value_of, variable.items))
    example = variable.as_proxy().node.meta["example_value"]
    return example if isinstance(example, Tensor) else guard_scalar(example)


def _call_with_real_values(context: Any) -> None:
    function, owner, constants = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
        for name in ("function", "owner", "constants")
    )
    _trace_time.result = function.fn(owner.value, *_value_of(constants))


def at_trace_time(function: Callable[..., T], owner: object, *constants: object) -> T:
    """While Dynamo traces: calls `function` on the real `owner`, and adds no guard on that.

    The result must be literals.
    """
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


def room_to_compile() -> contextlib.AbstractContextManager[Any]:
    """For compiling the same functions many times. Past its limit the compiler would quietly run them in eager mode."""
    from torch._dynamo import config

    return config.patch(recompile_limit=max(config.recompile_limit, 128))


def is_plain_inductor(compiled: Any) -> bool:
    """Of what `torch.compile` returned: whether Inductor runs it, without CUDA graphs of its own."""
    config = compiled.get_compiler_config() if hasattr(compiled, "get_compiler_config") else None
    return config is not None and not config.get("triton.cudagraphs")


def inductor_cache_dir() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()
