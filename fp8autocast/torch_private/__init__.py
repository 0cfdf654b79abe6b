"""The private parts of autograd and nn.Module that the core relies on. tests/test_torch_private.py checks them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten
from torch.utils.module_tracker import ModuleTracker

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl  # for a subclass that works in dispatch alone


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_retains_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def in_function_forward() -> bool:
    """True inside a custom autograd function's forward, false under a plain `no_grad`."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_transform() -> bool:
    """Whether a torch.func transform, or forward-mode differentiation, is under way."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _will_run(node: Any) -> bool:
    try:
        return node is not None and torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:  # raised for the very leaves that autograd.grad was asked about
        return True


def inputs_awaited(ctx: Any) -> list[bool] | None:
    """In an autograd function's backward: for each tensor input, whether this pass uses its gradient. None for all."""
    if is_dynamo_compiling() or torch.autograd._is_checkpoint_valid():
        return None
    return [_will_run(node) for node, _ in ctx.next_functions]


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


def shaped_like(matrix: Tensor, like: Tensor) -> Tensor:
    """A matrix that nothing else holds, with the leading dimensions of `like`. As with nn.Linear, it is no view."""
    if matrix.dim() == like.dim():
        return matrix
    shape = *like.shape[:-1], matrix.shape[1]
    return matrix.view(shape) if is_dynamo_compiling() else torch.ops.aten._unsafe_view.default(matrix, shape)


# `bare_apply(function, *arguments)` is `function.apply`, without the Python wrapper that only Dynamo needs.
bare_apply = vars(torch._C._FunctionBase)["apply"]


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an op changes in place."""
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    names = [
        argument.name
        for argument in op._schema.arguments
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return tree_leaves([given.get(name) for name in names])


def forbid_data_pointer(tensor: Tensor) -> None:
    """For a tensor without storage, whose null pointer a custom kernel would otherwise be given."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def version(tensor: Tensor) -> int:
    return tensor._version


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


def has_global_readers() -> bool:
    """Like `has_global_hooks`, but for the hooks with which FlopCounterMode only notes the module's name."""
    kinds = "forward", "forward_pre", "backward", "backward_pre"
    tables = [getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]
    return any(
        not isinstance(getattr(hook, "__self__", None), ModuleTracker) for hooks in tables for hook in hooks.values()
    )


def as_plain_tensors() -> Any:
    """A context in which torch's functions pass by the `__torch_function__` of subclasses."""
    return torch._C.DisableTorchFunctionSubclass()


def local_tensor(tensor: Any) -> Any:
    """A DTensor's part on this rank, outside autograd. Any other tensor is its own."""
    return getattr(tensor, "_local_tensor", tensor)


COMPILED_CALL = "_compiled_call_impl"  # the attribute that `module.compile()` sets


def has_pre_hooks(module: nn.Module) -> bool:
    """Whether something may change the module's input or weights just before it runs."""
    return bool(module._forward_pre_hooks or module._backward_pre_hooks) or has_own_forward(module)


# An expression of a module `{0}` that is false only if `has_hooks` is. Generated code uses it to spare the call.
MAY_HAVE_HOOKS = (
    "{0}._forward_hooks or {0}._backward_hooks or {0}._forward_pre_hooks or {0}._backward_pre_hooks"
    " or 'forward' in {0}.__dict__"
)


def has_hooks(module: nn.Module) -> bool:
    """Whether anything on the module would notice if it were not called."""
    if module._forward_hooks or module._backward_hooks or module._forward_pre_hooks or module._backward_pre_hooks:
        return True
    return "forward" in module.__dict__ and has_own_forward(module)


def forward_hooks(module: nn.Module) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """Those before forward, and those after."""
    return list(module._forward_pre_hooks.values()), list(module._forward_hooks.values())


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def node_has_hooks(node: Any, before: bool) -> bool:
    """Whether an autograd node has Python hooks that run before it, or after. Only adding one shows the others."""
    handle = node.register_prehook(print) if before else node.register_hook(print)
    hooks = handle.hooks_dict_ref()
    handle.remove()
    return bool(hooks)


def has_gradient_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def only_accumulates(leaf: Tensor, node: Any) -> bool:
    """Whether the gradient that autograd sends to `node` is added to the leaf's `.grad`, and nothing else sees it."""
    if getattr(node, "variable", None) is not leaf or not leaf.requires_grad or has_gradient_hooks(leaf):
        return False
    return not (node_has_hooks(node, before=True) or node_has_hooks(node, before=False))


def is_sharded(module: nn.Module, weight: Tensor) -> bool:
    """Whether FSDP or ZeRO-3 gathers the module's weight for each pass."""
    return "_is_fsdp_managed_module" in module.__dict__ or hasattr(weight, "ds_id")


def on_default_stream(tensor: Tensor) -> bool:
    return not tensor.is_cuda or torch._C._cuda_getCurrentRawStream(tensor.get_device()) == 0


def ddp_will_reduce() -> bool:
    """Whether a DistributedDataParallel's forward is under way, and not under `no_sync`."""
    running: Any = nn.parallel.DistributedDataParallel._active_ddp_module
    return running is not None and running.require_backward_grad_sync


def under_ddp_join() -> bool:
    """Whether the DistributedDataParallel whose forward is under way has been given to a `Join`."""
    running: Any = nn.parallel.DistributedDataParallel._active_ddp_module
    return running is not None and running._join_config.enable


def storage_users(tensor: Tensor) -> int:
    """How many tensors share its storage, itself included."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)) - 1  # one is the storage's Python object


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def has_dispatch_modes() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


def abandon_capture(device: torch.device, pool: Any) -> None:
    """After CUDA has voided a capture, the allocator and the random generator still take it to be under way."""
    with contextlib.suppress(RuntimeError):  # later releases of torch have done so
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device=device)
    graph.capture_end()


TENSOR_DATA: Any = vars(torch._C.TensorBase)["data"]  # the descriptor, for a subclass that has its own `data`
