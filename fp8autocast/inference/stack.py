"""Sibling layers whose weights lie end to end, so that one cast and one GEMM serve them all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..functional.weights import FrozenWeight
from ..kernels.enums import TILE
from ..kernels.stored import decode
from ..nn.base import parameter_of
from ..torch_private import bookkeeping
from ..torch_private.dynamo import static_address
from .encoding import BLOCKWISE
from .rewriting import rewritten


def _lie_end_to_end(parts: Sequence[Tensor]) -> bool:
    storage, offset = parts[0].untyped_storage(), parts[0].storage_offset()
    for part in parts:
        if part.untyped_storage() is not storage or part.storage_offset() != offset or not part.is_contiguous():
            return False
        offset += part.numel()
    return True


def _joined(layers: Sequence[Any], name: str) -> Tensor:
    """One tensor, of which each layer's buffer is then a view. Moves nothing if that is already so."""
    parts = [parameter_of(layer, name) for layer in layers]
    sizes, width = [len(part) for part in parts], parts[0].shape[1]
    if _lie_end_to_end(parts):
        return static_address(parts[0].as_strided((sum(sizes), width), (width, 1)).detach())
    whole = torch.cat([part.view(torch.uint8) for part in parts]).view(parts[0].dtype)
    for layer, part in zip(layers, whole.split(sizes), strict=True):
        setattr(layer, name, part.detach())
    return static_address(whole)


def _can_stack(layers: Sequence[Any]) -> bool:
    weights = [parameter_of(layer, "weight") for layer in layers]
    if any(one.is_meta or one.itemsize > 1 for one in weights):  # offloaded
        return False
    kinds = {
        (layer.scheme, one.device, layer.in_features, layer.fast_accumulation)
        for layer, one in zip(layers, weights, strict=True)
    }
    if len(kinds) > 1 or (layers[0].scheme == BLOCKWISE and any(len(one) % TILE for one in weights[:-1])):
        return False
    static = [layer for layer in layers if layer.input_scale is not None]
    return len({(layer.weight_scale.item(), layer.input_scale.item()) for layer in static}) <= 1


class FrozenStack(NamedTuple):
    weight: FrozenWeight
    parts: list[Tensor]  # the layers' own weights, which are views of it
    scales: Sequence[Tensor] = ()  # and their scales


def join(layers: Sequence[Any]) -> None:
    """Lays frozen layers' weights end to end, if their scales allow it."""
    if _can_stack(layers):
        with bookkeeping():
            first, data = layers[0], _joined(layers, "weight")
            scale = _joined(layers, "weight_scale") if first.input_scale is None else first.weight_scale
        parts, scales = ([parameter_of(layer, name) for layer in layers] for name in ("weight", "weight_scale"))
        stack = FrozenStack(FrozenWeight(data, scale), parts, scales)
        for layer in layers:
            layer._fp8 = stack


def stack_of(layers: Sequence[Any]) -> FrozenStack | None:
    """The layers' stack, unless something has replaced a layer or its weight since."""
    stack = layers[0]._fp8
    if stack is None or len(stack.parts) != len(layers):
        return None
    own = [parameter_of(one, "weight") is part for one, part in zip(layers, stack.parts, strict=True)]
    return stack if all(own) else None


def store_with_shared_scale(stack: FrozenStack, part: Tensor, values: Tensor) -> None:
    """Writes one layer's values into a static stack. If they need another scale, its siblings take that too."""
    parts = [values if one is part else decode(one, stack.weight.scale).to(values.dtype) for one in stack.parts]
    data, scale = rewritten(*stack.weight, torch.cat(parts))
    stack.weight.data.copy_(data)
    for one in stack.scales:
        one.copy_(scale)
