"""What one outermost block has seen, and the update at its exit."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..hardware import is_capturing
from ..kernels import layout as L
from ..recipe import DelayedScaling
from ..torch_private import bookkeeping, version
from . import reduction
from .storage import Bank, Group, KeptWeight, Pinning, Store
from .update import update_bank

# A captured snapshot reads its table on every replay, even once that table's model is gone.
_read_by_graphs: dict[int, Tensor] = {}


class Use:
    """How a block used one bank: the recipes, each with its layers, and the process group."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.recipes: list[tuple[DelayedScaling, set[int]]] = []
        self.group: Any = None
        self.calibrating = False

    def add(self, recipe: DelayedScaling, layers: tuple[int, ...]) -> None:
        for known, rows in self.recipes:
            if known is recipe or known == recipe:
                return rows.update(layers)
        self.recipes.append((recipe, set(layers)))


class Block:
    def __init__(self, recording: bool) -> None:
        self.recording = recording
        self.expected_fp8 = self.saw_fp8 = False
        self.uses: dict[Bank, Use] = {}
        self.groups: dict[Any, DelayedScaling] = {}  # of the recording levels in order of entry, with their recipes
        # What recomputation needs once the scales have moved on.
        self.frozen: dict[Bank, Tensor] = {}
        self.kept: dict[Group, KeptWeight] = {}
        # For compiled code: each bank's store, and the witnesses' versions when last seen.
        self.watched: dict[Bank, tuple[Store, int, int]] = {}

    def use(self, store: Store, bank: Bank, recipe: DelayedScaling, layers: tuple[int, ...]) -> Use:
        use = self.uses.get(bank)
        if use is None:
            bank.forward.resize(recipe.amax_history_len)
            bank.backward.resize(recipe.amax_history_len)
            use = self.uses[bank] = Use(store)
        use.add(recipe, layers)
        return use

    def freeze(self, bank: Bank) -> Tensor:
        if bank not in self.frozen:
            self.frozen[bank] = bank.forward.snapshot()
        return self.frozen[bank]

    def watch_all(self) -> None:
        """Prepares every live bank for compiled code, which cannot tell us beforehand that it will run."""
        capturing = is_capturing()
        for store in list(Store.live):
            for bank in store.banks:
                if bank not in self.watched:
                    if capturing:
                        _read_by_graphs[id(bank.forward.slots)] = bank.forward.slots
                    bank.traced.scales = bank.traced.discard  # lets go of the last snapshot
                    bank.traced.scales = self.freeze(bank)
                    self.watched[bank] = store, version(bank.traced.recorded), version(bank.traced.ran)

    def compiled_since_last_asked(self) -> list[tuple[Store, Bank]]:
        """The banks that compiled code has recorded into."""
        recorded = []
        for bank, seen in self.watched.items():
            now = seen[0], version(bank.traced.recorded), version(bank.traced.ran)
            self.saw_fp8 |= now != seen
            if now[1] != seen[1]:
                recorded.append((seen[0], bank))
            self.watched[bank] = now
        return recorded

    def forward_amaxes(self) -> dict[Bank, Tensor]:
        with bookkeeping():
            return {bank: bank.forward.slots[..., L.AMAX].clone() for bank in self.uses}

    def discard_forward_amaxes(self, earlier: dict[Bank, Tensor]) -> None:
        with bookkeeping():
            for bank in self.uses:
                bank.forward.slots[..., L.AMAX] = earlier.get(bank, 0.0)
                bank.forward.history[..., 0] = 0.0

    def update(self) -> None:
        Pinning.on |= is_capturing()
        with bookkeeping():
            for group, recipe in self.groups.items():
                stores = dict.fromkeys(use.store for use in self.uses.values() if use.group is group)
                reduction.bind(list(stores), group)
                for store in reduction.reduce_bound(group):
                    for bank in store.banks:
                        if bank not in self.uses:
                            self.use(store, bank, store.recipe or recipe, ())
            for bank, use in self.uses.items():
                update_bank(bank, use.recipes, use.calibrating)
                use.store.recipe = use.recipes[0][0]
