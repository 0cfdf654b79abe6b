"""Every private part of torch that the core relies on. tests/test_torch_private.py checks each."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

F = TypeVar("F", bound=Callable[..., Any])


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """True inside a custom autograd function's forward, false under a plain `no_grad`."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_forward_mode() -> bool:
    """Whether `torch.func.jvp` or a dual level is under way."""
    return torch.autograd.forward_ad._current_level >= 0


class bookkeeping:
    """Hides ops from autograd and from dispatch modes; selective checkpointing counts the ops it sees."""

    def __enter__(self) -> None:
        self.grad, self.rare = torch.is_grad_enabled(), None
        if torch._C._len_torch_dispatch_stack() or torch.is_inference_mode_enabled():
            self.rare = contextlib.ExitStack()
            self.rare.enter_context(_disable_current_modes())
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
    """`function.apply`, without the Python wrapper that only torch.func and Dynamo need."""
    if torch.compiler.is_dynamo_compiling() or torch._C._are_functorch_transforms_active():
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


_traced_version = [""]


def _note_traced_version(context: Any) -> None:
    fake = context.get_local("tensor").as_fake()
    _traced_version[0] = f"{torch._guards.CompileContext.current_compile_id()}:{fake.is_inference() or fake._version}"


@run_while_tracing
def _noted_version() -> str:
    return _traced_version[0]


def traced_version(tensor: Tensor) -> str:
    """While Dynamo traces: a constant that changes if the tensor does, or with the graph. It adds no op or guard."""
    from torch._dynamo.comptime import comptime

    comptime(_note_traced_version)
    return _noted_version()


def versioned_view(tensor: Tensor) -> Tensor:
    """A new tensor over the same memory that counts its changes, which inference mode's own do not."""
    if torch.compiler.is_dynamo_compiling() or type(tensor) is not Tensor or not tensor.is_inference():
        return tensor.view_as(tensor)
    with torch._C._InferenceMode(False):
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor)  # type: ignore[call-overload]


def autocast_depth() -> int:
    """How many `torch.autocast` contexts are open, for any device and whether enabled or not."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def never_traced(function: F) -> F:
    """`torch.compiler.disable`, without its wrapper's time on every call and without importing the compiler."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    function._torchdynamo_disable_msg = "it changes FP8 state on the host"  # type: ignore[attr-defined]
    return function


def has_pre_hooks(module: nn.Module) -> bool:
    """Whether something may change the module's input or weights just before it runs."""
    return bool(module._forward_pre_hooks) or "forward" in module.__dict__


def has_hooks(module: nn.Module) -> bool:
    """Whether anything would notice if the module were not called."""
    everywhere = nn.modules.module
    return has_pre_hooks(module) or bool(
        module._forward_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
    )


class Checkpointed(Protocol):
    def first_pass(self) -> contextlib.AbstractContextManager[None]: ...
    def recomputation(self) -> contextlib.AbstractContextManager[None]: ...


@functools.cache
def watch_checkpoints(new_region: Callable[[], Checkpointed]) -> None:
    """Brackets both passes of every `torch.utils.checkpoint` call.

    Checkpointing carries torch's own autocast state into recomputation but has no hook for anyone else's.
    Wrapping it is exact for any nesting, thread and backward order, which inspecting the autograd graph is not.
    """
    from torch.utils import checkpoint

    reentrant: Any = checkpoint.CheckpointFunction
    hook: Any = checkpoint._checkpoint_hook
    apply, init, enter, leave = reentrant.apply, hook.__init__, hook.__enter__, hook.__exit__

    def recomputed(region: Checkpointed, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            with region.recomputation():
                return function(*args)

        return run

    def apply_reentrant(function: Callable[..., Any], *args: Any) -> Any:
        region, current = new_region(), function
        with region.first_pass():
            result = apply(lambda *inputs: current(*inputs), *args)
        current = recomputed(region, function)
        return result

    def init_hook(self: Any, frame: Any) -> None:
        init(self, frame)
        region = new_region()
        frame.recompute_fn = recomputed(region, frame.recompute_fn)
        self.fp8_first_pass = region.first_pass()

    def enter_hook(self: Any) -> None:
        enter(self)
        self.fp8_first_pass.__enter__()

    def leave_hook(self: Any, *exception: Any) -> None:
        self.fp8_first_pass.__exit__(None, None, None)
        leave(self, *exception)

    reentrant.apply = staticmethod(apply_reentrant)
    hook.__init__, hook.__enter__, hook.__exit__ = init_hook, enter_hook, leave_hook
