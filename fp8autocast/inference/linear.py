"""The frozen FP8 linear layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..formats import HIGH_PRECISION
from ..functional.plan import LinearCall, LinearPlan, plan_for
from ..functional.weights import FrozenWeight
from ..hardware import is_emulating
from ..kernels.cast import ScaleAccess
from ..nn.base import LinearLayer, project
from ..nn.class_swap import mix_in, set_class
from ..nn.linear import FP8Layer
from ..nn.tensors import is_plain
from ..quantizers.frozen import FROZEN, FROZEN_INLINE
from ..runtime.flop_counting import register_flop_formulas
from ..torch_private import bookkeeping
from ..torch_private.dynamo import run_while_tracing
from .encoding import ROWWISE, STATIC, Encoded, stats_for
from .stack import FrozenStack, join, stack_of


@run_while_tracing
def _compiler_has_fp8() -> bool:
    return not is_emulating()


def frozen_call(
    weight: FrozenWeight,
    input_stats: Tensor | None,
    x: Tensor,
    parameters: Sequence[Any],
    after: LinearPlan | None = None,
    inline: bool = False,
) -> LinearCall:
    if x.dtype not in HIGH_PRECISION or not is_plain(x):
        raise InputError(
            f"The input is a {x.dtype} {type(x).__name__}; pass a plain tensor in bfloat16, float16 or float32. "
            "If the model casts to this layer's weight type, skip the layer when quantising."
        )
    plan = plan_for(FROZEN_INLINE if inline else FROZEN, x, parameters, after, one_output=True)
    return LinearCall(plan, weight, None if input_stats is None else ScaleAccess(input_stats, None, x), None)


class FrozenLinear(LinearLayer, nn.Linear):
    """Holds its weight only in FP8. The buffers have the names and shapes of an exported layer."""

    weight: Tensor  # type: ignore[assignment]
    weight_scale: Tensor
    input_scale: Tensor | None
    input_info: Tensor | None
    fuse = True  # as it was frozen, for an export to pass on
    _fp8: FrozenStack | None = None  # set while it shares a product with its siblings

    @property
    def scheme(self) -> str:
        return ROWWISE if self.input_scale is None else STATIC

    def forward(self, input: Tensor) -> Tensor:
        return project((self,), input)[0]

    def _fp8_call(
        self,
        layers: Sequence[Any],
        x: Tensor,
        parameters: Sequence[Any],
        sharded: bool,
        one_output: bool = False,
        after: LinearPlan | None = None,
    ) -> LinearCall:
        weight = (
            FrozenWeight(self.weight, self.weight_scale) if len(layers) == 1 or self._fp8 is None else self._fp8.weight
        )
        # What attention and feed-forward blocks read comes from a norm, whose kernel a compiler can extend.
        inline = (
            after is None
            and (one_output or len(layers) > 1)
            and torch.compiler.is_dynamo_compiling()
            and _compiler_has_fp8()
        )
        return frozen_call(weight, self.input_info, x, parameters, after, inline)

    def _fp8_can_fuse(self, layers: Sequence[Any], x: Tensor, then: Any = ...) -> bool:
        every = layers if then is ... else [*layers, then]
        if not all([isinstance(one, FrozenLinear) and one.fuse for one in every]) or (
            len(layers) > 1 and stack_of(layers) is None
        ):
            return False
        trained = [x, *[one.bias for one in every if one.bias is not None]]
        return not (torch.is_grad_enabled() and any([one.requires_grad for one in trained]))

    def _fp8_join(self, layers: Sequence[Any]) -> None:
        if len(layers) > 1 and all(isinstance(one, FrozenLinear) for one in layers):
            join(layers)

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

        self._fp8 = None
        return super()._apply(keeping_types, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        *_, errors = args
        given = state.get(prefix + "weight")
        if isinstance(given, Tensor) and given.dtype != self.weight.dtype:
            errors.append(f"{prefix}weight is {given.dtype}, but the layer is frozen in FP8; load before quantising.")
            return
        super()._load_from_state_dict(state, prefix, *args)
        self._fp8 = None
        with bookkeeping():
            stats = stats_for(self.input_scale)
            if stats is not None and self.input_info is not None and self.input_info.device == stats.device:
                self.input_info.copy_(stats)  # a CUDA graph may hold its address
            else:
                self.input_info = stats

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self.scheme}"


def freeze(layer: Any, encoded: Encoded, fuse: bool) -> None:
    """Turns a linear layer of any kind into a FrozenLinear, which keeps its identity, hooks and bias."""
    if isinstance(layer, nn.Linear) and type(layer) is not nn.Linear and not isinstance(layer, FP8Layer):
        mix_in(layer, FrozenLinear)
    else:
        set_class(layer, FrozenLinear)
    register_flop_formulas()
    for name in ("_fp8", "_fp8_reason"):
        layer.__dict__.pop(name, None)
    del layer.weight
    layer.fuse = fuse
    layer.out_features, layer.in_features = encoded.weight.shape
    for name, tensor in encoded._asdict().items():
        layer.register_buffer(name, tensor)
    layer.register_buffer("input_info", stats_for(encoded.input_scale), persistent=False)
    if layer.bias is not None:
        layer.bias.requires_grad_(False)
