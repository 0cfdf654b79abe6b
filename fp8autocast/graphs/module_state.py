"""All the Python state that a captured call may have read, in a form that is quick to compare."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections import deque
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..fusions.tracing.guards import is_constant
from ..nn.layers import scaled_weights
from ..tensor.frozen import FrozenTensor
from ..torch_private import version

MAX_DEPTH = 8  # of plain objects and functions below a module
LARGE = 10_000  # a container or array with more elements is data, and is watched only for being replaced
# Their functions are known to keep no state that a forward pass reads.
LIBRARIES = (
    *("torch.", "transformers.", "diffusers.", "timm.", "peft.", "kernels.", "liger_kernel.", "fp8autocast."),
    *("builtins.", "logging."),
)
_SETTINGS = "Config", "FrozenStack", "Processor", "Processor2_0"  # their objects that a forward pass does read
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def _is_library(module_name: object) -> bool:
    return f"{module_name}.".startswith(LIBRARIES)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, CodeType) else ()


def _contents(cell: Any) -> object:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return None


class ModuleState:
    """Attributes, children, hooks, classes, and the globals and closures of the user's own code.

    `is_untouched` only compares identities, in C. An equal value in a new object needs a new ModuleState and `==`.
    """

    def __init__(self, module: nn.Module, device: torch.device, ignored: Collection[nn.Module]) -> None:
        self._device = device
        self._views: list[Collection[Any]] = []  # live views of the containers
        self._empty: list[Collection[Any]] = []
        self._entries: list[tuple[dict[str, Any], str]] = []
        self._cells: list[Any] = []
        self._modules: list[nn.Module] = []
        self._tensors: list[Tensor] = []
        self._frozen: list[Tensor] = []
        self._arrays: list[Any] = []  # on the host, where a graph reads them only once
        self._description: list[object] = []
        self._ignored, self._seen = ignored, dict[int, object]({id(child): child for child in ignored})
        self._visit(module, 0)
        for layer in scaled_weights(module).values():
            self._watch(vars(layer._fp8.scales), MAX_DEPTH)
        self._values, self._facts = self._read_values(), self._read_facts()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModuleState) and (self._description, self._facts) == (other._description, other._facts)

    def is_untouched(self) -> bool:
        if any(self._empty):
            return False
        values = self._read_values()
        if len(values) != len(self._values):
            return False
        if not all(map(operator.is_, values, self._values)):  # a number may have been assigned again
            pairs = itertools.compress(
                zip(values, self._values, strict=True), map(operator.is_not, values, self._values)
            )
            if not all(type(new) is type(old) is int and new == old for new, old in pairs):
                return False
        return self._read_facts() == self._facts

    def still_describes(self, module: nn.Module) -> bool:
        return self.is_untouched() or self == ModuleState(module, self._device, self._ignored)

    def _read_values(self) -> list[object]:
        return [
            *itertools.chain.from_iterable(self._views),
            *map(type, self._modules),
            *itertools.starmap(dict.get, self._entries),
            *map(_contents, self._cells),
        ]

    def _read_facts(self) -> list[object]:
        on_host = [version(array) if isinstance(array, Tensor) else array.tobytes() for array in self._arrays]
        return [*map(Tensor.data_ptr, self._tensors), *map(_REQUIRES_GRAD, self._tensors + self._frozen), *on_host]

    def _watch(self, container: Any, depth: int) -> None:
        view = container.values() if hasattr(container, "values") else container
        (self._views if container else self._empty).append(view if container else container)
        if not container or len(container) > LARGE:
            return
        if hasattr(container, "keys"):
            self._description.append([key for key in container if is_constant(key)])
        for value in view:
            self._visit(value, depth)
        self._description.append("end")

    def _visit(self, value: Any, depth: int) -> None:
        if is_constant(value):
            self._description.append((type(value), value))
        elif isinstance(value, RemovableHandle):  # the hooks themselves are watched
            return
        elif isinstance(value, tuple):
            for part in value[:LARGE]:
                self._visit(part, depth)
        elif isinstance(value, functools.partial):
            self._visit((value.func, value.args, value.keywords), depth)
        elif isinstance(value, MethodType):
            self._visit((value.__func__, value.__self__), depth)
        elif depth >= MAX_DEPTH or id(value) in self._seen:
            self._description.append(id(value))
        elif isinstance(value, (dict, list, set, deque)):
            self._watch(value, depth + 1)
        else:
            self._seen[id(value)] = value
            self._description.append(id(value))
            self._visit_object(value, depth + 1)

    def _visit_object(self, value: Any, depth: int) -> None:
        kind = type(value)
        if isinstance(value, nn.Module):
            self._modules.append(value)
            self._watch(vars(value), 0)
            self._visit(kind.__mro__, 0)
        elif kind in (Tensor, nn.Parameter):
            self._tensors.append(value)
            self._description.append((value.dtype, value.shape, value.stride()))
            self._arrays += (
                [value] if value.is_cpu and value.device != self._device and not value.is_inference() else []
            )
        elif kind is FrozenTensor:
            self._frozen.append(value)
            self._watch(vars(value), 0)
        elif isinstance(value, np.ndarray):
            self._arrays += [value] if value.size <= LARGE else []
        elif isinstance(value, type):
            self._visit_class(value, depth)
        elif isinstance(value, FunctionType) and not _is_library(value.__globals__.get("__name__")):
            self._visit_function(value, depth)
        elif isinstance(value, (ModuleType, Tensor)) or not hasattr(value, "__dict__"):
            return
        elif not _is_library(kind.__module__) or kind.__name__.endswith(_SETTINGS):
            self._watch(vars(value), depth)

    def _visit_class(self, kind: type, depth: int) -> None:
        """Any method may be patched. Of a library's own, only forward is followed, to the functions that it names."""
        if kind.__module__ != "builtins":
            self._views.append(vars(kind).values())
        for name, value in vars(kind).items() if kind.__module__ != "builtins" else ():
            if name == "forward" and isinstance(value, FunctionType) and _is_library(value.__globals__.get("__name__")):
                self._description.append(id(value))
                self._visit_function(getattr(value, "__wrapped__", value), MAX_DEPTH)
            elif not name.startswith("__") or name == "__call__":
                inner = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
                self._visit(
                    inner, depth if isinstance(inner, FunctionType) or not _is_library(kind.__module__) else MAX_DEPTH
                )

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        names, spaces = list(dict.fromkeys(_names_in(function.__code__))), [function.__globals__]
        spaces += [
            vars(imported) for imported in map(function.__globals__.get, names) if isinstance(imported, ModuleType)
        ]
        for space, name in itertools.product(spaces, names):
            if name in space:
                self._entries.append((space, name))
                self._visit(space[name], depth)
        for cell in function.__closure__ or ():
            self._cells.append(cell)
            self._visit(_contents(cell), depth)
        self._visit((function.__defaults__, function.__kwdefaults__), depth)
