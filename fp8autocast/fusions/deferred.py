"""What a fusion gives a forward in place of a tensor that is better computed together with its reader.

It does so only where a trace has shown who the readers are. No such object is a tensor, so it cannot be misread as one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor


class Deferred:
    like: Tensor  # has the value's shape, type and device

    def value(self) -> Tensor:
        """Computes it after all."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value(), name)

    def __len__(self) -> int:
        return len(self.like)

    def __bool__(self) -> bool:
        return bool(self.value())

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return with_values(function, *args, **(kwargs or {}))


def value_of(value: Any) -> Any:
    return value.value() if isinstance(value, Deferred) else value


def with_values(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*map(value_of, args), **{name: value_of(one) for name, one in kwargs.items()})
