"""The graphs of training calls: both passes, within the memory that is free."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from ..runtime.memory import MemoryBudget, Size
from . import replay
from .cache import NO_ROOM, GraphCache
from .call import Call
from .capturable import NotCapturable
from .capture import Capturer, Graph

AMPLE = 2  # times the memory that a graph needs with FP8 copies of all weights, before it keeps them
# Graphs are planned for this share of the least room that so many calls have had, so that they seldom have to go.
FILL, ROOMS = 0.85, 256
Fitting = Callable[[Size, float], int]  # how many checkpoints can keep their activations in so much room


class TrainingGraphs(GraphCache):
    def __init__(self, budget: MemoryBudget) -> None:
        super().__init__()
        self.budget = budget
        self._unused: dict[Hashable, frozenset[int]] = {}  # outputs that got no gradient, by the arguments' constants
        self._rooms: deque[float] = deque(maxlen=ROOMS)

    def release(self) -> None:
        super().release()
        self._first_call: tuple[Call, Size] | None = None

    @property
    def pool_bytes(self) -> int:
        return 0 if self._capturer is None else self._capturer.pool.size

    @property
    def gradient_bytes(self) -> int:
        buffers = {} if self._capturer is None else self._capturer.grads.buffers
        return sum(buffer.nbytes for weight, buffer in buffers.items() if weight.grad is None)

    def graph_for(self, module: nn.Module, call: Call, size: Size, bucketed: bool, room: float, keep: Fitting) -> Graph:
        """Raises NotCapturable if the call has to run eagerly.

        A call is captured once its signature recurs; or once its kind does, if its sizes are `bucketed`.
        """
        signature, kind = call.signature, call.kind if bucketed else call.signature
        self._require_capturable(kind)
        if self._capturer is not None and self._capturer.pending() is not None:
            raise NotCapturable("an earlier call's backward pass is still to come", passing=True)
        if self._is_new(kind):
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
            self._drop_all()
        if self.budget.need(size, wanted) > room:
            raise NotCapturable(NO_ROOM, passing=math.isinf(room))  # the loss's share is known after a backward pass
        with self._capturing(kind):
            graph, earlier = self._capture(module, call, size, wanted, planned, kind), self._first_call
            self._first_call = None
            # The first call's size too, so that one epoch captures all of them.
            if earlier and earlier[0].kind == kind and earlier[0].signature not in self.graphs:
                kept = keep(earlier[1], planned)
                if self.budget.need(earlier[1], kept) <= planned:
                    self._capture(module, *earlier, kept, planned, kind)
        if self.pool_bytes > room:
            self._drop_all()
            raise NotCapturable(NO_ROOM)
        return graph

    def _capture(self, module: nn.Module, call: Call, size: Size, keep: int, room: float, kind: Hashable) -> Graph:
        capturer = self._capturer = self._capturer or Capturer(self.budget.device)
        # Casting the weights again in backward costs a short batch a few percent of its time.
        copies = AMPLE * (self.budget.need(size, keep) + sum(map(torch.numel, module.parameters()))) <= room
        around = functools.partial(self.budget.measuring, size, keep, copies)
        how = module, call, self._unused.get(call.kind, frozenset()), around
        if kind not in self._checked:
            capturer.warm_up(*how)
        capturer.pool.reserve(int(self.budget.need(size, keep)), room)
        graph = self._add(module, call.signature, kind, functools.partial(capturer.capture, *how))
        graph.kept = keep
        return graph

    def replay(self, module: nn.Module, call: Call, graph: Graph) -> Any:
        state, capturer, kind = self.state, self._capturer, call.kind

        def on_other_outputs(unused: frozenset[int]) -> None:
            self._unused[kind] = unused
            self._drop_all()

        self.replays += 1
        is_unchanged = functools.partial(state.still_describes, module)  # type: ignore[union-attr]
        return replay.run(replay.Replay(module, call, graph, capturer, is_unchanged, on_other_outputs), call.tensors)  # type: ignore[arg-type]
