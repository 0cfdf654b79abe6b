"""Sibling layers whose weights lie end to end, so that one cast and one product serve them all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..functional.quantize import Source
from ..hardware import is_emulating
from ..kernels.operand import Operand
from ..nn.origin import Origin
from ..torch_private import bookkeeping, has_pre_hooks, run_while_tracing, static_address
from .encoding import cast, forward_product, traced_cast, weight_operand
from .linear import FrozenLinear


@run_while_tracing
def _compiler_has_fp8() -> bool:
    return not is_emulating()


def _cast_module_input(x: Tensor, info: Tensor | None) -> Operand:
    # What attention and feed-forward blocks read comes from a norm, whose kernel a compiler can extend.
    fold = torch.compiler.is_dynamo_compiling() and _compiler_has_fp8()
    return traced_cast(x, info) if fold else cast(Source([x]), info)


def _lie_end_to_end(parts: Sequence[Tensor]) -> bool:
    storage, offset = parts[0].untyped_storage(), parts[0].storage_offset()
    for part in parts:
        if part.untyped_storage() is not storage or part.storage_offset() != offset or not part.is_contiguous():
            return False
        offset += part.numel()
    return True


def _join(layers: Sequence[FrozenLinear], name: str) -> Tensor:
    """One tensor, of which each layer's buffer is then a view. Moves nothing if that is already so."""
    parts = [getattr(layer, name) for layer in layers]
    sizes, width = [len(part) for part in parts], parts[0].shape[1]
    if _lie_end_to_end(parts):
        return static_address(parts[0].as_strided((sum(sizes), width), (width, 1)).detach())
    whole = torch.cat([part.view(torch.uint8) for part in parts]).view(parts[0].dtype)
    for layer, part in zip(layers, whole.split(sizes), strict=True):
        setattr(layer, name, part.detach())
    return static_address(whole)


def _can_stack(layers: Sequence[Any]) -> bool:
    if not all(isinstance(layer, FrozenLinear) and not layer.weight.is_meta for layer in layers):
        return False
    if len({(layer.scheme, layer.weight.device, layer.in_features) for layer in layers}) > 1:
        return False
    static = [layer for layer in layers if layer.input_scale is not None]
    return len({(layer.weight_scale.item(), layer.input_scale.item()) for layer in static}) <= 1


class Stack:
    def __init__(self, layers: Sequence[FrozenLinear]) -> None:
        first = layers[0]
        with bookkeeping():
            self.weight = _join(layers, "weight")
            self.scale = _join(layers, "weight_scale") if first.input_scale is None else first.weight_scale
        self.parts, self.sizes = [layer.weight for layer in layers], [layer.out_features for layer in layers]

    def multiply(self, layers: Sequence[FrozenLinear], x: Tensor, dtype: torch.dtype) -> Tensor:
        """All the layers' outputs, side by side."""
        bias: Tensor | None = layers[0].bias
        if len(layers) > 1 and any([layer.bias is not None for layer in layers]):
            bias = torch.cat([x.new_zeros(one.out_features) if one.bias is None else one.bias for one in layers])
        weight = weight_operand(self.weight, self.scale)
        return forward_product(_cast_module_input(x, layers[0].input_info), weight, dtype, bias)

    def collect(self, layer: FrozenLinear, x: Tensor, origin: Origin | None, dtype: torch.dtype) -> Tensor | None:
        """The first sibling to be called computes for all; each then takes its own output, once."""
        if origin is None or not origin.siblings or getattr(origin.siblings[0], "_fp8_stack", None) is not self:
            return None
        if not origin.outputs:
            origin.outputs = list(self.multiply(origin.siblings, x, dtype).split(self.sizes, 1))
        position = [sibling is layer for sibling in origin.siblings].index(True)
        y, origin.outputs[position] = origin.outputs[position], None
        return None if y is None or y.dtype != dtype else y.contiguous()


def restack(layers: Sequence[Any]) -> None:
    if _can_stack(layers):
        stack = Stack(layers)
        for layer in layers:
            layer._fp8_stack = stack


def stack_of(layers: Sequence[Any]) -> Stack | None:
    """The layers' stack, unless something has replaced a layer or its weight since, or may be about to."""
    stack: Any = getattr(layers[0], "_fp8_stack", None)
    if stack is None or len(stack.parts) != len(layers):
        return None
    parts = stack.parts
    for position, layer in enumerate(layers):
        if getattr(layer, "_fp8_stack", None) is not stack or layer.weight is not parts[position]:
            return None
        if has_pre_hooks(layer) or (layer.bias is not None and layer.bias.requires_grad):
            return None
    return stack
