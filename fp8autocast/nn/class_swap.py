"""Gives a user's module new behaviour by changing its class, so that it keeps its identity, hooks and names.

Nothing else in the package sets a module's class.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from ..errors import StateError
from ..torch_private import has_own_forward

# Each brings a module from an earlier release's pickle up to date, and leaves any other alone.
PICKLE_UPGRADES: list[Callable[[nn.Module], None]] = []


class Mixin(nn.Module):
    """The base of what this package mixes into modules. Each keeps its state in one attribute, `_fp8`."""

    stays_outermost = False  # later mixins go beneath it

    def __init_subclass__(cls, **options: Any) -> None:
        # The user's base class may keep a register of its subclasses, in which ours would replace the user's own.
        if "_fp8_bases" not in vars(cls):
            super().__init_subclass__(**options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for upgrade in PICKLE_UPGRADES:
            upgrade(self)

    def __prepare_scriptable__(self) -> NoReturn:
        raise StateError(
            "TorchScript cannot run FP8 modules; use torch.compile, or script the model before converting."
        )


def _new(mixin: type, base: type, *outer: type) -> nn.Module:
    kind = _mixed_class(mixin, base)
    return _new(outer[0], kind, *outer[1:]) if outer else object.__new__(kind)


def _ancestry(mixin: type, base: type) -> tuple[type, ...]:
    """The arguments of `_new`, none of them a mixed class, which pickle could not find by its name."""
    inner = vars(base).get("_fp8_bases")
    return (mixin, base) if inner is None else (*_ancestry(*inner), mixin)


@functools.cache
def _mixed_class(mixin: Any, base: Any) -> Any:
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
    fields = {"forward": forward, "__init__": init, "__reduce_ex__": reduce}
    fields |= {"__module__": base.__module__, "_fp8_bases": (mixin, base), "_fp8_original": without_mixins(base)}
    # Past any metaclass of the user's, for the reason that Mixin gives.
    create: Any = abc.ABCMeta.__new__ if isinstance(base, abc.ABCMeta) else type.__new__
    kind = create(type(base), base.__name__, (mixin, base), fields)
    # Hugging Face's layers checkpoint only in the wrapper that they put around the last subclass's forward.
    for owner in base.__mro__:
        if owner.__name__ == "GradientCheckpointingLayer" and "__init_subclass__" in vars(owner):
            vars(owner)["__init_subclass__"].__func__(kind)
    return kind


def set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    # Accelerate's hooks call a bound copy of forward, and leave one behind when they are removed.
    if not has_own_forward(module):
        vars(module).pop("forward", None)
    module.__class__ = kind
    if "_old_forward" in vars(module):
        vars(module)["_old_forward"] = kind.forward.__get__(module)


def mix_in(module: nn.Module, mixin: type[Mixin]) -> None:
    if not isinstance(module, mixin):
        set_class(module, _with_mixin(mixin, type(module)))


def _with_mixin(mixin: type, kind: type) -> Any:
    outer, inner = vars(kind).get("_fp8_bases", (Mixin, None))
    return _mixed_class(outer, _with_mixin(mixin, inner)) if outer.stays_outermost else _mixed_class(mixin, kind)


def original_class(module: nn.Module) -> type[nn.Module]:
    return without_mixins(type(module))


def without_mixins(kind: type[nn.Module]) -> type[nn.Module]:
    return vars(kind).get("_fp8_original", kind)


def hides_forward(module: nn.Module) -> bool:
    """Whether an attribute of the instance hides the class's forward, so that a new class would change nothing."""
    return has_own_forward(module) and "_old_forward" not in vars(module)
