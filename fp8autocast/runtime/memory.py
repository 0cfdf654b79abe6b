"""Predicts a training pass's GPU memory from the passes before it: which activations fit, and whether graphs do.

    in use now + still to come + held by forward + used outside the module + temporaries of backward <= the limit

Every term is an upper bound that was measured, and nothing resets the allocator's statistics, which are the user's.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..process import process
from ..scaling.weight_cache import watch_optimizers
from .checkpointing import replaced_locals

USABLE = 0.9  # of the GPU's memory; the rest is for fragmentation
PLENTY = 32  # times an FP8 weight; encoding or merging one takes several float32 copies of it
BACKWARD_LAYERS = 3  # a recomputed layer and its gradients take at most so many layers' activations
BACKWARD_SHARE = 0.15  # the same for a module without checkpoints, as a share of all that it holds


class Usage(NamedTuple):
    allocated: int
    peak: int
    ever: int  # the sum of all allocations so far


def usage(device: torch.device) -> Usage | None:
    """None where the allocator keeps no statistics, as on the CPU."""
    if device.type != "cuda":
        return None
    found = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    return Usage(found["current"], found["peak"], found["allocated"]) if found["allocated"] else None


def capacity(device: torch.device) -> float:
    """What this process could hold, beside other processes and under its own cap."""
    free, total = torch.cuda.mem_get_info(device)
    return min(free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))


def allocated_bytes(device: torch.device) -> int:
    return found.allocated if (found := usage(device)) else 0


def free_bytes(device: torch.device) -> float:
    """Without limit where the allocator keeps no statistics."""
    return math.inf if (found := usage(device)) is None else USABLE * capacity(device) - found.allocated


def set_aside(*tensors: Any) -> list[Any]:
    """Moves them to the host, unless their GPU has plenty of room."""
    sizes = [tensor.nbytes for tensor in tensors if tensor is not None]
    has_room = free_bytes(tensors[0].device) > PLENTY * sum(sizes)
    return [tensor if tensor is None or has_room else tensor.cpu() for tensor in tensors]


class Bound:
    """For bytes that grow at most in proportion to a size, and never shrink with it."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, int]] = {}  # the latest of each power of two

    def note(self, size: int, used: int) -> None:
        self._seen[size.bit_length()] = max(size, 1), max(used, 0)

    def __call__(self, size: int, unknown: float = math.inf) -> float:
        return min((used * max(size / seen, 1) for seen, used in self._seen.values()), default=unknown)


class Size(NamedTuple):
    inside: int  # what the module computes, such as its packed tokens
    outside: int  # what its caller gets, such as the padded ones


class MemoryBudget:
    def __init__(self, device: torch.device) -> None:
        watch_optimizers()
        self.device, self._first_step = device, process.optimizer_steps
        self.checkpoints = 0  # in the latest pass
        self._held, self._layer, self._outside = Bound(), Bound(), Bound()

    def _allocated(self) -> int:
        return allocated_bytes(self.device)

    @contextlib.contextmanager
    def measuring(self, size: Size, keep: int, copies: bool = False) -> Iterator[None]:
        """Around a forward pass. Its first `keep` checkpoints save their activations, and are not recomputed.

        With `copies`, layers keep their FP8 operands for backward, however large the model is.
        """
        start, kept, count = self._allocated(), list[int](), 0

        @contextlib.contextmanager
        def keeping() -> Iterator[None]:
            before = self._allocated()
            yield
            kept.append(self._allocated() - before)

        def on_checkpoint() -> contextlib.AbstractContextManager[None] | None:
            nonlocal count
            count += 1
            return keeping() if count <= keep else None

        with replaced_locals(keep_activations=on_checkpoint, keeps_copies=copies):
            yield
        self.checkpoints = count
        self._held.note(size.inside, self._allocated() - start - sum(kept))
        if kept:
            self._layer.note(size.inside, max(kept))

    def watch_caller(self, outputs: Sequence[Tensor], size: Size) -> None:
        """Measures what the head and the loss take, between the module's forward and its backward."""
        before = usage(self.device)
        trained = [output for output in outputs if output.requires_grad and not output.is_leaf]

        def on_backward(_: object) -> None:
            if before is not None and (now := usage(self.device)) is not None:
                # The peak may be an older one, and the sum counts memory that was reused. Both are upper bounds.
                self._outside.note(size.outside, min(now.peak - before.allocated, now.ever - before.ever))

        if before is not None and trained:
            trained[0].register_hook(on_backward)

    def room(self, size: Size, weights: Sequence[Tensor], buffered: int, unknown: float) -> float:
        """For the module's own passes. `buffered` bytes of gradients exist already; `unknown` stands in for a caller
        that has not been measured."""
        sizes = [(weight.to_local() if hasattr(weight, "to_local") else weight).nbytes for weight in weights]
        missing = sum(nbytes for nbytes, weight in zip(sizes, weights, strict=True) if weight.grad is None)
        optimizer_state = 2 * sum(sizes) if process.optimizer_steps == self._first_step else 0
        # An optimizer's step takes temporaries of the weights' size, but never while the loss has its own.
        to_come = max(missing - buffered, 0) + optimizer_state + max(self._outside(size.outside, unknown), sum(sizes))
        return USABLE * capacity(self.device) - self._allocated() - to_come

    def need(self, size: Size, keep: int) -> float:
        held, layer = self._held(size.inside), self._layer(size.inside, 0.0)
        return held + keep * layer + max(BACKWARD_LAYERS * layer, BACKWARD_SHARE * held)

    def checkpoints_that_fit(self, size: Size, room: float) -> int:
        """One at first, to learn its size: that is less than the same layer needs in high precision's backward."""
        if math.isinf(layer := self._layer(size.inside)):
            return 1
        return int(min(max((room - self.need(size, 0)) / max(layer, 1), 0), self.checkpoints))

    def leaves_room_for_peak(self, held: int) -> bool:
        """Whether all that has run so far would also have fitted beside so many more bytes."""
        return (found := usage(self.device)) is None or found.peak + held <= USABLE * capacity(self.device)
