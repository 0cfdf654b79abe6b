"""`fuse_loss=None`: the loss is fused, and whoever reads the logits after all gets them, with gradients."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import ConversionError
from ..torch_private import tree_map_only
from .logits import Logits

_METADATA = "shape", "dtype", "device", "ndim", "dim", "size"


@dataclass
class Reads:
    """Of one call's logits."""

    on_read: Callable[[], None]
    may_come_late: bool  # after the weights have changed
    were_read: bool = False
    in_forward: bool = True


class LazyLogits:
    """Does to `Logits` what it is asked while those allow it. Anything else is done to the real tensor."""

    def __init__(self, symbolic: Logits, compute: Callable[[], Tensor], reads: Reads) -> None:
        self._symbolic, self._compute, self._reads = symbolic, compute, reads
        self._with_gradients, self._value = torch.is_grad_enabled(), None

    def value(self) -> Tensor:
        if self._value is None:
            self._reads.were_read = True
            self._reads.on_read()
            with torch.inference_mode(False), torch.set_grad_enabled(self._with_gradients):
                self._value = self._compute()  # type: ignore[assignment]
        return self._value  # type: ignore[return-value]

    def _apply(self, function: Callable[..., Any], *args: Any, stays_lazy: bool = False, **kwargs: Any) -> Any:
        def on_values() -> Any:
            rest, named = tree_map_only(LazyLogits, LazyLogits.value, (args, kwargs))
            return function(self.value(), *rest, **named)

        if self._reads.were_read or not (self._reads.in_forward or stays_lazy):
            return on_values()
        try:
            result = function(self._symbolic, *args, **kwargs)
        except (ConversionError, AttributeError, TypeError):
            return on_values()
        return LazyLogits(result, on_values, self._reads) if isinstance(result, Logits) else result

    def float(self) -> Any:
        """Accelerate calls this on every output."""
        return self._apply(operator.methodcaller("float"), stays_lazy=True)

    def __getattr__(self, name: str) -> Any:
        if name in _METADATA:
            return getattr(self._symbolic, name)
        if not hasattr(Tensor, name) or name.startswith("__"):
            raise AttributeError(name)
        if not callable(getattr(Tensor, name)):
            return getattr(self.value(), name)
        return functools.partial(self._apply, lambda logits, *args, **kwargs: getattr(logits, name)(*args, **kwargs))

    def __reduce__(self) -> Any:
        return operator.getitem, ((self.value(),), 0)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], LazyLogits):
            return args[0]._apply(function, *args[1:], **(kwargs or {}))
        args, kwargs = tree_map_only(LazyLogits, LazyLogits.value, (args, kwargs or {}))
        return function(*args, **kwargs)


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *args: self._apply(lambda logits, *rest: getattr(logits, name)(*rest), *args)


_ARITHMETIC = "add", "sub", "mul", "truediv", "pow", "matmul"
_OTHER_OPERATORS = "neg", "getitem", "setitem", "len", "eq", "ne", "lt", "gt", "le", "ge"
for _name in (*_ARITHMETIC, *[f"r{op}" for op in _ARITHMETIC], *_OTHER_OPERATORS):
    setattr(LazyLogits, f"__{_name}__", _operator(f"__{_name}__"))


def _read(value: Any) -> Any:
    return value.value() if isinstance(value, LazyLogits) else value


@functools.cache
def _reading(kind: Any) -> Any:
    """A ModelOutput that gives the real logits to code that asks for them by name or position.

    `items()` and `values()`, through which libraries pass every output on, leave them uncomputed.
    """

    class Output(kind):
        def __getattribute__(self, name: str) -> Any:
            return _read(super().__getattribute__(name))

        def __getitem__(self, key: Any) -> Any:
            if isinstance(key, slice):
                return tuple(self[name] for name in list(self)[key])
            return _read(dict(self.items())[key if isinstance(key, str) else list(self)[key]])

        def get(self, key: str, default: Any = None) -> Any:
            return _read(super().get(key, default))

        def __reduce__(self) -> Any:
            return kind(**{name: self[name] for name in self}).__reduce__()

    Output.__name__ = Output.__qualname__ = kind.__name__
    return Output


def with_lazy_logits(result: Any) -> Any:
    """For what the model returns."""
    if not hasattr(result, "to_tuple"):
        return tuple(map(_read, result)) if type(result) is tuple else _read(result)
    lazy = any(isinstance(value, LazyLogits) for value in result.values())
    return _reading(result.__class__)(**dict(result.items())) if lazy else result
