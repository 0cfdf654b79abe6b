"""The stack of open blocks, one per thread, and how it is carried into recomputation and compiled code."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from .kernels import layout as L
from .recipe import DelayedScaling, Recipe, Scheme
from .scaling.block import Block
from .scaling.storage import Bank, Group, Pinning, Store
from .torch_private import run_while_tracing, watch_checkpoints


@dataclass
class Level:
    """One `with fp8_autocast(...)`. Compiled code guards on the plain fields, so none of them varies by step."""

    recipe: Recipe
    scheme: Scheme
    updating: DelayedScaling  # the recipe's own, or the default while calibrating under a stateless recipe
    enabled: bool = False
    calibrating: bool = False
    recording: bool = False
    group: Any = None
    first_microbatch: bool | Tensor | None = None
    keeps_weights: bool = False
    depth: int = 0
    block: Block | None = None

    def __post_init__(self) -> None:
        self.plain_training = self.enabled and self.recording and not (self.calibrating or self.keeps_weights)

    def note_use(self, block: Block, store: Store, bank: Bank, layers: tuple[int, ...]) -> None:
        use = block.use(store, bank, self.updating, layers)
        use.calibrating |= self.calibrating
        if self.group is not None and self.updating.reduce_amax:
            use.group = self.group

    def refresh_flag(self, bank: Bank) -> Tensor:
        first = self.first_microbatch
        if local.replay is not None:
            return bank.traced.flags[0]
        return first.to(bank.device) if isinstance(first, Tensor) else bank.traced.flags[bool(first)]


_DEFAULT = DelayedScaling()
OUTSIDE = Level(_DEFAULT, _DEFAULT.scheme, _DEFAULT)


class _Local(threading.local):
    # Not a ContextVar, whose `get` would break a compiled graph.
    def __init__(self) -> None:
        self.level = OUTSIDE
        self.regions: tuple[Region, ...] = ()  # checkpoints whose first pass is under way
        self.replay: Iterator[Block] | None = None  # during recomputation, the blocks that the first pass opened
        self.grad_under_checkpoint = False  # a reentrant first pass turns gradients off, but counts as on
        self.scope = object()  # new for each pass of each checkpoint


local = _Local()


class _Process:
    blocks_opened = 0
    has_compiled = False
    kept_kinds: ClassVar[set[str]] = set()  # of the groups whose kept weights some compiled code takes as inputs


def gradients_on() -> bool:
    return torch.is_grad_enabled() or local.grad_under_checkpoint


def count_block() -> None:
    _Process.blocks_opened += 1


def settle_compiled() -> None:
    """Books what compiled code has recorded under the present level. Call before the level changes."""
    level = local.level
    if level.block is not None and local.replay is None:
        for store, bank in level.block.compiled_since_last_asked():
            if level.recording:  # otherwise it was another thread's
                level.note_use(level.block, store, bank, ())


def expose_to_compiled() -> None:
    """Points compiled code's inputs at the present level. Call after the level changes."""
    level = local.level
    block = level.block
    if not _Process.has_compiled or block is None or not (level.enabled or level.calibrating):
        return
    if local.replay is None:
        block.watch_all()
    for bank, scales in block.frozen.items():
        traced = bank.traced
        traced.scales, traced.sink = scales, traced.live if local.replay is None else traced.discard
        if level.keeps_weights:
            traced.refresh = level.refresh_flag(bank)
    if level.keeps_weights and level.scheme.weight.granularity == L.TENSOR:
        for store, _, _ in block.watched.values():
            for group in store.groups:
                if group.kept is None and is_kept_for_compiled(group):
                    group.allocate_kept()


@run_while_tracing
def note_compiling() -> bool:
    """From the first trace on, every block prepares for compiled code. Programs that never compile never pay."""
    _Process.has_compiled = True
    expose_to_compiled()
    return True


@run_while_tracing
def note_keeping(kind: str) -> bool:
    """Compiled code cannot allocate kept weights, so from now on blocks do, for every group that it may serve."""
    if kind not in _Process.kept_kinds:
        _Process.kept_kinds.add(kind)
        expose_to_compiled()
    return True


def is_kept_for_compiled(group: Group) -> bool:
    return group.kind in _Process.kept_kinds


@contextlib.contextmanager
def _replaced(**fields: Any) -> Iterator[None]:
    before = {name: getattr(local, name) for name in fields}
    local.__dict__.update(fields)
    try:
        yield
    finally:
        local.__dict__.update(before)


class Region:
    """One call of torch.utils.checkpoint: the level it began under, and the blocks it opened."""

    def __init__(self) -> None:
        self.level, self.gradients = local.level, gradients_on()
        self.blocks: list[Block] = []

    def first_pass(self) -> contextlib.AbstractContextManager[None]:
        return _replaced(regions=(*local.regions, self), grad_under_checkpoint=self.gradients, scope=object())

    @contextlib.contextmanager
    def recomputation(self) -> Iterator[None]:
        settle_compiled()
        fields = {"level": self.level, "regions": (), "replay": iter(self.blocks), "scope": object()}
        try:
            with _replaced(**fields, grad_under_checkpoint=self.gradients):
                expose_to_compiled()
                yield
        finally:
            expose_to_compiled()


class FP8State:
    """A view of the calling thread's open blocks, and of the process-wide CUDA graph switch."""

    @staticmethod
    def is_fp8_enabled() -> bool:
        return local.level.enabled

    @staticmethod
    def is_fp8_calibration() -> bool:
        return local.level.calibrating

    @staticmethod
    def get_fp8_recipe() -> Recipe:
        """The innermost block's recipe; outside any block, the default."""
        return local.level.recipe

    @staticmethod
    def get_fp8_group() -> Any:
        return local.level.group

    @property
    def depth(self) -> int:
        return local.level.depth

    @staticmethod
    def get_autocast_id() -> int:
        """How many outermost blocks this process has opened."""
        return _Process.blocks_opened

    @staticmethod
    def enable_cudagraph() -> None:
        """Pins all scaling state to its addresses: loading copies in place, and whatever would move it raises."""
        Pinning.on = True

    @staticmethod
    def disable_cudagraph() -> None:
        """Lets state move again. Graphs captured before may then be stale."""
        Pinning.on = False

    @staticmethod
    def is_cudagraph_enabled() -> bool:
        return Pinning.on


_STATE = FP8State()
watch_checkpoints(Region)


def get_global_fp8_state() -> FP8State:
    return _STATE
