"""Runs a module's forward on small CPU tensors, to learn what it computes. The module itself is not touched."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..autocast import fp8_autocast
from ..nn.fused import Assumptions

_BARE = nn.Module().__dict__.keys()
_SIMPLE = (bool, int, float, str, type(None), tuple, torch.dtype)
# Smooth, deterministic and blind to the batch: for these, agreeing on a probe means agreeing everywhere.
_HARMLESS = frozenset(
    """add sub rsub mul div truediv rtruediv rdiv radd rmul iadd imul neg pow square sqrt rsqrt reciprocal exp erf tanh
    sigmoid silu gelu mean sum var norm linalg_vector_norm layer_norm rms_norm to float type type_as contiguous clone
    view reshape chunk split unbind getitem get size dim ndim len is_floating_point""".split()  # noqa: SIM905
)


class Stub(nn.Module):
    """Stands in for a child: notes what it is given, and returns what it is told to."""

    def __init__(self, original: nn.Module, answer: Callable[..., Any]) -> None:
        super().__init__()
        self.__dict__.update(original=original, answer=answer)
        self.calls: list[tuple[Any, ...]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["original"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.calls.append((*args, *kwargs.values()))
        return self.answer(*args, **kwargs)


class Twin:
    """A shallow copy with other children and parameters and no hooks, which notes the attributes that forward reads."""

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
        own = {name: value for name, value in original.__dict__.items() if name != "forward"}
        self.module.__dict__.update(own | nn.Module().__dict__)
        self.module._modules.update(
            original._modules | stubs | {name: one.module for name, one in self.children.items()}
        )
        self.module._parameters.update(original._parameters | (parameters or {}))
        self.module._buffers.update(original._buffers)

    def assumptions(self) -> Assumptions | None:
        """None if forward read a tensor or a container, which could change unnoticed."""
        values = {name: value for name, value in self.original.__dict__.items() if name in self.read - _BARE}
        values.pop("forward", None)
        below = [(name, type(one.original), one.assumptions()) for name, one in self.children.items()]
        if any(isinstance(value, (Tensor, list, dict)) for value in values.values()):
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
