"""A module's graphs: when one is captured, replayed, passed by or dropped."""

from __future__ import annotations

import functools
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import nn

from ..hardware import is_capturing
from ..runtime.memory import MemoryBudget, Size
from ..torch_private import has_dispatch_modes, has_saved_tensor_hooks, in_transform
from . import replay
from .call import Call
from .capturable import NotCapturable
from .capture import Capturer, Graph
from .module_state import ModuleState

NO_ROOM = "there is too little free memory to set aside for graphs"
AMPLE = 2  # times the memory that a graph needs with FP8 copies of all weights, before it keeps them
# Graphs are planned for this share of the least room that so many calls have had, so that they seldom have to go.
FILL, ROOMS = 0.85, 256
MAX_GRAPHS = 96
MAX_SIGNATURES = 4096  # that have been seen without being captured
# Dropping graphs is allowed so many times, and once more for each so many replays. Beyond that, calls wait.
FREE_DROPS, REPLAYS_PER_DROP, LONGEST_WAIT = 8, 50, 1024
Fitting = Callable[[Size, float], int]  # how many checkpoints can keep their activations in so much room


def why_no_replay_now() -> str | None:
    """What is under way that would miss the ops of a replay."""
    if is_capturing():
        return "it runs inside another CUDA graph's capture"
    if has_dispatch_modes() or has_saved_tensor_hooks() or in_transform() or torch.is_anomaly_enabled():
        return "a dispatch mode, a transform, anomaly detection or a hook on saved tensors is active"
    return None


class GraphCache:
    def __init__(self, budget: MemoryBudget) -> None:
        self.budget = budget
        self.state: ModuleState | None = None
        self.captures = self.replays = self._drops = self._wait = 0
        self._unused: dict[Hashable, frozenset[int]] = {}  # outputs that got no gradient, by the arguments' constants
        self._rooms: deque[float] = deque(maxlen=ROOMS)
        self._forget()

    def _forget(self) -> None:
        self.release()
        self._seen: set[Hashable] = set()
        self._refused: dict[Hashable, str] = {}

    def release(self) -> None:
        """Frees the graphs, their pool and their gradient buffers, once any backward pass that is due has run."""
        self.graphs: OrderedDict[Hashable, Graph] = OrderedDict()
        self._capturer: Capturer | None = None
        self._checked: set[Hashable] = set()
        self._first_call: tuple[Call, Size] | None = None

    @property
    def pool_bytes(self) -> int:
        return 0 if self._capturer is None else self._capturer.pool.size

    @property
    def gradient_bytes(self) -> int:
        buffers = {} if self._capturer is None else self._capturer.grads.buffers
        return sum(buffer.nbytes for weight, buffer in buffers.items() if weight.grad is None)

    def _note_drop(self) -> None:
        self._drops += 1
        if (excess := self._drops - FREE_DROPS - self.replays // REPLAYS_PER_DROP) > 0:
            self._wait = min(2**excess, LONGEST_WAIT)

    def follow(self, module: nn.Module, ignored: Collection[nn.Module]) -> bool:
        """Drops the graphs if the module has changed. Returns whether it is known to be as at the last call."""
        if self._wait:
            self._wait, self.state = self._wait - 1, None
            return False
        if self.state is not None and self.state.is_untouched():
            return True
        before, self.state = self.state, ModuleState(module, self.budget.device, ignored)
        if before == self.state:
            return True
        self._forget()
        self._note_drop()
        return False

    def graph_for(self, module: nn.Module, call: Call, size: Size, bucketed: bool, room: float, keep: Fitting) -> Graph:
        """Raises NotCapturable if the call has to run eagerly.

        A first call always does, so that a side effect shows as a changed module. Later ones are captured once their
        signature recurs, or at once if their sizes are `bucketed`, and so are sure to.
        """
        signature, kind = call.signature, call.kind if bucketed else call.signature
        if self._wait or self.state is None:
            raise NotCapturable("the model, its outputs in use or the free memory change too often")
        if kind in self._refused:
            raise NotCapturable(self._refused[kind])
        if self._capturer is not None and self._capturer.pending() is not None:
            raise NotCapturable("an earlier call's backward pass is still to come", passing=True)
        if kind not in self._seen:
            self._seen = self._seen | {kind} if len(self._seen) < MAX_SIGNATURES else {kind}
            self._first_call = (call.detached(), size) if bucketed else None
            raise NotCapturable("no call has recurred yet with the same shapes and an unchanged model", passing=True)
        if self.budget.need(size, 0) <= room:
            self._rooms.append(room)
        planned = FILL * min(self._rooms, default=room)
        graph, wanted = self.graphs.get(signature), keep(size, min(planned, room))
        # Free memory moves a little from call to call, which is no reason to capture again.
        if graph is not None and wanted - graph.kept <= self.budget.checkpoints // 8 and self.pool_bytes <= room:
            self.graphs.move_to_end(signature)
            return graph
        if self.pool_bytes > room:
            self.release()
            self._note_drop()
        if self.budget.need(size, wanted) > room:
            raise NotCapturable(NO_ROOM, passing=math.isinf(room))  # the loss's share is known after a backward pass
        passing = False
        try:
            graph, earlier = self._capture(module, call, size, wanted, planned, kind), self._first_call
            self._first_call = None
            # The first call's size too, so that one epoch captures all of them.
            if earlier and earlier[0].kind == kind and earlier[0].signature not in self.graphs:
                kept = keep(earlier[1], planned)
                if self.budget.need(earlier[1], kept) <= planned:
                    self._capture(module, *earlier, kept, planned, kind)
            if self.pool_bytes <= room:
                return graph
            reason = NO_ROOM
        except torch.OutOfMemoryError:
            reason = NO_ROOM
        except NotCapturable as refusal:
            reason = self._refused[kind] = str(refusal)
            passing = refusal.passing
        except RuntimeError as error:  # if it is the model's own, the eager call raises it again
            reason = self._refused[kind] = f"capturing it failed: {str(error).splitlines()[0]}"
        self.release()
        self._note_drop()
        raise NotCapturable(reason, passing)

    def _capture(self, module: nn.Module, call: Call, size: Size, keep: int, room: float, kind: Hashable) -> Graph:
        capturer = self._capturer = self._capturer or Capturer(self.budget.device)
        # Casting the weights again in backward costs a short batch a few percent of its time.
        copies = AMPLE * (self.budget.need(size, keep) + sum(map(torch.numel, module.parameters()))) <= room
        around = functools.partial(self.budget.measuring, size, keep, copies)
        how = module, call, self._unused.get(call.kind, frozenset()), around
        if kind not in self._checked:
            capturer.warm_up(*how)
        capturer.pool.reserve(int(self.budget.need(size, keep)), room)
        if kind not in self._checked:
            capturer.capture(*how, checked=True)
            if self.state is None or not self.state.still_describes(module):
                raise NotCapturable("its forward changes the model's attributes", passing=True)  # or a lazy import did
            self._checked.add(kind)
        graph = self.graphs[call.signature] = capturer.capture(*how, checked=False)
        graph.kept, self.captures = keep, self.captures + 1
        if len(self.graphs) > MAX_GRAPHS:
            self.graphs.popitem(last=False)
            self._note_drop()
        return graph

    def replay(self, module: nn.Module, call: Call, graph: Graph) -> Any:
        state, capturer, kind = self.state, self._capturer, call.kind

        def on_other_outputs(unused: frozenset[int]) -> None:
            self._unused[kind] = unused
            self.release()
            self._note_drop()

        self.replays += 1
        is_unchanged = functools.partial(state.still_describes, module)  # type: ignore[union-attr]
        return replay.run(replay.Replay(module, call, graph, capturer, is_unchanged, on_other_outputs), call.tensors)  # type: ignore[arg-type]
