"""Lets the Trainer prepare a micro-batch while the GPU runs the backward pass of the one before.

It would wait for that pass twice: when `unpad` reads the next mask, and to ask whether the loss is finite.
Both values exist much earlier, so their copies to the host start then. It would also count all parameters each time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..nn.forwards import written_at
from ..runner.setup import runners_in
from ..runtime.host_copies import HostCopy, fetch, prefetch
from ..torch_private import as_plain_tensors

_READ_ON_HOST = "attention_mask", "position_ids", "labels", "shift_labels", "cu_seq_lens_q"


class _FetchedLoss(Tensor):
    """Answers `torch.isnan` and `torch.isinf` from its copy on the host. All else gives a plain tensor."""

    on_host: HostCopy

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.isnan, torch.isinf):
            return function(args[0].on_host())
        with as_plain_tensors():
            return function(*args, **(kwargs or {}))


class Overlap:
    """Wraps methods of one trainer, whose step must be the stock one, until `remove` is called."""

    def __init__(self, trainer: Any) -> None:
        self._loss: tuple[Tensor, HostCopy] | None = None  # as the latest backward pass was given it
        self._originals: list[tuple[Any, str, Any]] = []
        self._wrap(trainer, "get_batch_samples", self._get_batch_samples)
        self._wrap(trainer, "training_step", self._training_step)
        self._wrap(trainer.accelerator, "backward", self._backward)
        self._runners = runners_in(trainer.model).values()
        self._input_name = getattr(trainer.model, "main_input_name", "input_ids")
        self._flops: tuple[list[Any], int] = [], 0  # of one input element, and for which states of the model
        if written_at(trainer.floating_point_ops).startswith("transformers."):
            self._wrap(trainer, "floating_point_ops", self._floating_point_ops)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._originals.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, functools.wraps(method := getattr(owner, name))(functools.partial(wrapper, method)))

    def remove(self) -> None:
        for owner, name, original in self._originals:
            delattr(owner, name) if original is None else setattr(owner, name, original)

    def _get_batch_samples(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        for batch in result[0]:
            for name in _READ_ON_HOST if isinstance(batch, Mapping) else ():
                if isinstance(tensor := batch.get(name), Tensor) and tensor.dim() <= 2:
                    prefetch(tensor)
        return result

    def _backward(self, method: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._loss = (loss.detach(), fetch(loss)) if type(loss) is Tensor else None
        return method(loss, *args, **kwargs)

    def _training_step(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._loss = None
        loss = method(*args, **kwargs)
        if self._loss is not None and type(loss) is Tensor and loss.is_set_to(self._loss[0]):
            loss = loss.as_subclass(_FetchedLoss)
            loss.on_host = self._loss[1]
        return loss

    def _floating_point_ops(self, method: Callable[..., Any], inputs: Any) -> Any:
        """Graphs watch the model anyway, and so know when its size may have changed."""
        states = [runner.graphs and runner.graphs.state for runner in self._runners]
        if not (states and all(states) and isinstance(inputs, Mapping) and self._input_name in inputs):
            return method(inputs)
        if list(map(id, states)) != list(map(id, self._flops[0])):
            self._flops = states, method({self._input_name: torch.empty(1)})
        return self._flops[1] * inputs[self._input_name].numel()
