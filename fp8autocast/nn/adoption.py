"""Gives a user's module new behaviour by changing its class, so that it keeps its identity, hooks and names."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn


def _new(mixin: type, base: type, *outer: type) -> nn.Module:
    kind = adopted_class(mixin, base)
    return _new(outer[0], kind, *outer[1:]) if outer else object.__new__(kind)


def _ancestry(mixin: type, base: type) -> tuple[type, ...]:
    """The arguments of `_new`, none of them an adopted class, which pickle could not find by its name."""
    inner = vars(base).get("_fp8_bases")
    return (mixin, base) if inner is None else (*_ancestry(*inner), mixin)


@functools.cache
def adopted_class(mixin: Any, base: Any) -> Any:
    """A subclass of both under the base's name, by which libraries find their layers."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return mixin.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, _protocol: int) -> Any:
        return _new, _ancestry(mixin, base), self.__getstate__()

    @functools.wraps(base.__init__)
    def init(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        # `type(module)(...)` makes a module that was never converted.
        if type(self) is kind:
            self.__class__ = base
        base.__init__(self, *args, **kwargs)

    # Compiled graphs are cached by code object, and trainers read the signature.
    forward.__code__ = forward.__code__.replace()
    forward.__wrapped__ = base.forward  # type: ignore[attr-defined]
    methods = {"forward": forward, "__init__": init, "__reduce_ex__": reduce}
    kind = type(base.__name__, (mixin, base), methods | {"__module__": base.__module__, "_fp8_bases": (mixin, base)})
    return kind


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
