"""Where a linear layer's FP8 weight comes from. Each source gives it for forward, and what backward needs of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.cast import ScaleAccess, fill_cache_op, record, transpose_op
from ..kernels.enums import Granularity, ProducerKind, Role
from ..kernels.producers import Producer
from ..kernels.quantized import Quantized, to_layout
from ..kernels.stored import stored_granularity
from ..quantizers.per_tensor import PerTensorQuantizer
from ..scaling.weight_cache import CacheBuffers
from .plan import LinearPlan
from .saved import NOT_SAVED, Saved, quantize_and_save

BothPasses = tuple[Quantized, Saved]


class CastEachCall:
    def quantize(self, weights: Sequence[Tensor], plan: LinearPlan, scales: ScaleAccess | None) -> BothPasses:
        stack, recast = Producer(list(weights)), plan.recast_in_backward
        return quantize_and_save(stack, Role.WEIGHT, plan.quantizers, scales, plan.grads.input, recast)


CAST_EACH_CALL = CastEachCall()


class CachedWeight(NamedTuple):
    """Cast by the first micro-batch, and reused by the others."""

    buffers: CacheBuffers
    refresh: Tensor
    quantizer: PerTensorQuantizer

    def quantize(self, weights: Sequence[Tensor], plan: LinearPlan, scales: ScaleAccess | None) -> BothPasses:
        quantizer, (data, data_t, stats) = self.quantizer, self.buffers
        table, rows = (None, None) if scales is None else (scales.table, scales.rows)
        # An earlier call's backward may still hold these, and only a changed weight makes them stale for it.
        buffers = self.buffers if torch.compiler.is_dynamo_compiling() else [one.data for one in self.buffers]
        fill_cache_op(
            list(weights), quantizer.policy, quantizer.target, table, rows, Role.WEIGHT, self.refresh, *buffers
        )
        record(scales, Role.WEIGHT, stats)
        return Quantized(data, stats, Granularity.TENSOR), Saved((stats, data_t)) if plan.grads.input else NOT_SAVED


class GatheredInFP8(NamedTuple):
    """As FSDP2's all-gather brings it. FSDP2 frees these tensors after forward, and fills them again for backward."""

    parts: list[Tensor]
    stats: Tensor  # the siblings of a stack have agreed on one scale
    recast: bool

    def quantize(self, weights: Sequence[Tensor], plan: LinearPlan, scales: ScaleAccess | None) -> BothPasses:
        record(scales, Role.WEIGHT, self.stats)
        data, cols = self.parts[0], self.parts[0].shape[1]
        if len(self.parts) > 1 or cols % 16:
            as_bytes = torch.cat([part.view(torch.uint8) for part in self.parts])
            data = (torch.constant_pad_nd(as_bytes, (0, -cols % 16)) if cols % 16 else as_bytes).view(data.dtype)
        weight_t = NOT_SAVED
        if plan.grads.input and (self.recast or (plan.checkpointed and plan.recast_in_backward)):
            weight_t = Saved((self.stats, *self.parts), ProducerKind.ROWS)
        elif plan.grads.input:  # this copy outlives the gather, and so must its scale
            weight_t = Saved((self.stats.clone(), transpose_op(self.parts, cols, None)))
        return Quantized(data, self.stats, Granularity.TENSOR), weight_t


class FrozenWeight(NamedTuple):
    """As kernels/stored.py describes it. Its scales do not suit the transpose, which backward therefore casts anew."""

    data: Tensor
    scale: Tensor

    def quantize(self, weights: Sequence[Tensor], plan: LinearPlan, scales: ScaleAccess | None) -> BothPasses:
        (data, scale), granularity = self, stored_granularity(*self)
        weight_t = Saved((None, data, scale), ProducerKind.STORED, granularity) if plan.grads.input else NOT_SAVED
        if granularity != Granularity.BLOCK_128X128:
            scale = scale.flatten()
        elif scale.shape[1] % 4:
            scale = to_layout(scale, granularity, len(data))
        return Quantized(data, scale, granularity), weight_t
