"""The buffers to which backward graphs add the parameters' gradients, and how autograd gets them.

A buffer is normally the parameter's `.grad` itself. While anyone else holds it, its values are left as they are.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..torch_private import storage_users


@contextlib.contextmanager
def stand_ins(module: nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """Meanwhile each parameter that trains is another leaf on the same storage, unseen by DDP and by hooks."""
    places = [
        (holder._parameters, name, weight) for holder in module.modules() for name, weight in holder._parameters.items()
    ]
    trained: list[Any] = [place for place in places if place[2] is not None and place[2].requires_grad]
    leaves: dict[Tensor, Tensor] = {weight: nn.Parameter(weight.detach()) for _, _, weight in trained}
    try:
        for table, name, weight in trained:
            table[name] = leaves[weight]
        yield leaves
    finally:
        for table, name, weight in trained:
            table[name] = weight


def _is_plain_gradient(grad: Tensor | None, weight: Tensor) -> bool:
    plain = grad is not None and type(grad) is Tensor and grad.layout == torch.strided and not grad.requires_grad
    return plain and grad is not None and (grad.dtype, grad.stride()) == (weight.dtype, weight.stride())


class GradBuffers:
    def __init__(self) -> None:
        self.buffers: dict[Tensor, Tensor] = {}
        self._storages: dict[Tensor, int] = {}  # the gradients of a stack of layers share one
        self._own_users: collections.Counter[int] = collections.Counter()

    def adopt(self, weight: Tensor, grad: Tensor) -> bool:
        """Gives the parameter a buffer: its present `.grad`, which saves a copy, or one that backward just made."""
        found = next((tensor for tensor in (weight.grad, grad) if _is_plain_gradient(tensor, weight)), None)
        if found is not None and weight not in self.buffers:
            self.buffers[weight], self._storages[weight] = found.data, found.untyped_storage().data_ptr()
            self._own_users[self._storages[weight]] += 1
        return _is_plain_gradient(grad, weight)

    def _is_held(self, weight: Tensor) -> bool:
        return storage_users(self.buffers[weight]) > self._own_users[self._storages[weight]]

    def around(self, replay: Callable[[], None], weights: Sequence[Tensor], may_add: Sequence[bool]) -> list[Any]:
        """Replays a backward graph. Returns each gradient for autograd, or None where `.grad` has it already."""
        added, fresh, held = [], {}, {}
        for position, (weight, unwatched) in enumerate(zip(weights, may_add, strict=True)):
            buffer, grad = self.buffers[weight], weight.grad
            if unwatched and grad is not None and grad.layout == torch.strided and grad.is_set_to(buffer):
                added.append(grad)
            else:
                fresh[position] = buffer
                if self._is_held(weight):
                    held[position] = buffer.clone()
        if fresh:
            torch._foreach_zero_(list(fresh.values()))
        replay()
        torch.autograd.graph.increment_version(added)
        grads: list[Any] = [None] * len(weights)
        for position, buffer in fresh.items():
            grads[position] = buffer.clone() if position in held else buffer.data
            if position in held:
                buffer.copy_(held.pop(position))
        return grads
