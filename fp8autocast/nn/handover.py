"""What a fusion leaves on a tensor for the layers that read it next.

The tensor itself is always real, so any other reader gets the right values. Only a fusion that has proved that
nothing can change in between leaves anything. A transcribed layer passes both as arguments instead.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..kernels.producers import Producer
from ..torch_private import has_pre_hooks
from ..torch_private.dynamo import traced_position


class _Transient:
    def __reduce__(self) -> Any:
        # A saved or copied tensor carries nothing.
        return set, ()


class NormOutput(_Transient):
    """In compiled code: the tensor is this producer's result, for as long as no other op has been traced."""

    def __init__(self, producer: Producer) -> None:
        self.producer, self.valid_at = producer, traced_position()


class SiblingOutputs(_Transient):
    """These layers' outputs for the tensor are ready."""

    def __init__(self, layers: Sequence[nn.Module], outputs: Sequence[Tensor]) -> None:
        self.layers = list(layers)
        self.outputs: list[Tensor | None] = list(outputs)
        self.thread = None if is_dynamo_compiling() else threading.get_ident()


def take_norm(x: object, module: nn.Module) -> Producer | None:
    """In compiled code: for the first module to get x, before it does anything else. Its hooks may change x."""
    found = getattr(x, "_fp8_norm", None)
    valid = isinstance(found, NormOutput) and found.valid_at == traced_position() and not has_pre_hooks(module)
    return found.producer if found is not None and valid else None


def take_output(x: object, layer: nn.Module) -> Tensor | None:
    ready = getattr(x, "_fp8_siblings", None)
    if not isinstance(ready, SiblingOutputs):
        return None
    if not is_dynamo_compiling() and ready.thread not in (None, threading.get_ident()):
        return None
    for position, sibling in enumerate(ready.layers):
        if sibling is layer:
            y, ready.outputs[position] = ready.outputs[position], None
            return y
    return None
