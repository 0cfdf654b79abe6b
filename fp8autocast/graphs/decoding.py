"""Decoding steps on a KV cache of fixed size, as CUDA graphs that have no backward pass."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..torch_private import bookkeeping
from .cache import why_no_replay_now
from .call import Call, Tree, autocast_state, split
from .capturable import NotCapturable, OnlyDeviceWork
from .module_state import ModuleState
from .pool import GraphPool, Staging

MAX_GRAPHS, MAX_SIGNATURES = 32, 1024


class Step(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    outputs: list[Tensor]
    result: Tree


class DecodingGraphs:
    def __init__(self) -> None:
        self.state: ModuleState | None = None
        self.captures = self.replays = 0
        self.why_off: str | None = None  # for the model as it is, whatever the call
        self.release()

    def __reduce__(self) -> Any:
        return DecodingGraphs, ()

    def release(self) -> None:
        self._steps: OrderedDict[Hashable, Step] = OrderedDict()
        self._ran: set[Hashable] = set()  # a call is captured when it recurs, and its plans then exist
        self._verdicts: dict[Hashable, str | None] = {}  # by kind of call: why it cannot be captured
        self._pool: Any = None
        self.examples: dict[object, list[Tensor]] = {}  # one token's keys and values, by autocast's type

    def follow(self, model: nn.Module, device: torch.device) -> bool:
        """Drops the graphs if the model has changed. Returns whether it is as it was."""
        if self.state is not None and self.state.is_untouched():
            return True
        before, self.state = self.state, ModuleState(model, device, ())
        if before != self.state:
            self.release()
        return before == self.state

    def run(self, model: nn.Module, call: Call, states: Sequence[Tensor]) -> Any:
        """The call writes to `states`. Raises NotCapturable before anything has run.

        A graph holds none of their memory. It serves any later cache that comes to lie in the same place.
        """
        if reason := self._verdicts.get(call.kind) or why_no_replay_now():
            raise NotCapturable(reason)
        if self._pool is None:
            device = states[0].device
            self._pool, self._inputs, self._outputs = GraphPool(device), Staging(device), Staging(device)
        signature = call.signature, tuple([(one.shape, one.stride(), one.dtype) for one in states])
        if (key := (signature, tuple(map(Tensor.data_ptr, states)))) not in self._ran:
            self._ran = self._ran | {key} if len(self._ran) < MAX_SIGNATURES else {key}
            with self._pool.on_capture_stream():
                return call.run(call.tensors)
        step = self._steps.get(key) or self._capture(model, call, key)
        self._steps.move_to_end(key)
        return self._replay(step, call)

    def _replay(self, step: Step, call: Call) -> Any:
        for place, given in zip(step.inputs, call.tensors, strict=True):
            place.copy_(given)
        step.graph.replay()
        self.replays += 1
        return step.result.filled([one.clone() for one in step.outputs])

    def _capture(self, model: nn.Module, call: Call, key: Hashable) -> Step:
        try:
            trial = None if call.kind in self._verdicts else self._record(call, checked=True)
            if trial is not None and not (self.state is not None and self.state.still_describes(model)):
                raise NotCapturable("its forward changes the model's attributes")
            step = self._steps[key] = trial or self._record(call, checked=False)
        except (NotCapturable, RuntimeError) as error:
            self.release()
            reason = self._verdicts[call.kind] = str(error).splitlines()[0]
            raise NotCapturable(reason) from None
        self._verdicts[call.kind], self.captures = None, self.captures + 1
        if len(self._steps) > MAX_GRAPHS:
            self._steps.popitem(last=False)
        return step

    def _record(self, call: Call, checked: bool) -> Step:
        device, in_inference_mode, found = self._pool.device, torch.is_inference_mode_enabled(), list[Any]()
        check: Any = functools.partial(OnlyDeviceWork, device) if checked else contextlib.nullcontext
        dtype = autocast_state(device)

        def forward() -> None:
            # A cast that autocast has cached would be left out of the graph.
            autocast = torch.autocast(device.type, dtype, dtype is not None, cache_enabled=False)
            with torch.inference_mode(in_inference_mode), torch.no_grad(), autocast, check():
                result, outputs = split(call.run(inputs), device, "returns")
            found[:] = self._outputs.like(outputs), result
            torch._foreach_copy_(found[0], outputs)

        with bookkeeping():  # what outlives this call must not be an inference tensor
            inputs = [
                place.copy_(one) for place, one in zip(self._inputs.like(call.tensors), call.tensors, strict=True)
            ]
            return Step(self._pool.capture(forward), inputs, *found)
