"""The frozen FP8 linear layer."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..errors import InputError
from ..formats import HIGH_PRECISION
from ..functional.plan import LinearCall, LinearPlan, plan_for
from ..functional.weights import FrozenWeight
from ..hardware import is_emulating
from ..kernels.cast import ScaleAccess
from ..kernels.gemm import FEW_TOKENS
from ..kernels.producers import Producer
from ..nn.base import LinearLayer, project
from ..nn.class_swap import mix_in, set_class
from ..nn.linear import FP8Layer
from ..nn.tensors import is_plain
from ..quantizers.frozen import frozen_quantizers
from ..runtime.compiling import note_stateless_run
from ..tensor.encoding import BLOCKWISE, ROWWISE, STATIC, Encoded, stats_for
from ..torch_private import bookkeeping
from ..torch_private.dynamo import run_while_tracing
from .frozen import FrozenModule, prepare_frozen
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
    fast_accum: bool | None = None,
    one_output: bool = True,
) -> LinearCall:
    if x.dtype not in HIGH_PRECISION or not is_plain(x):
        raise InputError(
            f"The input is a {x.dtype} {type(x).__name__}; pass a plain tensor in bfloat16, float16 or float32."
        )
    note_stateless_run()
    quantizers = frozen_quantizers(weight.is_in_blocks(), fast_accum, inline)
    plan = plan_for(quantizers, x, parameters, after, one_output=one_output, recast_in_backward=True)
    return LinearCall(plan, weight, None if input_stats is None else ScaleAccess(input_stats, None, x), None)


class FrozenLinear(FrozenModule, LinearLayer, nn.Linear):
    """Its `state_dict` has the names and shapes of an exported layer."""

    weight_scale: Tensor
    input_scale: Tensor | None
    input_info: Tensor | None
    _fp8: FrozenStack | None = None  # set while it shares a GEMM with its siblings

    @property
    def scheme(self) -> str:
        if self.input_scale is not None:
            return STATIC
        return ROWWISE if len(self.weight_scale) == self.out_features else BLOCKWISE

    def encoded(self) -> Encoded:
        return Encoded(*self._stored("weight"), self.input_scale)

    def forward(self, input: Tensor) -> Tensor:
        return self._fp8_forward(input, None)

    def _fp8_forward(self, x: Tensor, norm: Producer | None) -> Tensor:
        return project((self,), x, norm)[0] if self._runs_in_fp8() else super().forward(x)

    def _runs_in_fp8(self) -> bool:
        return self._to_multiply("weight") is not None and self._fp8_has_stock_forward()

    def _fp8_call(
        self,
        layers: Sequence[Any],
        x: Tensor,
        parameters: Sequence[Any],
        sharded: bool,
        one_output: bool = False,
        after: LinearPlan | None = None,
    ) -> LinearCall:
        weights = [layer._parameters["weight"] for layer in layers]
        if len(layers) > 1 and self._fp8 is not None:
            weight = self._fp8.weight(weights, x)
        else:
            weight = FrozenWeight([weights[0].fp8_data], weights[0].scale)
        trains, compiling = torch.is_grad_enabled() and x.requires_grad, is_dynamo_compiling()
        # What attention and feed-forward blocks read comes from a norm, whose kernel a compiler can extend.
        inline = compiling and after is None and (one_output or len(layers) > 1) and not trains and _compiler_has_fp8()
        # One GEMM for a whole stack is faster on few tokens, but its parts must then be copied out.
        one_output = one_output or (not trains and (compiling or x.numel() <= FEW_TOKENS * x.shape[-1]))
        return frozen_call(weight, self.input_info, x, parameters, after, inline, self.fast_accumulation, one_output)

    def _fp8_can_fuse(self, layers: Sequence[Any], x: Tensor, then: Any = ...) -> bool:
        for layer in layers if then is ... else [*layers, then]:
            if not (isinstance(layer, FrozenLinear) and layer.fuse and layer._runs_in_fp8()):
                return False
        return len(layers) == 1 or stack_of(layers) is not None

    def _fp8_takes_adapters(self) -> bool:
        return True

    def _fp8_join(self, layers: Sequence[Any]) -> None:
        if len(layers) > 1 and all(isinstance(layer, FrozenLinear) for layer in layers):
            join(layers)

    def _frozen_names(self) -> Collection[str]:
        return ("weight",)

    def _weights_replaced(self) -> None:
        if self._fp8 is not None:
            self._fp8.release()

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self._fp8 = None  # until its siblings are known to have the same input scale
        with bookkeeping():
            stats = stats_for(self.input_scale)
            if stats is not None and self.input_info is not None and self.input_info.device == stats.device:
                self.input_info.copy_(stats)  # a CUDA graph may hold its address
            else:
                self.input_info = stats

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self.scheme}"


def freeze(layer: Any, encoded: Encoded, fuse: bool, fast_accum: bool | None = None) -> None:
    """Turns a linear layer of any kind into a FrozenLinear, which keeps its identity, hooks and bias."""
    dtype, trained = layer.weight.dtype, layer.weight.requires_grad
    if isinstance(layer, nn.Linear) and type(layer) is not nn.Linear and not isinstance(layer, FP8Layer):
        mix_in(layer, FrozenLinear)
    else:
        set_class(layer, FrozenLinear)
    prepare_frozen()
    for name in ("_fp8", "_fp8_reason"):
        layer.__dict__.pop(name, None)
    layer.fuse, layer.fast_accumulation = fuse, fast_accum
    layer.out_features, layer.in_features = encoded.weight.shape
    layer._install("weight", encoded.weight, encoded.weight_scale, dtype)
    if encoded.input_scale is None:  # not as buffers, which Accelerate's offloading cannot take
        vars(layer).update(input_scale=None, input_info=None)
    else:
        layer.register_buffer("input_scale", encoded.input_scale)
        layer.register_buffer("input_info", stats_for(encoded.input_scale), persistent=False)
    if trained:  # otherwise someone has chosen what trains, such as only the biases
        layer.requires_grad_(False)
