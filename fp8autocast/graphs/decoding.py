"""The graphs of decoding steps on a KV cache of fixed size. They have no backward pass."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.compiling import note_stateless_run
from ..torch_private import bookkeeping
from .cache import GraphCache
from .call import Call
from .capture import Capturer, Graph


@contextlib.contextmanager
def _without_gradients(in_inference_mode: bool) -> Iterator[None]:
    with torch.inference_mode(in_inference_mode), torch.no_grad():
        yield


class DecodingGraphs(GraphCache):
    why_off: str | None = None  # for the model as it is, whatever the call

    def __reduce__(self) -> Any:
        return DecodingGraphs, ()

    def release(self) -> None:
        super().release()
        self.examples: dict[object, list[Tensor]] = {}  # one token's keys and values, by autocast's type

    def run(self, model: nn.Module, call: Call, states: Sequence[Tensor]) -> Any:
        """The call writes to `states`. Raises NotCapturable before anything has run.

        A graph holds none of their memory. It serves any later cache that comes to lie in the same place.
        """
        self._require_capturable(call.kind)
        around = functools.partial(_without_gradients, torch.is_inference_mode_enabled())
        signature: Any = (
            call.signature,
            *[(state.shape, state.stride(), state.dtype, state.data_ptr()) for state in states],
        )
        if self._capturer is None:
            with bookkeeping():  # what outlives this call must not be an inference tensor
                self._capturer = Capturer(states[0].device)
        capturer = self._capturer

        def capture(checked: bool) -> Graph:
            return capturer.capture_forward(Graph(), call, around, checked)[0]

        if self._is_new(signature):
            with capturer.pool.on_capture_stream():
                return call.run(call.tensors)
        if signature not in self.graphs:
            with self._capturing(call.kind), bookkeeping():
                self._add(model, signature, call.kind, capture)
        self.graphs.move_to_end(signature)
        self.replays += 1
        note_stateless_run()
        return self.graphs[signature].result.filled(self.graphs[signature].replay_forward(call.tensors))
