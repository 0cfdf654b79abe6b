"""Compiled code runs none of a layer's Python, and one graph may serve every layer of many models.

It does fetch its inputs on each call, by reading attributes. The attributes here are missing until then, so the first
read in a block runs `__getattr__`, which tells the block that the model runs. A model that does not run costs nothing.

Compiled forward casts read a snapshot of the table, so the compiler may rerun them in backward.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..frames import local
from ..process import process
from ..scaling.tables import DeviceScales, ModelScales
from ..torch_private import bookkeeping
from ..torch_private.dynamo import at_trace_time, never_traced, static_address
from .checkpointing import from_first_pass
from .usage import note_recording, note_run


class FetchedInputs:
    """Attribute `name` is what `fetch_name()` returns. It is kept until the open block or checkpoint changes."""

    __slots__ = ("__dict__", "__weakref__")

    @never_traced
    def __getattr__(self, name: str) -> Any:
        fetch: Callable[[Any], Any] | None = getattr(type(self), f"fetch_{name}", None)
        if fetch is None or local.frame.update is None:
            raise AttributeError(name)
        value = vars(self)[name] = fetch(self)
        process.compiled_inputs.append(vars(self))
        return value


def _prefetch(inputs: FetchedInputs, name: str) -> bool:
    getattr(inputs, name)
    return True


def fetched(inputs: FetchedInputs, name: str) -> Any:
    """While Dynamo traces: the attribute, as a plain input. Dynamo must find it there, or it would trace the fetch."""
    at_trace_time(_prefetch, inputs, name)
    return getattr(inputs, name)


class CompiledScales(FetchedInputs):
    """One device's tables, for compiled code."""

    __slots__ = ("_discarded", "_gradients", "_live", "_model", "_tables", "in_use")

    def __init__(self, model: ModelScales, tables: DeviceScales) -> None:
        self._model, self._tables = weakref.ref(model), weakref.ref(tables)
        self.in_use = False
        with bookkeeping():
            # `.data` has its own version counter, so the update does not invalidate what autograd saved.
            self._live, self._gradients = (
                static_address(table.slots.data) for table in (tables.forward, tables.backward)
            )
            self._discarded = static_address(torch.zeros_like(tables.forward.slots))

    def _owners(self) -> tuple[ModelScales, DeviceScales]:
        model, tables = self._model(), self._tables()
        if model is None or tables is None:
            raise AttributeError("The layer's scales have moved.")
        self.in_use = True
        return model, tables

    def fetch_ran_with_gradients(self) -> bool:
        return bool(note_run(self._owners()[0], True))

    def fetch_ran_without_gradients(self) -> bool:
        return bool(note_run(self._owners()[0], False))

    def fetch_snapshot(self) -> Tensor:
        model, tables = self._owners()
        update = note_run(model, False)
        return update.snapshot(tables) if local.recomputing is None else from_first_pass(update.snapshots, tables)

    def fetch_amax_out(self) -> Tensor:
        # Dynamo also reads this to check a graph that it then finds was compiled for another kind of block.
        if local.recomputing is not None or not local.frame.recording:
            return self._discarded
        model, tables = self._owners()
        note_recording(note_run(model, False), model, tables, ())
        return self._live

    def fetch_gradients(self) -> Tensor:
        return self._gradients


_compiled: weakref.WeakKeyDictionary[DeviceScales, CompiledScales] = weakref.WeakKeyDictionary()


def compiled_scales(model: ModelScales, tables: DeviceScales) -> CompiledScales:
    if tables not in _compiled:
        _compiled[tables] = CompiledScales(model, tables)
    return _compiled[tables]


class _StatelessRun(FetchedInputs):
    def fetch_noted(self) -> bool:
        local.frame.update.expected_fp8 = False  # type: ignore[union-attr]
        return True


_stateless_run = _StatelessRun()


def note_stateless_run() -> bool:
    """Tells the open block, if any, of FP8 work that has no scales, so that it does not warn of having had none."""
    if not local.frame.enabled:
        return False
    return fetched(_stateless_run, "noted") if torch.compiler.is_dynamo_compiling() else _stateless_run.fetch_noted()
