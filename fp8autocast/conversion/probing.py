"""Runs a module's forward on small CPU tensors, to learn what it computes. The module itself is not touched."""

from __future__ import annotations

import collections
import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..autocast import fp8_autocast
from ..nn.fused import Assumptions
from ..state import local
from ..torch_private import autocast_depth

_BARE = nn.Module().__dict__.keys()
_CONTAINERS = (list, dict, set, collections.deque)
_MAX_COPIED = 1 << 16
_SIMPLE = (bool, int, float, str, type(None), tuple, torch.dtype)
# Smooth, deterministic and blind to the batch: for these, agreeing on a probe means agreeing everywhere.
_HARMLESS = frozenset(
    """add sub rsub mul div truediv rtruediv rdiv radd rmul iadd imul neg pow square sqrt rsqrt reciprocal exp erf tanh
    sigmoid silu gelu mean sum var norm linalg_vector_norm layer_norm rms_norm to float type type_as contiguous clone
    view reshape chunk split unbind getitem get size dim ndim len is_floating_point""".split()  # noqa: SIM905
)


def conditions() -> tuple[Any, ...]:
    """What a forward can change for its children with a context manager or a checkpoint."""
    return local.level.depth, local.scope, autocast_depth(), torch.is_grad_enabled()


def _stand_in(value: Any) -> Any:
    """Something like an attribute's value that a forward may change freely."""
    if type(value) in (list, tuple):
        return type(value)(_stand_in(one) if isinstance(one, Tensor) else one for one in value)
    if type(value) is dict:
        return {key: _stand_in(one) if isinstance(one, Tensor) else one for key, one in value.items()}
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return copy.copy(value) if type(value) in _CONTAINERS else value
    dense = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    # Sharding wrappers leave tensors whose storage is freed.
    if dense and value.numel() <= _MAX_COPIED and value.untyped_storage().size():
        return value.detach().clone()
    return torch.zeros((), dtype=value.dtype, device=value.device).expand(value.shape)


class Stub(nn.Module):
    """Stands in for a child: notes what it is given, and returns what it is told to."""

    def __init__(self, original: nn.Module, answer: Callable[..., Any]) -> None:
        super().__init__()
        self.__dict__.update(original=original, answer=answer)
        self.calls: list[tuple[Any, ...]] = []
        self.conditions: set[tuple[Any, ...]] = set()

    def stand_in(self) -> nn.Module:
        """Answers for the child's attributes and other methods."""
        if "_twin" not in self.__dict__:
            self.__dict__["_twin"] = Twin(self.__dict__["original"], {}).module
        return self.__dict__["_twin"]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stand_in(), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.calls.append((*args, *kwargs.values()))
        self.conditions.add(conditions())
        return self.answer(*args, **kwargs)


class Twin:
    """A copy with other children and parameters and no hooks, which notes the attributes that forward reads."""

    def __init__(
        self, original: nn.Module, stubs: dict[str, Stub], parameters: dict[str, Tensor] | None = None
    ) -> None:
        self.original = original
        read = self.read = set[str]()

        def note(module: nn.Module, name: str) -> Any:
            read.add(name)
            return object.__getattribute__(module, name)

        others = {name: child for name, child in original._modules.items() if name not in stubs and child is not None}
        self.children = {name: Twin(child, {}) for name, child in others.items()}
        self.module: Any = object.__new__(type(type(original).__name__, (type(original),), {"__getattribute__": note}))
        own = {name: value for name, value in original.__dict__.items() if name != "forward" and name not in _BARE}
        self.attributes = {name: _stand_in(value) for name, value in own.items()}
        self.module.__dict__.update(self.attributes | nn.Module().__dict__)
        self.module._modules.update(
            original._modules | stubs | {name: one.module for name, one in self.children.items()}
        )
        self.module._parameters.update(_stand_in(dict(original._parameters)) | (parameters or {}))
        self.module._buffers.update(_stand_in(dict(original._buffers)))

    def _was_written(self) -> bool:
        now = {name: id(value) for name, value in self.module.__dict__.items() if name not in _BARE}
        return now != {name: id(value) for name, value in self.attributes.items()}

    def assumptions(self) -> Assumptions | None:
        """None if forward set an attribute, or read a tensor or a container, which could change unnoticed."""
        values = {name: value for name, value in self.original.__dict__.items() if name in self.read - _BARE}
        values.pop("forward", None)
        below = [(name, type(one.original), one.assumptions()) for name, one in self.children.items()]
        if self._was_written() or any(isinstance(value, (Tensor, *_CONTAINERS)) for value in values.values()):
            return None
        children = tuple((name, kind, found) for name, kind, found in below if found is not None)
        watched = tuple(
            (name, value) for name, value in values.items() if isinstance(value, _SIMPLE) or callable(value)
        )
        return Assumptions(watched, children) if len(children) == len(below) else None


class Watch(TorchFunctionMode):
    """Notes the torch functions that run."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if name != "dropout" or kwargs.get("p", args[1] if len(args) > 1 else 1) != 0:
            self.names.add(name)
        return func(*args, **kwargs)

    @property
    def harmless(self) -> bool:
        return self.names <= _HARMLESS


@contextlib.contextmanager
def laboratory() -> Iterator[None]:
    """The same conditions whatever the caller has set, and no trace in the random state."""
    with contextlib.ExitStack() as stack:
        for condition in (
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            fp8_autocast(enabled=False),
            warnings.catch_warnings(),
        ):
            stack.enter_context(condition)
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def sample(*shape: int, spread: Tensor | float = 1.0) -> Tensor:
    return (torch.randn(shape, dtype=torch.float32) * spread).requires_grad_()


def same_function(theirs: Any, ours: Tensor, leaves: list[Tensor]) -> bool:
    """Whether values and gradients agree; a detach or a custom backward shows only in the second."""
    if not isinstance(theirs, Tensor) or theirs.shape != ours.shape or theirs.dtype != ours.dtype:
        return False
    if not torch.allclose(theirs, ours, rtol=2e-5, atol=2e-5):
        return False
    upstream = torch.randn_like(ours)
    grads = (torch.autograd.grad(y, leaves, upstream, retain_graph=True) for y in (theirs, ours))
    return all(((a - b).norm(dim=-1) <= 1e-3 * b.norm(dim=-1)).all() for a, b in zip(*grads, strict=True))
