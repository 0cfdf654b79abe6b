"""A replayed call, as one node in the caller's autograd graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import StateError
from ..frames import local
from ..functional.autograd import refuse_double_backward
from ..nn.layer_state import cached_weight_access
from ..runtime.checkpointing import CheckpointCall
from ..runtime.usage import note_recording, note_rounding, note_run
from ..torch_private import backward_retains_graph, inputs_awaited, node_has_hooks, only_accumulates
from .call import Call, autocast_state, split
from .capture import Capturer, Graph, restoring
from .gradients import stand_ins


def _tell_block(graph: Graph, capturer: Capturer) -> None:
    """All that the layers would have told the open block."""
    frame, notes = local.frame, graph.update
    update: Any = frame.update
    update.expected_fp8 = False
    for model, with_gradients in notes.ran.items():
        note_run(model, with_gradients)
        for tables in model.devices:
            update.snapshot(tables)  # in case backward has to recompute the call
    for tables, recorded in notes.recorded.items():
        for recipe, rows in recorded.recipes:
            note_recording(update, recorded.model, tables, rows, recipe)
    for scales, dtype in notes.rounded.items():
        note_rounding(scales, dtype)
    for cast, *_ in notes.cached:
        cached_weight_access(cast)
    if notes.cached:
        first: Any = frame.first_microbatch
        capturer.refresh.copy_(first) if isinstance(first, Tensor) else capturer.refresh.fill_(first)


class Replay:
    """One forward pass, whose activations lie in the pool until its backward pass has run."""

    def __init__(
        self,
        module: nn.Module,
        call: Call,
        graph: Graph,
        capturer: Capturer,
        is_unchanged: Callable[[], bool],
        on_other_outputs: Callable[[frozenset[int]], None],
    ) -> None:
        self.module, self.call, self.graph, self.capturer = module, call._replace(tensors=[]), graph, capturer
        self.is_unchanged, self.on_other_outputs, self.input_count = is_unchanged, on_other_outputs, len(call.tensors)
        self.random_state, self.autocast = capturer.pool.random_state(), autocast_state(capturer.device)
        self.first_pass = CheckpointCall()

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        _tell_block(self.graph, self.capturer)
        outputs = self.graph.replay_forward(inputs)
        self.capturer.pending = weakref.ref(self)
        return outputs

    def backward(self, ctx: Any, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        graph, capturer = self.graph, self.capturer
        unused = frozenset(at for at, trains in enumerate(graph.differentiable) if trains and output_grads[at] is None)
        is_first = capturer.pending() is self
        if is_first:
            capturer.pending = lambda: None
        if unused != graph.unused:
            self.on_other_outputs(unused)
        state = capturer.pool.random_state()
        capturer.pool.set_random_state(self.random_state)  # recomputed dropout draws forward's masks again
        try:
            if is_first and unused == graph.unused:
                return self._replayed_grads(ctx, output_grads)
            return self._recomputed_grads(saved[: self.input_count], output_grads)
        finally:
            capturer.pool.set_random_state(state)

    def _replayed_grads(self, ctx: Any, output_grads: Sequence[Any]) -> list[Tensor | None]:
        graph = self.graph
        for at in graph.used():
            graph.outputs[at].copy_(output_grads[at])
        is_plain = inputs_awaited(ctx) is None and not node_has_hooks(ctx, before=False)
        nodes = [node for node, _ in ctx.next_functions[self.input_count :]]
        may_add = [
            is_plain and weight.grad is not None and only_accumulates(weight, node)
            for weight, node in zip(graph.weights, nodes, strict=True)
        ]
        weight_grads = self.capturer.grads.around(graph.backward.replay, graph.weights, may_add)
        input_grads = [
            graph.input_grads[at].clone() if at in graph.input_grads else None for at in range(self.input_count)
        ]
        return [*input_grads, *weight_grads]

    def _recomputed_grads(self, saved: Sequence[Tensor], output_grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """For a backward pass that the graph cannot serve, such as a second one: the call is run again, eagerly."""
        if not self.is_unchanged():
            raise StateError(
                "The model changed between a forward pass that ran as a CUDA graph and a backward pass that has to "
                "recompute it. Run backward first, or pass cuda_graphs=False."
            )
        inputs = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in saved]
        device = self.capturer.device
        with restoring(list(self.module.buffers())), stand_ins(self.module) as leaves:
            autocast = torch.autocast(device.type, self.autocast, self.autocast is not None, cache_enabled=False)
            with torch.enable_grad(), autocast, self.first_pass.recomputation():
                _, outputs = split(self.call.run(inputs), device, "returns")
            pairs = [pair for pair in zip(outputs, output_grads, strict=True) if pair[1] is not None]
            torch.autograd.backward([output for output, _ in pairs], [grad for _, grad in pairs])  # type: ignore[misc]
        return [
            tensor.grad for tensor in (*inputs, *[leaves.get(weight, weight.detach()) for weight in self.graph.weights])
        ]


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = replay.forward(tensors[: replay.input_count])
        ctx.replay = replay
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[y for y, trains in zip(outputs, replay.graph.differentiable, strict=True) if not trains]
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        saved, replay = ctx.saved_tensors, ctx.replay  # the first checks that no parameter has changed
        if not backward_retains_graph():
            ctx.replay = None  # a loss that the user keeps must not keep the pool
        return None, *replay.backward(ctx, saved, output_grads)


def run(replay: Replay, inputs: list[Tensor]) -> Any:
    return replay.graph.result.filled(_Replayed.apply(replay, *inputs, *replay.graph.weights))
