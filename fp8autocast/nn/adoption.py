"""Gives a user's module new behaviour by changing its class, so that it keeps its identity, hooks and names."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn


def _new(mixin: type, base: type) -> nn.Module:
    return object.__new__(adopted_class(mixin, base))


@functools.cache
def adopted_class(mixin: Any, base: Any) -> Any:
    """A subclass of both under the base's name, by which libraries find their layers."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return mixin.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, _protocol: int) -> Any:
        return _new, (mixin, base), self.__getstate__()

    # Compiled graphs are cached by code object, and trainers read the signature.
    forward.__code__ = forward.__code__.replace()
    forward.__wrapped__ = base.forward  # type: ignore[attr-defined]
    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": base.__module__, "_fp8_bases": (mixin, base)}
    return type(base.__name__, (mixin, base), members)


def set_class(module: nn.Module, kind: type) -> None:
    module.__class__ = kind
    if "_old_forward" in module.__dict__:  # Accelerate's device hooks call this bound method
        module.__dict__["_old_forward"] = kind.forward.__get__(module)  # type: ignore[attr-defined]


def adopt(module: nn.Module, mixin: type) -> None:
    if not isinstance(module, mixin):
        base: type = type(module)
        set_class(module, adopted_class(mixin, base))


def overrides_forward(module: nn.Module) -> bool:
    """Whether an attribute of the instance hides the class's forward, so that a new class would change nothing."""
    return "forward" in module.__dict__ and "_old_forward" not in module.__dict__
