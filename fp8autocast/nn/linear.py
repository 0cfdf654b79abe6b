"""The FP8 linear layer."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F

from ..errors import InputError, StateError
from ..frames import local
from ..functional.autograd import linear
from ..functional.observing import observe
from ..functional.plan import LinearCall, LinearPlan, autocast_dtype, output_dtype, plan_for
from ..functional.weights import CastEachCall
from ..kernels.enums import Granularity
from ..kernels.producers import Producer
from ..kernels.quantized import as_matrix
from ..runtime.checkpointing import refuse_foreign_recomputation, under_checkpoint
from ..scaling.tables import LayerScales, ModelScales
from ..tensor import Float8Tensor
from ..tensor.weights import GatheredWeight, ShardedWeight, stack_alike
from ..torch_private import shaped_like
from .base import LinearLayer, local_operands, parameters_of, project
from .handover import take_norm
from .layer_state import LayerState
from .scaled import ScaledModule, ScaledWeight
from .tensors import is_plain, local_part


class FP8Layer(ScaledWeight, ScaledModule, LinearLayer):
    """What every converted layer is, whichever class it had."""

    def forward(self, input: Any = None, **by_other_name: Tensor) -> Tensor:
        (x,) = list(by_other_name.values()) or [input]
        return self._fp8_forward(x, take_norm(x, self) if is_dynamo_compiling() else None)

    def _fp8_forward(self, x: Tensor, norm: Producer | None) -> Tensor:
        """`norm` computes x."""
        frame = local.frame
        dtype = self._fp8_result_dtype(x) if frame.enabled or frame.calibrating else None
        if dtype is None:
            refuse_foreign_recomputation(self._fp8.scales.model)
            return super().forward(x)
        if frame.calibrating and not (frame.enabled and self._fp8.quantizers().input.uses_history):
            y = self._calibrate(x)
        else:
            (y,) = project((self,), x, norm)
        return y if y.dtype == dtype else y.to(dtype)

    def _fp8_result_dtype(self, x: Tensor) -> torch.dtype | None:
        """Of the layer's own forward. None if that is not known to be a linear map, and so has to run."""
        if self._fp8.own_forward is not None:
            return self._fp8.own_forward.result_dtype(self, x)
        return autocast_dtype(x) or x.dtype if self._fp8_has_stock_forward() else None

    def _fp8_call(
        self,
        layers: Sequence[Any],
        x: Tensor,
        parameters: Sequence[Any],
        sharded: bool,
        one_output: bool = False,
        after: LinearPlan | None = None,
    ) -> LinearCall:
        state, compiling, quantizers = self._fp8, is_dynamo_compiling(), self._fp8.quantizers()
        cast, scales, grad_scales = self._enter(layers, x.device, quantizers, self.training)
        # A checkpoint holds one block's operands at a time. See functional/feed_forward.py for the exception.
        checkpointed = under_checkpoint()
        recast = after is not None and not compiling if checkpointed else state.recasts(self, parameters[0])
        plan = plan_for(
            quantizers, x, parameters, after,
            one_output=one_output, recast_in_backward=recast, checkpointed=checkpointed,
            casts_operands=state.own_forward is not None,
        )  # fmt: skip
        source = state.weight_source(layers, parameters, cast, plan)
        for operand in (x, parameters[0]) if isinstance(source, CastEachCall) else (x,):
            if type(operand) is not Tensor and type(operand) is not nn.Parameter:
                _require_castable(operand)
        return LinearCall(plan, source, scales, grad_scales)

    def _calibrate(self, x: Tensor) -> Tensor:
        """Records amaxes where the GEMM does not: in high precision, or under a recipe without history."""
        own_x, (weight, bias), sharded = local_operands((self,), x)
        output_dtype(x.dtype, weight.dtype if self._fp8.own_forward is None else x.dtype, autocast_dtype(own_x))
        _, scales, grad_scales = self._enter((self,), x.device, self._fp8.quantizers(), self.training)
        if local.frame.enabled:
            call = self._fp8_call((self,), own_x, (weight, bias), sharded is not None)
            y = shaped_like(linear(as_matrix(own_x), (weight, bias), call, None)[0], own_x)
        else:
            y = super().forward(x) if sharded is None else F.linear(own_x, weight, bias)
        y = observe(as_matrix(own_x), weight, y, scales, grad_scales)
        return y if sharded is None else sharded.output(y, x, self)

    def _fp8_can_fuse(self, layers: Sequence[Any], x: Tensor, then: Any = ...) -> bool:
        frame, first, count = local.frame, self._fp8.scales, len(layers)
        quantizers, every = self._fp8.quantizers(), layers if then is ... else [*layers, then]
        if not (frame.enabled and quantizers.symmetric) or frame.calibrating:
            return False
        if count > 1 and (first.stack is None or first.stack.size != count):
            return False
        for position, layer in enumerate(every):
            if not isinstance(layer, FP8Layer):
                return False
            scales, own_forward = layer._fp8.scales, layer._fp8.own_forward
            is_new_class = position == 0 or type(layer) is not type(self)
            if own_forward is None and is_new_class and not layer._fp8_has_stock_forward():
                return False
            if own_forward is not None and own_forward.result_dtype(layer, x) != (autocast_dtype(x) or x.dtype):
                return False
            if scales.tables is not first.tables or scales.quantizers != first.quantizers:
                return False
            if count > 1 and position < count and (scales.stack is not first.stack or scales.position != position):
                return False
        weights = []
        for position, weight in enumerate(parameters_of(every)[: len(every)]):
            weights.append(weight if type(weight) is nn.Parameter else local_part(weight))
            if weights[-1].shape[0 if position < count else 1] % quantizers.weight.alignment:
                return False
        return count == 1 or stack_alike(weights[:count])

    def _fp8_takes_adapters(self) -> bool:
        quantizers, by_rows = self._fp8.quantizers(), (Granularity.TENSOR, Granularity.ROW, Granularity.BLOCK_1X128)
        return self._fp8.fuse and quantizers.input.granularity in by_rows and quantizers.grad.granularity in by_rows

    def _scaled(self) -> Collection[Any]:
        return (self,)

    def _replicate_for_data_parallel(self) -> Any:
        if local.frame.enabled or local.frame.calibrating:
            raise StateError("nn.DataParallel runs its replicas outside the block; use DistributedDataParallel.")
        return super()._replicate_for_data_parallel()


def is_frozen(layer: nn.Module) -> bool:
    """Of a linear layer. The frozen kind is defined above this package, in inference/linear.py."""
    return isinstance(layer, LinearLayer) and not isinstance(layer, FP8Layer)


def _require_castable(tensor: Tensor) -> None:
    if not (is_plain(tensor) or isinstance(tensor, (Float8Tensor, GatheredWeight, ShardedWeight))):
        raise InputError(f"An FP8 layer cannot multiply a {type(tensor).__name__}; pass a plain tensor, or skip it.")


class Linear(FP8Layer, nn.Linear):
    """An nn.Linear that computes in FP8 inside `fp8_autocast`, and exactly as nn.Linear outside it."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Linear.__init__(self, in_features, out_features, bias, device, dtype)
        self._fp8 = LayerState(LayerScales(ModelScales([("", out_features, in_features)]), 0, self.weight.device))
        self._fp8.link(self)

    def _get_name(self) -> str:
        return "FP8Linear"
