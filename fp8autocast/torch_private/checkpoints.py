"""The private parts of activation checkpointing, with the two changes that this package makes to torch."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch

from ..errors import StateError
from .dynamo import run_while_tracing


@functools.cache
def _tag_inside_autograd_functions() -> None:
    from torch._higher_order_ops import wrap

    checkpoint: Any = wrap.TagActivationCheckpoint
    tag_nodes = checkpoint.tag_nodes

    def tag_ours_too(region: Any, is_sac: bool) -> Any:
        region = tag_nodes(region, is_sac)
        graphs = [module.graph for module in region.modules() if hasattr(module, "graph")]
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


def _pack_hook_of(owner: str) -> Callable[[torch.Tensor], Any] | None:
    """The hook that gets the tensors that autograd saves now, if it is that class's of torch.utils.checkpoint."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(False)
    found = hooks is not None and getattr(hooks[0], "__qualname__", "").startswith(f"{owner}.")
    return hooks[0] if found and hooks[0].__module__ == "torch.utils.checkpoint" else None


def recomputation_hook() -> Callable[[torch.Tensor], Any] | None:
    """It raises, to end the recomputation, when it is given the last tensor that the first pass saved."""
    return _pack_hook_of("_recomputation_hook")


def saved_tensors_are_dropped() -> bool:
    """Not under selective checkpointing, whose recomputation must call the same ops and may reuse their results."""
    if torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    return _pack_hook_of("_checkpoint_hook") is not None


class Checkpointed(Protocol):
    def first_pass(self) -> contextlib.AbstractContextManager[None]: ...
    def recomputation(self) -> contextlib.AbstractContextManager[None]: ...


def wrap_checkpoints(new_call: Callable[[], Checkpointed], instead: Callable[[], Any]) -> None:
    """Brackets both passes of every `torch.utils.checkpoint` call.

    If `instead` gives a context, the function runs once in that, and saves its activations as usual.
    """
    from torch.utils import checkpoint

    reentrant: Any = checkpoint.CheckpointFunction
    hook: Any = getattr(checkpoint, "_checkpoint_hook", None)
    if hook is None or list(inspect.signature(hook.__init__).parameters) != ["self", "frame"]:
        raise StateError(f"fp8autocast does not know the checkpointing of torch {torch.__version__}; upgrade it.")
    init, enter, leave = hook.__init__, hook.__enter__, hook.__exit__
    unbound = inspect.getattr_static(reentrant, "apply")  # a class method, which later releases write in C

    def apply(cls: type, *args: Any) -> Any:
        return unbound.__get__(None, cls)(*args)

    def recomputed(call: Checkpointed, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            with call.recomputation():
                return function(*args)

        return run

    def apply_reentrant(cls: type, *args: Any) -> Any:
        if len(args) < 2 or not callable(args[0]):  # a subclass with arguments of its own
            return apply(cls, *args)
        function, _, *inputs = args
        # Without an input that trains, a reentrant checkpoint gives no gradient at all.
        if (
            cls is reentrant
            and any(getattr(value, "requires_grad", False) for value in inputs)
            and (plain := instead()) is not None
        ):
            with plain:
                return function(*inputs)
        call = new_call()
        with call.first_pass():
            result = apply(cls, functools.wraps(function, updated=())(lambda *given: function(*given)), *args[1:])
        function = recomputed(call, function)
        return result

    def init_hook(self: Any, frame: Any) -> None:
        init(self, frame)
        call = new_call()
        frame.recompute_fn = recomputed(call, frame.recompute_fn)
        self.fp8_first_pass = call.first_pass()

    def enter_hook(self: Any) -> None:
        self.fp8_instead = instead()
        if self.fp8_instead is not None:
            return self.fp8_instead.__enter__()
        enter(self)
        self.fp8_first_pass.__enter__()

    def leave_hook(self: Any, *exception: Any) -> None:
        if getattr(self, "fp8_instead", None) is not None:
            return self.fp8_instead.__exit__(None, None, None)
        if hasattr(self, "fp8_first_pass"):  # not if the first FP8 layer was made inside this checkpoint
            self.fp8_first_pass.__exit__(None, None, None)
        leave(self, *exception)

    reentrant.apply = classmethod(apply_reentrant)
    hook.__init__, hook.__enter__, hook.__exit__ = init_hook, enter_hook, leave_hook


def in_checkpoint(module: torch.nn.Module) -> torch.nn.Module:
    """For a module that draws no random numbers."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    return checkpoint_wrapper(module, preserve_rng_state=False)
