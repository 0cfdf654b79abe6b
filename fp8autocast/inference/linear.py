"""The frozen FP8 linear layer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..formats import HIGH_PRECISION
from ..functional.plan import LinearCall, LinearPlan, plan_for
from ..functional.weights import FrozenWeight
from ..hardware import is_emulating
from ..kernels.cast import ScaleAccess
from ..kernels.stored import stored_granularity
from ..nn.base import LinearLayer, project
from ..nn.class_swap import mix_in, set_class
from ..nn.layer_state import prepare_process
from ..nn.linear import FP8Layer
from ..nn.tensors import is_plain
from ..quantizers.frozen import frozen_quantizers
from ..runtime.compiling import note_stateless_run
from ..torch_private import bookkeeping
from ..torch_private.dynamo import run_while_tracing
from .encoding import Encoded, scheme_of, stats_for
from .frozen import FrozenModule
from .stack import FrozenStack, join, stack_of, store_with_shared_scale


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
    quantizers = frozen_quantizers(stored_granularity(*weight), fast_accum, inline)
    plan = plan_for(quantizers, x, parameters, after, one_output=one_output, recast_in_backward=True)
    return LinearCall(plan, weight, None if input_stats is None else ScaleAccess(input_stats, None, x), None)


class FrozenLinear(FrozenModule, LinearLayer, nn.Linear):
    """The buffers have the names and shapes of an exported layer."""

    weight_scale: Tensor
    input_scale: Tensor | None
    input_info: Tensor | None
    _fp8: FrozenStack | None = None  # set while it shares a GEMM with its siblings

    @property
    def scheme(self) -> str:
        return scheme_of(self.encoded())

    def encoded(self) -> Encoded:
        return Encoded(*self._stored("weight"), self.input_scale)

    def forward(self, input: Tensor) -> Tensor:
        return project((self,), input)[0] if self._fp8_has_stock_forward() else super().forward(input)

    def _fp8_call(
        self,
        layers: Sequence[Any],
        x: Tensor,
        parameters: Sequence[Any],
        sharded: bool,
        one_output: bool = False,
        after: LinearPlan | None = None,
    ) -> LinearCall:
        if len(layers) > 1 and self._fp8 is not None:
            weight = self._fp8.weight
        else:
            weight = FrozenWeight(*self._stored("weight"))
            parameters = weight.data, parameters[1]
        trains = torch.is_grad_enabled() and x.requires_grad
        # What attention and feed-forward blocks read comes from a norm, whose kernel a compiler can extend.
        inline = after is None and (one_output or len(layers) > 1) and not trains
        inline = inline and torch.compiler.is_dynamo_compiling() and _compiler_has_fp8()
        # One GEMM for a whole stack is faster on few tokens, but its parts must then be copied out.
        one_output = one_output or not trains
        return frozen_call(weight, self.input_info, x, parameters, after, inline, self.fast_accumulation, one_output)

    def _fp8_can_fuse(self, layers: Sequence[Any], x: Tensor, then: Any = ...) -> bool:
        every = layers if then is ... else [*layers, then]
        if not all([isinstance(one, FrozenLinear) and one.fuse and one._fp8_has_stock_forward() for one in every]):
            return False
        return len(layers) == 1 or stack_of(layers) is not None

    def _fp8_takes_adapters(self) -> bool:
        return True

    def _fp8_join(self, layers: Sequence[Any]) -> None:
        if len(layers) > 1 and all(isinstance(one, FrozenLinear) for one in layers):
            join(layers)

    def _frozen_names(self) -> Collection[str]:
        return ("weight",)

    def _store(self, name: str, values: Tensor) -> None:
        data, _ = self._stored(name)
        if self._fp8 is not None and self.input_scale is not None and any(one is data for one in self._fp8.parts):
            store_with_shared_scale(self._fp8, data, values)
        else:
            super()._store(name, values)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._fp8 = None
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self._fp8 = None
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
    dtype = layer.weight.dtype
    del layer.weight
    if isinstance(layer, nn.Linear) and type(layer) is not nn.Linear and not isinstance(layer, FP8Layer):
        mix_in(layer, FrozenLinear)
    else:
        set_class(layer, FrozenLinear)
    prepare_process()
    for name in ("_fp8", "_fp8_reason"):
        layer.__dict__.pop(name, None)
    layer.fuse, layer.fast_accumulation, layer.weight_dtype = fuse, fast_accum, dtype
    layer.out_features, layer.in_features = encoded.weight.shape
    layer._buffers.update(weight=encoded.weight, weight_scale=encoded.weight_scale)
    if encoded.input_scale is None:  # not as buffers, which Accelerate's offloading cannot take
        vars(layer).update(input_scale=None, input_info=None)
    else:
        layer.register_buffer("input_scale", encoded.input_scale)
        layer.register_buffer("input_info", stats_for(encoded.input_scale), persistent=False)
    if layer.bias is not None:
        layer.bias.requires_grad_(False)
