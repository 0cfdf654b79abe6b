"""The frozen FP8 linear layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..formats import HIGH_PRECISION
from ..functional.quantize import Source
from ..kernels.operand import multiply
from ..nn.adoption import adopt, set_class
from ..nn.linear import FP8Layer, as_matrix, require_fitting, shaped_like
from ..nn.origin import origin_of
from ..nn.subclasses import is_plain
from ..torch_private import bookkeeping, has_pre_hooks, in_forward_mode
from .encoding import ROWWISE, STATIC, Encoded, cast, forward_product, info_for, weight_operand


def needs_gradient(x: Tensor) -> bool:
    # Forward mode too, so that the autograd function refuses it; the bare ops would answer with zeros.
    return (torch.is_grad_enabled() and x.requires_grad) or in_forward_mode()


class _Differentiable(torch.autograd.Function):
    """Without it, whatever trains below a frozen layer would silently miss this path's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor, info: Any, bias: Any, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(weight, scale)
        return multiply(cast(Source([x]), info), weight_operand(weight, scale), dtype, True, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight, scale = ctx.saved_tensors
        bias_grad = dy.sum(0) if ctx.needs_input_grad[4] else None
        return dy @ (weight.float() * scale).to(dy.dtype), None, None, None, bias_grad, None


class FrozenLinear(nn.Linear):
    """Holds its weight only in FP8. The buffers have the names and shapes of an exported layer."""

    weight: Tensor  # type: ignore[assignment]
    weight_scale: Tensor
    input_scale: Tensor | None
    input_info: Tensor | None
    _fp8_stack: Any = None  # set while it shares a product with its siblings
    _fp8_frozen = True  # for `summary`, which lies below this package

    @property
    def scheme(self) -> str:
        return ROWWISE if self.input_scale is None else STATIC

    def output_dtype(self, x: Tensor) -> torch.dtype:
        """Checks the input."""
        require_fitting(x, self.weight)
        if x.dtype not in HIGH_PRECISION or not is_plain(x):
            raise InputError(
                f"The input is a {x.dtype} {type(x).__name__}; pass a plain tensor in bfloat16, float16 or float32. "
                "If the model casts to this layer's weight type, skip the layer when quantising."
            )
        autocast = not x.is_meta and torch.is_autocast_enabled(x.device.type)
        return torch.get_autocast_dtype(x.device.type) if autocast else x.dtype

    def forward(self, input: Tensor) -> Tensor:
        dtype, x, bias = self.output_dtype(input), as_matrix(input), self.bias
        if needs_gradient(input) or (bias is not None and needs_gradient(bias)):
            y = _Differentiable.apply(x, self.weight, self.weight_scale, self.input_info, bias, dtype)
            return shaped_like(y, input)
        stack = self._fp8_stack
        y = None if stack is None or has_pre_hooks(self) else stack.collect(self, x, origin_of(input), dtype)
        if y is None:
            weight = weight_operand(self.weight, self.weight_scale)
            y = forward_product(cast(Source([x]), self.input_info), weight, dtype, bias)
        return shaped_like(y, input)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        own = [self.weight, self.weight_scale, self.input_scale, self.input_info]

        def keeping_types(tensor: Tensor) -> Tensor:
            if not any(tensor is one for one in own):
                return fn(tensor)
            as_bytes = tensor.view(torch.uint8)
            result = fn(as_bytes)
            if result.dtype != torch.uint8:  # Module.type() casts integers too
                return tensor.to(result.device)
            return tensor if result is as_bytes else result.view(tensor.dtype)

        self._fp8_stack = None
        return super()._apply(keeping_types, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        *_, errors = args
        given = state.get(prefix + "weight")
        if isinstance(given, Tensor) and given.dtype != self.weight.dtype:
            errors.append(f"{prefix}weight is {given.dtype}, but the layer is frozen in FP8; load before quantising.")
            return
        super()._load_from_state_dict(state, prefix, *args)
        self._fp8_stack = None
        with bookkeeping():
            info = info_for(self.input_scale)
            if info is not None and self.input_info is not None and self.input_info.device == info.device:
                self.input_info.copy_(info)  # a CUDA graph may hold its address
            else:
                self.input_info = info

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self.scheme}"


def freeze(layer: Any, encoded: Encoded) -> None:
    """Turns a linear layer of any kind into a FrozenLinear, which keeps its identity, hooks and bias."""
    if isinstance(layer, nn.Linear) and type(layer) is not nn.Linear and not isinstance(layer, FP8Layer):
        adopt(layer, FrozenLinear)
    else:
        set_class(layer, FrozenLinear)
    for name in ("_fp8_site", "_fp8_reason", "_fp8_stack"):
        layer.__dict__.pop(name, None)
    del layer.weight
    layer.out_features, layer.in_features = encoded.weight.shape
    for name, tensor in encoded._asdict().items():
        layer.register_buffer(name, tensor)
    layer.register_buffer("input_info", info_for(encoded.input_scale), persistent=False)
    if layer.bias is not None:
        layer.bias.requires_grad_(False)
