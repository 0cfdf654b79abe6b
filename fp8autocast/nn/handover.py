"""What a fusion leaves on a tensor for the layers that read it next.

The tensor itself is always real, so any other reader gets the right values. Only a fusion that has proved that
nothing can change in between leaves anything.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..frames import local
from ..kernels.producers import Producer
from ..torch_private.dynamo import traced_position


class _Transient:
    def __reduce__(self) -> Any:
        # A saved or copied tensor carries nothing.
        return set, ()


class NormOutput(_Transient):
    """The tensor is this producer's result, so a cast may compute it from the norm's input."""

    def __init__(self, producer: Producer) -> None:
        self.producer, self.valid_at = producer, _position()


class SiblingOutputs(_Transient):
    """These layers' outputs for the tensor are ready."""

    def __init__(self, layers: Sequence[nn.Module], outputs: Sequence[Tensor]) -> None:
        self.layers = list(layers)
        self.outputs: list[Tensor | None] = list(outputs)
        self.thread = None if torch.compiler.is_dynamo_compiling() else threading.get_ident()


def _position() -> object:
    """In compiled code, the last op so far. Otherwise the call of the module that has proved what follows its norms."""
    return traced_position() if torch.compiler.is_dynamo_compiling() else local.trusted_norms


def take_norm(x: Tensor) -> Producer | None:
    """For the first module to get x, before it does anything else."""
    if torch.compiler.is_dynamo_compiling():
        found = getattr(x, "_fp8_norm", None)
        valid = isinstance(found, NormOutput) and isinstance(found.valid_at, str) and found.valid_at == _position()
        return found.producer if found is not None and valid else None
    found = vars(x).pop("_fp8_norm", None)
    return found.producer if isinstance(found, NormOutput) and found.valid_at is _position() else None


def take_output(x: object, layer: nn.Module) -> Tensor | None:
    ready = getattr(x, "_fp8_siblings", None)
    if not isinstance(ready, SiblingOutputs):
        return None
    if not torch.compiler.is_dynamo_compiling() and ready.thread not in (None, threading.get_ident()):
        return None
    for position, sibling in enumerate(ready.layers):
        if sibling is layer:
            y, ready.outputs[position] = ready.outputs[position], None
            return y
    return None
