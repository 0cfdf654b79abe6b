"""Frozen siblings that share one cast and one GEMM. Their weights lie end to end, or else are joined for each call."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..functional.weights import FrozenWeight
from ..kernels.enums import TILE
from ..kernels.quantized import joined_bytes
from ..kernels.stored import scales_by_row
from ..tensor.encoding import BLOCKWISE
from ..tensor.frozen import FrozenTensor
from ..torch_private import bookkeeping
from ..torch_private.dynamo import static_address
from .state_dicts import is_whole


def _lie_end_to_end(parts: Sequence[Tensor]) -> bool:
    storage, offset = parts[0].untyped_storage(), parts[0].storage_offset()
    for part in parts:
        if part.untyped_storage() is not storage or part.storage_offset() != offset or not part.is_contiguous():
            return False
        offset += part.numel()
    return True


def _joined(weights: Sequence[FrozenTensor], name: str) -> Tensor:
    """One tensor, of which each weight's is then a view. Moves nothing if that is already so."""
    parts = [getattr(weight, name) for weight in weights]
    sizes, width = [len(part) for part in parts], parts[0].shape[1]
    if _lie_end_to_end(parts):
        return static_address(parts[0].as_strided((sum(sizes), width), (width, 1)).detach())
    whole = joined_bytes(parts)
    for weight, part in zip(weights, whole.split(sizes), strict=True):
        setattr(weight, name, part.detach())
    return static_address(whole)


def _scales_of(weights: Sequence[FrozenTensor]) -> Tensor:
    """As one matrix has them. Static weights that may differ in their scale get one for each row."""
    return torch.cat(
        [scales_by_row(*weight.stored()) if weight.scale.dim() == 1 else weight.scale for weight in weights]
    )


class FrozenStack:
    """Its layers' inputs have the same scales, and their weights the same kind."""

    data: Any
    scale: Any

    def __init__(self, layers: Sequence[Any]) -> None:
        self.size = len(layers)
        self.release()
        weights = [layer._frozen("weight") for layer in layers]
        if not all([is_whole(weight) and not weight.is_meta for weight in weights]):
            return
        self.weights, self.data = weights, _joined(weights, "fp8_data")
        self.parts = [weight.fp8_data for weight in weights]
        if weights[0].scale.dim() == 1:
            self._follow_static_scales()
            for weight in weights:
                weight.on_write = weakref.WeakMethod(self._follow_static_scales)
        else:
            self.scale = _joined(weights, "scale")
            for layer, weight in zip(layers, weights, strict=True):
                layer._buffers["weight_scale"] = weight.scale

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy joins its own layers again

    def release(self) -> None:
        self.weights, self.parts = list[Any](), list[Tensor]()
        self.data = self.scale = None

    def _follow_static_scales(self) -> None:
        """A merged adapter may change one of them."""
        if self.weights:
            with bookkeeping():
                is_one = len({weight.scale.item() for weight in self.weights}) == 1
                self.scale = static_address(self.weights[0].scale.detach() if is_one else _scales_of(self.weights))

    def weight(self, weights: Sequence[Any], x: Tensor) -> FrozenWeight:
        """Of its layers' present weights, which offloading or an all-gather may have replaced."""
        is_joined = len(self.weights) > 0 and self.data.device == x.device
        for position in range(len(self.weights)):
            is_joined = is_joined and weights[position] is self.weights[position]
            is_joined = is_joined and (is_dynamo_compiling() or weights[position].fp8_data is self.parts[position])
        if is_joined:
            return FrozenWeight([self.data], self.scale)
        if not is_dynamo_compiling():
            self.release()
        return FrozenWeight([weight.fp8_data for weight in weights], _scales_of(weights))


def _can_share(layers: Sequence[Any]) -> bool:
    kinds = {(layer.scheme, layer.weight_scale.device, layer.in_features, layer.fast_accumulation) for layer in layers}
    if len(kinds) > 1 or (layers[0].scheme == BLOCKWISE and any(layer.out_features % TILE for layer in layers[:-1])):
        return False
    static = [layer.input_scale for layer in layers if layer.input_scale is not None]
    return not any(scale.is_meta for scale in static) and len({scale.item() for scale in static}) <= 1


def join(layers: Sequence[Any]) -> None:
    with bookkeeping():
        stack = FrozenStack(layers) if _can_share(layers) else None
    for layer in layers:
        layer._fp8 = stack


def stack_of(layers: Sequence[Any]) -> FrozenStack | None:
    """Unless something has replaced a layer since."""
    stack = layers[0]._fp8
    return (
        stack
        if stack is not None and stack.size == len(layers) and all([layer._fp8 is stack for layer in layers])
        else None
    )
