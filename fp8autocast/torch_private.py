"""Every private part of torch that the core relies on. tests/test_torch_private.py checks each."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from .errors import StateError

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """True inside a custom autograd function's forward, false under a plain `no_grad`."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_transform() -> bool:
    """Whether a torch.func transform, or forward-mode differentiation, is under way."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def inputs_awaited(ctx: Any) -> list[bool] | None:
    """In an autograd function's backward: for each tensor input, whether this pass uses its gradient. None for all."""
    if torch.compiler.is_dynamo_compiling() or torch.autograd._is_checkpoint_valid():
        return None

    def will_run(node: Any) -> bool:
        try:
            return node is not None and torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
        except RuntimeError:  # raised for the very leaves that autograd.grad was asked about
            return True

    return [will_run(node) for node, _ in ctx.next_functions]


class bookkeeping:
    """Hides ops from autograd, dispatch modes and transforms; selective checkpointing counts the ops it sees."""

    def __enter__(self) -> None:
        self.grad, self.rare = torch.is_grad_enabled(), None
        if torch._C._len_torch_dispatch_stack() or torch.is_inference_mode_enabled() or in_transform():
            self.rare = contextlib.ExitStack()
            self.rare.enter_context(_disable_current_modes())
            self.rare.enter_context(torch._C._DisableFuncTorch())
            self.rare.enter_context(torch.inference_mode(False))
        torch._C._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        if self.rare is not None:
            self.rare.close()
        torch._C._set_grad_enabled(self.grad)


def reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`view` of a tensor that nothing else holds. As with nn.Linear, the result does not count as a view."""
    if torch.compiler.is_dynamo_compiling():
        return tensor.view(shape)
    return torch.ops.aten._unsafe_view.default(tensor, shape)


def apply_function(function: Any, *arguments: Any) -> Any:
    """`function.apply`, without the Python wrapper that only Dynamo needs."""
    if torch.compiler.is_dynamo_compiling():
        return function.apply(*arguments)
    return super(torch.autograd.Function, function).apply(*arguments)  # type: ignore[misc]


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def version(tensor: Tensor) -> int:
    return tensor._version


def has_aliases(tensor: Tensor) -> bool:
    """Whether another tensor shares its storage. The tensor and the storage's Python object count one each."""
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2)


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


@run_while_tracing
def is_rehearsing() -> bool:
    return getattr(_trace_time, "rehearsing", False)


def _begin_rehearsal(context: Any) -> None:
    undo = _trace_time.undo = contextlib.ExitStack()
    undo.enter_context(torch._dynamo.config.patch(specialize_float=True, specialize_int=True))
    undo.callback(setattr, _trace_time, "rehearsing", False)
    _trace_time.rehearsing = True
    # Also if the trace ends early, at a graph break or an error.
    context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.add_cleanup_hook(undo.close)


def _end_rehearsal(context: Any) -> None:
    _trace_time.undo.close()


def rehearse(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Has Dynamo trace a call whose result is unused, and guard on all that it reads, each number by its value."""
    from torch._dynamo.comptime import comptime

    comptime(_begin_rehearsal)
    with torch.no_grad():
        function(*args, **kwargs)
    comptime(_end_rehearsal)


def never_traced(function: F) -> F:
    """`torch.compiler.disable`, without its wrapper's time on every call and without importing the compiler."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    function._torchdynamo_disable_msg = "it changes FP8 state on the host"  # type: ignore[attr-defined]
    return function


def has_own_forward(module: nn.Module) -> bool:
    """Whether an attribute hides the class's forward. Removing Accelerate's hooks leaves one that only repeats it."""
    if "forward" not in module.__dict__:
        return False
    forward = module.__dict__["forward"]
    return not (
        isinstance(forward, MethodType) and forward.__self__ is module and forward.__func__ is type(module).forward
    )


def has_global_hooks() -> bool:
    everywhere = nn.modules.module
    return bool(
        everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )


def has_pre_hooks(module: nn.Module) -> bool:
    """Whether something may change the module's input or weights just before it runs."""
    return bool(module._forward_pre_hooks or module._backward_pre_hooks) or has_own_forward(module)


def has_hooks(module: nn.Module) -> bool:
    """Whether anything on the module would notice if it were not called."""
    return bool(module._forward_hooks or module._backward_hooks) or has_pre_hooks(module)


def forward_hooks(module: nn.Module) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """Those before forward, and those after."""
    return list(module._forward_pre_hooks.values()), list(module._forward_hooks.values())


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def under_ddp_join() -> bool:
    """Whether the DistributedDataParallel whose forward is under way has been given to a `Join`."""
    running: Any = nn.parallel.DistributedDataParallel._active_ddp_module
    return running is not None and running._join_config.enable


@functools.cache
def _tag_inside_autograd_functions() -> None:
    from torch._higher_order_ops import wrap

    checkpoint: Any = wrap.TagActivationCheckpoint
    tag_nodes = checkpoint.tag_nodes

    def tag_ours_too(region: Any, is_sac: bool) -> Any:
        region = tag_nodes(region, is_sac)
        graphs = [one.graph for one in region.modules() if hasattr(one, "graph")]
        if is_sac or not any(str(node.target).startswith("fp8autocast.") for graph in graphs for node in graph.nodes):
            return region
        for call in region.graph.nodes:
            if getattr(call.target, "__name__", "") == "autograd_function_apply":
                for node in getattr(region, call.args[0].target).graph.nodes:
                    if node.op.startswith("call"):
                        node.meta.update(ac_graph_id=call.meta["ac_graph_id"], recompute=call.meta["recompute"])
        return region

    checkpoint.tag_nodes = staticmethod(tag_ours_too)


@run_while_tracing
def mend_compiled_checkpoints() -> bool:
    """torch 2.11 marks a compiled checkpoint's ops for recomputation, but not those inside autograd functions."""
    if torch.__version__ < "2.12":
        _tag_inside_autograd_functions()
    return True


class Checkpointed(Protocol):
    def first_pass(self) -> contextlib.AbstractContextManager[None]: ...
    def recomputation(self) -> contextlib.AbstractContextManager[None]: ...


def wrap_checkpoints(new_call: Callable[[], Checkpointed]) -> None:
    """Brackets both passes of every `torch.utils.checkpoint` call."""
    from torch.utils import checkpoint

    reentrant: Any = checkpoint.CheckpointFunction
    hook: Any = getattr(checkpoint, "_checkpoint_hook", None)
    if hook is None or list(inspect.signature(hook.__init__).parameters) != ["self", "frame"]:
        raise StateError(f"fp8autocast does not know the checkpointing of torch {torch.__version__}; upgrade it.")
    apply, init, enter, leave = reentrant.apply.__func__, hook.__init__, hook.__enter__, hook.__exit__

    def recomputed(call: Checkpointed, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            with call.recomputation():
                return function(*args)

        return run

    def apply_reentrant(cls: type, *args: Any) -> Any:
        if not args or not callable(args[0]):  # a subclass with arguments of its own
            return apply(cls, *args)
        call, function = new_call(), args[0]
        with call.first_pass():
            result = apply(cls, functools.wraps(function, updated=())(lambda *inputs: function(*inputs)), *args[1:])
        function = recomputed(call, function)
        return result

    def init_hook(self: Any, frame: Any) -> None:
        init(self, frame)
        call = new_call()
        frame.recompute_fn = recomputed(call, frame.recompute_fn)
        self.fp8_first_pass = call.first_pass()

    def enter_hook(self: Any) -> None:
        enter(self)
        self.fp8_first_pass.__enter__()

    def leave_hook(self: Any, *exception: Any) -> None:
        if hasattr(self, "fp8_first_pass"):  # not if the first FP8 layer was made inside this checkpoint
            self.fp8_first_pass.__exit__(None, None, None)
        leave(self, *exception)

    reentrant.apply = classmethod(apply_reentrant)
    hook.__init__, hook.__enter__, hook.__exit__ = init_hook, enter_hook, leave_hook
