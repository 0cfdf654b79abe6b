"""How the tracer answers reads of real objects. No getter, `__getattr__` or other code of the user's ever runs."""

from __future__ import annotations

import collections
import enum
import functools
import inspect
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import nn

from ...torch_private import has_hooks
from .guards import ABSENT

MAPPINGS = (dict, collections.OrderedDict)
CONTAINERS = (list, tuple, *MAPPINGS)
_BINDING = (FunctionType, staticmethod, classmethod, GetSetDescriptorType, MemberDescriptorType)


def is_function(value: object) -> bool:
    return type(value) in (FunctionType, MethodType, functools.partial)


def has_python_call(value: object) -> bool:
    """Whether it is an object like diffusers' attention processors."""
    is_object = not (is_function(value) or isinstance(value, (type, nn.Module)))
    return is_object and type(inspect.getattr_static(type(value), "__call__", None)) is FunctionType


def parameter_names(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def is_getter(owner: object, name: str) -> bool:
    return not isinstance(owner, type) and type(inspect.getattr_static(type(owner), name, None)) is property


def is_safe_to_read(owner: Any, name: str) -> bool:
    """Whether `getattr` would only look in dictionaries, and at most bind a method."""
    kind = type(owner)
    if isinstance(owner, enum.EnumMeta):
        return name in owner.__members__
    if isinstance(inspect.getattr_static(kind, "__getattribute__"), FunctionType):
        return False
    found = inspect.getattr_static(owner, name, ABSENT)
    if found is not ABSENT:
        return isinstance(found, _BINDING) or not hasattr(type(found), "__get__") or _is_own(owner, name, found)
    fallback = (
        vars(owner).get("__getattr__") if kind is ModuleType else inspect.getattr_static(kind, "__getattr__", None)
    )
    return fallback in (None, nn.Module.__getattr__)


def _is_own(owner: object, name: str, value: object) -> bool:
    """A descriptor in an instance's own dictionary is an ordinary value."""
    return not isinstance(owner, type) and getattr(owner, "__dict__", {}).get(name) is value


def holds_children_in_order(value: object) -> bool:
    stock = (nn.Sequential, nn.ModuleList)
    methods = "__iter__", "__getitem__", "__len__"
    return any(all(getattr(type(value), name, None) is getattr(kind, name) for name in methods) for kind in stock)


def only_selects_kernels(function: FunctionType) -> bool:
    """Hugging Face's `kernels` wraps attention's forward, to choose which RoPE function that forward will call."""
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return package == "kernels" and function.__code__.co_name == "new_forward" and hasattr(function, "__wrapped__")


def selected_function(callee: Any, module: nn.Module) -> FunctionType | None:
    """The plain function that a call runs. `kernels` puts it in a module, and may be told to run another instead."""
    if not isinstance(callee, nn.Module):
        return callee if type(callee) is FunctionType else None
    forward: Any = type(callee).forward
    ours = [callee, *vars(module).get("_kernel_funcs", {}).values()]
    if not forward.__module__.startswith("kernels.") or "func" not in forward.__code__.co_freevars:
        return None
    found = forward.__closure__[forward.__code__.co_freevars.index("func")].cell_contents
    return None if any([has_hooks(layer) for layer in ours]) else selected_function(found, module)


def is_safe_to_compare(value: object) -> bool:
    """Whether `==` depends only on which object this is."""
    equals = type(value).__eq__
    return equals is object.__eq__ or (isinstance(value, enum.Enum) and not isinstance(equals, FunctionType))


def is_always_true(value: object) -> bool:
    return not hasattr(type(value), "__bool__") and not hasattr(type(value), "__len__")
