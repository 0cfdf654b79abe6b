"""What a fusion gives a forward in place of a tensor that is better computed together with its reader.

It does so only where a trace has shown who the readers are. No such object is a tensor, so it cannot be misread as one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Deferred:
    def __init__(self, like: Tensor) -> None:
        self.like = like  # has the value's shape, type and device
        self.with_gradients = torch.is_grad_enabled()

    def _compute(self) -> Tensor:
        raise NotImplementedError

    def can_join_reader(self) -> bool:
        """Under another grad mode, one function for both would add a gradient or cut one off."""
        return self.with_gradients == torch.is_grad_enabled()

    def value(self) -> Tensor:
        """Computes it after all, under the grad mode of the place where it was asked for."""
        if self.can_join_reader():
            return self._compute()
        with torch.set_grad_enabled(self.with_gradients):
            return self._compute()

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
