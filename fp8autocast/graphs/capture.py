"""Captures the forward and the backward graph of one call. It leaves no trace in scales, buffers or random state."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..frames import local
from ..nn.layers import model_scales_of, scaled_weights
from ..runtime.checkpointing import replaced_locals
from ..scaling.update import PendingUpdate
from ..scaling.weight_cache import invalidate
from ..torch_private import version
from .call import Call, Tree, autocast_state, split
from .capturable import NotCapturable, OnlyDeviceWork, require_known_leaves
from .gradients import GradBuffers, stand_ins
from .pool import GraphPool, Staging


@dataclass(eq=False)
class Graph:
    """Both passes of one call. A backward graph writes its inputs' gradients, and adds to the parameters'."""

    unused: frozenset[int] = frozenset()  # the outputs that need a gradient but get none
    update: PendingUpdate = field(default_factory=lambda: PendingUpdate(recording=True))  # what the block learns of it
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    differentiable: list[bool] = field(default_factory=list)
    input_grads: dict[int, Tensor] = field(default_factory=dict)
    weights: list[Tensor] = field(default_factory=list)  # those that get a gradient
    kept: int = 0  # checkpoints that keep their activations
    result: Any = None  # a Tree
    forward: Any = None
    backward: Any = None

    def replay_forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for place, given in zip(self.inputs, inputs, strict=True):
            place.copy_(given)
        self.forward.replay()
        return [output.clone() for output in self.outputs]

    def used(self) -> list[int]:
        return [at for at, trains in enumerate(self.differentiable) if trains and at not in self.unused]


def _host_random_state() -> object:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), bytes(keys), rest  # type: ignore[arg-type]


@contextlib.contextmanager
def restoring(tensors: Collection[Tensor]) -> Iterator[None]:
    before = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, copy in zip(tensors, before, strict=True):
            tensor.data.copy_(copy)


@contextlib.contextmanager
def without_trace(module: nn.Module, pool: GraphPool) -> Iterator[None]:
    tables = [on_device for scales in model_scales_of(module) for on_device in scales.devices]
    state = pool.random_state()
    slots = [table.slots for on_device in tables for table in (on_device.forward, on_device.backward)]
    caches = {
        cast.cache: cast.cache.buffers
        for weight in scaled_weights(module).values()
        for cast in weight._fp8.scales.casts()
    }
    try:
        with restoring(slots + [buffers.stats for buffers in caches.values() if buffers] + list(module.buffers())):
            yield
    finally:
        pool.set_random_state(state)
        invalidate([cache for cache, buffers in caches.items() if cache.buffers is not buffers])


class Capturer:
    """Holds what a module's graphs share."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.pool, self.grads = device, GraphPool(device), GradBuffers()
        self.refresh = torch.ones(1, dtype=torch.int32, device=device)  # the block's `is_first_microbatch`
        self.pending: Callable[[], object] = lambda: None  # the replay whose activations are in the pool
        self._inputs, self._outputs, self._input_grads = Staging(device), Staging(device), Staging(device)

    @contextlib.contextmanager
    def _own_block(self, update: PendingUpdate) -> Iterator[None]:
        """The open block's settings, with an update that is never applied. Backward runs on this thread."""
        frame = dataclasses.replace(local.frame, update=update, refreshed=set())
        if frame.caches_weights:
            frame.first_microbatch = self.refresh
        with replaced_locals(frame=frame, on_capture_stream=True), torch.autograd.set_multithreading_enabled(False):
            yield

    def _forward(self, call: Call, inputs: list[Tensor], around: Any) -> tuple[Tree, list[Tensor]]:
        dtype = autocast_state(self.device)
        # A cast that autocast has cached would be left out of the graph.
        with torch.autocast(self.device.type, dtype, dtype is not None, cache_enabled=False), around():
            return split(call.run(inputs), self.device, "returns")

    def _backward(self, outputs: list[Tensor], grads: list[Tensor]) -> None:
        with torch.autocast(self.device.type, enabled=False):
            torch.autograd.backward(outputs, grads)

    def warm_up(self, module: nn.Module, call: Call, unused: frozenset[int], around: Any) -> None:
        """Runs the call for real, so that plans, workspaces and gradient buffers exist before a capture needs them."""
        graph, random_state = Graph(unused), _host_random_state()
        inputs = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in call.tensors]
        self.refresh.zero_()  # a valid cached weight stays as it is
        versions, weights = list(map(version, inputs)), dict[Tensor, bool]()

        def take_gradient(weight: Tensor, leaf: Any) -> None:
            if leaf.grad is not None:
                weights[weight], leaf.grad = self.grads.adopt(weight, leaf.grad), None

        with without_trace(module, self.pool), self.pool.on_capture_stream(), self._own_block(graph.update):
            with stand_ins(module) as leaves:
                for weight, leaf in leaves.items():
                    leaf.register_post_accumulate_grad_hook(functools.partial(take_gradient, weight))
                _, outputs = self._forward(call, inputs, around)
                graph.differentiable = [output.requires_grad for output in outputs]
                require_known_leaves(outputs, [*inputs, *leaves.values()])
                if not (used := [outputs[at] for at in graph.used()]):
                    raise NotCapturable("none of its results has a gradient")
                self._backward(used, [torch.zeros_like(output) for output in used])
            for cast, *_ in graph.update.cached:
                cast.cache.has_fixed_address = True
        if list(map(version, inputs)) != versions:
            raise NotCapturable("its forward changes an argument in place")
        if _host_random_state() != random_state:
            raise NotCapturable("its forward draws random numbers on the CPU")
        if not all(weights.values()):
            raise NotCapturable("a parameter's gradient is sparse, or has another layout than the parameter")

    def _checking(self, checked: bool) -> Any:
        return OnlyDeviceWork(self.device) if checked else contextlib.nullcontext()

    def capture_forward(
        self, graph: Graph, call: Call, around: Any, checked: bool
    ) -> tuple[Graph, list[Tensor], list[Tensor]]:
        """`around()` gives a context for the pass. Also returns its inputs and its outputs, as autograd knows them."""
        graph.inputs, outputs = self._inputs.like(call.tensors), list[Tensor]()
        pairs = zip(graph.inputs, call.tensors, strict=True)
        inputs = [static.data.copy_(real.detach()).requires_grad_(real.requires_grad) for static, real in pairs]

        def forward() -> None:
            with self._checking(checked):
                graph.result, outputs[:] = self._forward(call, inputs, around)
            graph.outputs = self._outputs.like(outputs)
            graph.differentiable = [output.requires_grad for output in outputs]
            torch._foreach_copy_(graph.outputs, [output.detach() for output in outputs])

        graph.forward = self.pool.capture(forward)
        return graph, inputs, outputs

    def _capture_backward(self, graph: Graph, inputs: list[Tensor], outputs: list[Tensor], checked: bool) -> None:
        trained = [at for at, tensor in enumerate(inputs) if tensor.requires_grad]
        graph.input_grads = dict(zip(trained, self._input_grads.like([inputs[at] for at in trained]), strict=True))

        def backward() -> None:
            with self._checking(checked):
                self._backward([outputs[at] for at in graph.used()], [graph.outputs[at] for at in graph.used()])
            outputs.clear()
            for at in trained:
                if (grad := inputs[at].grad) is None:
                    del graph.input_grads[at]
                else:
                    graph.input_grads[at].copy_(grad)
                    inputs[at].grad = None
            # A graph reads the generator's state only if it advances it, which recomputed dropout does not.
            torch.rand(1, device=self.device)

        graph.backward = self.pool.capture(backward)

    def capture(self, module: nn.Module, call: Call, unused: frozenset[int], around: Any, checked: bool) -> Graph:
        """Both passes."""
        graph = Graph(unused)
        with self._own_block(graph.update), stand_ins(module) as leaves:
            for weight, leaf in leaves.items():
                leaf.grad = self.grads.buffers[weight].data if weight in self.grads.buffers else None
            self._capture_backward(*self.capture_forward(graph, call, around, checked), checked)
            for weight, leaf in leaves.items():
                grad, leaf.grad = leaf.grad, None
                if grad is not None and weight not in self.grads.buffers:
                    raise NotCapturable("which of its parameters get a gradient changes from call to call")
                if grad is not None and version(grad):
                    graph.weights.append(weight)
        return graph
