"""Flat storage for a model's scaling state, so that one launch can update all of it.

A Store belongs to a model and has a Bank on each device that the model uses. A Bank has a forward and a backward
Table, with a row for every layer. A Site is one layer's way in. None of them refers back to a module, so the state
is freed with the model.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..errors import StateError
from ..formats import E4M3
from ..hardware import is_capturing
from ..kernels import layout as L
from ..recipe import DelayedScaling, Scheme
from ..torch_private import bookkeeping, has_aliases, static_address, static_shape, version

MAX_SPARES = 4
DEFAULT_HISTORY = DelayedScaling().amax_history_len


class Pinning:
    """While on, CUDA graphs may hold the address of any state."""

    on = False


def require_movable(what: str) -> None:
    if Pinning.on or is_capturing():
        raise StateError(
            f"{what} would move scaling state that CUDA graphs hold by address. "
            "Do it before FP8State.enable_cudagraph() and before capturing, or call disable_cudagraph() and recapture."
        )


def require_not_capturing(what: str) -> None:
    if is_capturing():
        raise StateError(f"{what} cannot happen during CUDA graph capture; run one step the same way before capturing.")


def home(device: torch.device) -> torch.device:
    """State is real even while the weights are on the meta device."""
    return torch.device("cpu") if device.type == "meta" else device


class Table:
    """`slots` [layers, slots, SLOT_WIDTH] is what casts read and write, and never moves.
    `history` [layers, slots, length] belongs to the update, and moves when its length changes."""

    def __init__(self, layers: int, slots: int, device: torch.device, length: int = DEFAULT_HISTORY) -> None:
        with bookkeeping():
            self.slots = torch.zeros(layers, slots, L.SLOT_WIDTH, dtype=torch.float32, device=device)
            self.slots[..., L.SCALE : L.SCALE_INV + 1] = 1
            self.history = self.slots.new_zeros(layers, slots, length)
        self.is_sized = False  # the default length stands only until a recipe or a file names one
        self.last_snapshot: tuple[int, Tensor] | None = None
        self._spares: list[Tensor] = []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"last_snapshot": None, "_spares": []}

    def snapshot(self) -> Tensor:
        """A copy whose scales stay as they are now. The update forgets it; a replayed graph could not."""
        capturing = is_capturing()
        reusable = not (Pinning.on or capturing)
        if reusable and self.last_snapshot is not None and self.last_snapshot[0] == version(self.slots):
            return self.last_snapshot[1]
        self.last_snapshot = None
        with bookkeeping():
            copy = static_shape(self.slots.clone() if capturing else self._free_spare().copy_(self.slots))
        if reusable:
            self.last_snapshot = version(self.slots), copy
        return copy

    def _free_spare(self) -> Tensor:
        """Snapshots keep to a few addresses, because mode="reduce-overhead" records a graph for each."""
        for spare in self._spares:
            if not has_aliases(spare):
                return spare.data
        spare = torch.empty_like(self.slots)
        if len(self._spares) < MAX_SPARES:
            self._spares.append(spare)
        return spare.data

    @property
    def length(self) -> int:
        return self.history.shape[-1]

    def require_resizable(self, length: int) -> None:
        if length != self.length:
            what = f"Changing the amax history's length from {self.length} to {length}"
            (require_movable if self.is_sized else require_not_capturing)(what)

    def resize(self, length: int) -> None:
        if length != self.length:
            self.require_resizable(length)
            with bookkeeping():
                self.history = with_length(self.history, length)
        self.is_sized = True

    def copy_row(self, row: int, source: Table, source_row: int) -> None:
        if source.is_sized:
            self.resize(max(self.length, source.length) if self.is_sized else source.length)
        with bookkeeping():
            self.slots[row] = source.slots[source_row]
            self.history[row] = with_length(source.history[source_row], self.length)


def with_length(history: Tensor, length: int) -> Tensor:
    """Position 0 holds the step under way and the last one the newest step, so the oldest go or come between."""
    resized = history.new_zeros(*history.shape[:-1], length)
    resized[..., 0] = history[..., 0]
    if kept := min(length, history.shape[-1]) - 1:
        resized[..., -kept:] = history[..., -kept:]
    return resized


class Traced:
    """The tensors that compiled code takes as inputs. A block sets them, since compiled code runs no Python."""

    def __init__(self, forward: Table, backward: Table) -> None:
        with bookkeeping():
            # `.data` has its own version counter, so the update does not invalidate what autograd saved.
            self.live, self.backward = static_address(forward.slots.data), static_address(backward.slots.data)
            self.discard = static_address(forward.slots.clone())
            # Compiled code "changes" these empty tensors; their version counters then tell the host that it ran.
            self.recorded, self.ran = (static_address(forward.slots.new_empty(0)) for _ in range(2))
            self.flags = [forward.slots.new_full((1,), value, dtype=torch.int32) for value in (0, 1)]
        self.scales, self.sink, self.refresh = self.discard, self.live, self.flags[1]


class Bank:
    def __init__(self, layers: int, device: torch.device) -> None:
        self.forward, self.backward = Table(layers, L.FORWARD_SLOTS, device), Table(layers, L.BACKWARD_SLOTS, device)
        self.residents = 0
        self._restore()

    def _restore(self) -> None:
        self.device = self.forward.slots.device
        self.traced = Traced(self.forward, self.backward)
        self.subsets: dict[frozenset[int], Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"forward": self.forward, "backward": self.backward, "residents": self.residents}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._restore()


class KeptWeight(NamedTuple):
    row: Tensor
    col: Tensor
    info: Tensor  # a scale of zero means that nothing is kept


class Group:
    """The layers that share a cast: one, or the siblings of a stacked product."""

    # Code compiled for one group may serve any other of its kind. A string, which Dynamo never makes symbolic.
    kind = ""  # models pickled by 0.1.0 have no other

    def __init__(self, layers: tuple[int, ...], shape: tuple[int, int], device: torch.device) -> None:
        self.layers, self.size, self.shape = layers, len(layers), shape
        self.kind = f"{self.size} in {shape}"
        self.kept: KeptWeight | None = None
        self.last_call: Any = None  # see nn/shortcut.py
        self.move(device)

    def move(self, device: torch.device) -> None:
        with bookkeeping():
            self.index = static_address(torch.tensor(self.layers, dtype=torch.int32, device=device))
        self.kept = self.last_call = None

    def allocate_kept(self) -> None:
        require_not_capturing("The first use of is_first_microbatch")
        with bookkeeping():
            row, col = (
                self.index.new_empty(rows, L.round_up(cols), dtype=E4M3.dtype)
                for rows, cols in (self.shape, self.shape[::-1])
            )
            self.kept = KeptWeight(*map(static_address, (row, col, self.index.new_zeros(4, dtype=torch.float32))))
        if not _keeping:
            _step_hooks[:] = _step_hooks or [register_optimizer_step_post_hook(lambda *_: drop_kept(_keeping))]
        _keeping.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"kept": None, "last_call": None}


_keeping: weakref.WeakSet[Group] = weakref.WeakSet()
_step_hooks: list[object] = []


def drop_kept(groups: Iterable[Group]) -> None:
    """Marks kept weights stale on the device, so that a captured optimizer step does so on replay too."""
    with bookkeeping():
        if scales := [group.kept.info[L.INFO_SCALE : L.INFO_SCALE + 1] for group in groups if group.kept]:
            torch._foreach_zero_(scales)


class Store:
    live: ClassVar[weakref.WeakSet[Store]] = weakref.WeakSet()

    def __init__(self, layout: list[tuple[str, int, int]]) -> None:
        self.layout = layout  # each layer's name and weight shape
        self.banks: list[Bank] = []
        self.groups: list[Group] = []
        self.recipe: DelayedScaling | None = None  # of the last update
        self.ran_in_foreign_function = False
        self.from_convert = False
        Store.live.add(self)

    def bank_on(self, device: torch.device) -> Bank:
        for bank in self.banks:
            if bank.device == device:
                return bank
        self.banks.append(Bank(len(self.layout), device))
        return self.banks[-1]

    def new_group(self, layers: tuple[int, ...], shape: tuple[int, int], device: torch.device) -> Group:
        self.groups.append(Group(layers, shape, device))
        return self.groups[-1]

    def __getstate__(self) -> dict[str, Any]:
        # A recipe's callables need not pickle.
        return self.__dict__ | {"recipe": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        Store.live.add(self)


class Site:
    """Where one layer's state lies, and how the layer was converted."""

    def __init__(self, store: Store, row: int, shape: tuple[int, int], device: torch.device) -> None:
        self.store, self.row, self.bank = store, row, store.bank_on(home(device))
        self.bank.residents += 1
        self.own = store.new_group((row,), shape, self.bank.device)
        self.stack: Group | None = None
        self.position = 0  # within the stack
        self.recompute = False  # rebuild FP8 operands in backward, where that saves memory
        self.scheme: Scheme | None = None  # overrides the block's recipe

    def join(self, stack: Group, position: int) -> None:
        self.stack, self.position = stack, position
        self.own.kind = f"part of {stack.kind}"  # it runs alone only where the stack cannot

    def take_state(self, bank: Bank, row: int) -> None:
        self.bank.forward.copy_row(self.row, bank.forward, row)
        self.bank.backward.copy_row(self.row, bank.backward, row)

    def groups(self) -> list[Group]:
        return [self.own] if self.stack is None else [self.own, self.stack]

    def require_can_follow(self, device: torch.device) -> None:
        if home(device) != self.bank.device and self.bank.forward.is_sized:
            require_movable(f"Moving a layer from {self.bank.device} to {device}")

    def follow(self, device: torch.device) -> None:
        old, device = self.bank, home(device)
        if device == old.device:
            return
        self.require_can_follow(device)
        self.bank = self.store.bank_on(device)
        self.take_state(old, self.row)
        self.bank.residents += 1
        old.residents -= 1
        if not old.residents:
            self.store.banks.remove(old)
        for group in self.groups():
            group.move(device)
