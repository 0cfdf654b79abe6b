"""Each thread's stack of open blocks, and FP8State, which shows it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .process import process
from .quantizers.base import LinearQuantizers
from .recipe import DelayedScaling, Recipe
from .scaling.tables import DeviceScales
from .scaling.update import PendingUpdate
from .scaling.weight_cache import WeightCache

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

DEFAULT_RECIPE = DelayedScaling()


@dataclass(eq=False)
class AutocastFrame:
    """One `with fp8_autocast(...)`. Compiled code guards on the fields that it reads, so those do not vary by step."""

    recipe: Recipe
    quantizers: LinearQuantizers
    enabled: bool = False
    calibrating: bool = False
    recording: bool = False
    group: ProcessGroup | None = None
    first_microbatch: bool | Tensor | None = None
    caches_weights: bool = False
    refreshed: set[WeightCache] = field(default_factory=set)  # under this value of `first_microbatch`
    depth: int = 0
    update: PendingUpdate | None = None  # shared with the frames around it
    outer: AutocastFrame | None = None
    thread: dict[str, Any] = field(default_factory=dict)  # the fields of `local` on the thread that entered
    earlier_amaxes: dict[DeviceScales, Tensor] = field(default_factory=dict)  # to go back to after an exception
    closed: bool = False

    def close(self) -> None:
        """A frame that is closed out of order stays on its thread's stack until those above it are closed too."""
        self.closed = True
        while self.thread["frame"].closed:
            self.thread["frame"] = self.thread["frame"].outer
        process.forget_compiled_inputs()


OUTSIDE = AutocastFrame(DEFAULT_RECIPE, DEFAULT_RECIPE.quantizers)


class _Local(threading.local):
    # Not a ContextVar, whose `get` would break a compiled graph.
    def __init__(self) -> None:
        self.frame = OUTSIDE
        # For runtime/checkpointing.py. A checkpoint lists the updates of the blocks that its first pass opens.
        self.first_passes: tuple[list[PendingUpdate], ...] = ()
        self.recomputing: Iterator[PendingUpdate] | None = None
        self.checkpointed = False  # in either pass, so that one compiled graph serves both
        self.grad_under_checkpoint = False  # a reentrant first pass turns gradients off, but counts as on
        self.keep_activations: Callable[[], AbstractContextManager[None] | None] | None = None  # see memory.py
        self.keeps_copies = False  # there is room for FP8 copies that backward would otherwise cast again
        self.on_capture_stream = False  # both passes run on this thread, on stand-ins; see graphs/capture.py
        # Within `generate`: the weights that it has cast, and its replayed steps. See runner/generation.py.
        self.generation: Any = None
        self.decoding: Any = None
        self.labels: Any = None  # of the language model whose decoder is about to run
        # What a language model tells its head; see fusions/loss.py.
        self.deferring_head = False
        self.logit_reads: Any = None
        self.given_labels: Callable[[], Any] | None = None  # a CPU copy of all the labels that the loss can get


local = _Local()


def gradients_on() -> bool:
    return torch.is_grad_enabled() or local.grad_under_checkpoint


class FP8State:
    """A view of the calling thread's open blocks, and of the process-wide CUDA graph switch."""

    @staticmethod
    def is_fp8_enabled() -> bool:
        return local.frame.enabled

    @staticmethod
    def is_fp8_calibration() -> bool:
        return local.frame.calibrating

    @staticmethod
    def get_fp8_recipe() -> Recipe:
        """The innermost block's recipe; outside any block, the default."""
        return local.frame.recipe

    @staticmethod
    def get_fp8_group() -> ProcessGroup | None:
        return local.frame.group

    @property
    def depth(self) -> int:
        return local.frame.depth

    @staticmethod
    def get_autocast_id() -> int:
        """How many outermost blocks this process has opened."""
        return process.blocks_opened

    @staticmethod
    def enable_cudagraph() -> None:
        """Pins all scaling state to its addresses: loading copies in place, and whatever would move it raises."""
        process.pinned = True

    @staticmethod
    def disable_cudagraph() -> None:
        """Lets state move again. Graphs captured before may then be stale."""
        process.pinned = False

    @staticmethod
    def is_cudagraph_enabled() -> bool:
        return process.pinned


_STATE = FP8State()


def get_global_fp8_state() -> FP8State:
    return _STATE
