"""Where a linear layer's FP8 weight comes from. Each source gives it for forward, and what backward needs of it.

A float32 weight is first rounded to the type that the layer computes in, as autocast rounds it. Otherwise training
would rely on updates too small for bf16, which the saved model then lacks. A scale that is a power of two magnifies
them too: one bf16 number in 16 then lies halfway between two FP8 numbers, and the least update decides the tie.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.cast import ScaleAccess, fill_cache_op, record, transpose_op
from ..kernels.enums import Granularity, ProducerKind, Role
from ..kernels.producers import narrowed_to
from ..kernels.quantized import Quantized, joined_bytes, to_layout
from ..kernels.stored import stored_granularity
from ..process import process
from ..quantizers.per_tensor import PerTensorQuantizer
from ..runtime.memory import allocated_bytes, free_bytes
from ..scaling.weight_cache import CacheBuffers, watch_optimizers
from ..torch_private import version
from .plan import LinearPlan
from .saved import NOT_SAVED, Saved, quantize_and_save

BothPasses = tuple[Quantized, Saved]


class CastEachCall:
    def quantize(self, weights: Sequence[Tensor], plan: LinearPlan, scales: ScaleAccess | None) -> BothPasses:
        stack, recast = narrowed_to(weights, plan.out_dtype), plan.recast_in_backward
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
        buffers = self.buffers if torch.compiler.is_dynamo_compiling() else [buffer.data for buffer in self.buffers]
        stack, settings = narrowed_to(weights, plan.out_dtype), (quantizer.policy, quantizer.target, table, rows)
        fill_cache_op(stack.tensors, stack.variant, *settings, Role.WEIGHT, self.refresh, *buffers)
        record(scales, Role.WEIGHT, stats)
        return Quantized(data, stats, Granularity.TENSOR), Saved((stats, data_t)) if plan.grads.input else NOT_SAVED


class CastsForGeneration:
    """The FP8 weights of one `generate`. They take at most half of the free memory, and go when that runs short."""

    def __init__(self) -> None:
        watch_optimizers()
        self.casts: dict[Hashable, tuple[object, BothPasses]] = {}  # each with the state of its parameters
        self.room: dict[torch.device, float] = {}  # the allocated bytes up to which they stay

    def make_room(self) -> None:
        """Before each step, since the KV cache grows."""
        if self.casts and any(allocated_bytes(device) > limit for device, limit in self.room.items()):
            self.casts, self.room = {}, dict.fromkeys(self.room, 0.0)

    def has_room(self, weights: Sequence[Tensor]) -> bool:
        device = weights[0].device
        if device not in self.room:
            self.room[device] = allocated_bytes(device) + free_bytes(device) / 2
        return allocated_bytes(device) + sum(map(Tensor.numel, weights)) < self.room[device]


class CastOnce(NamedTuple):
    generation: CastsForGeneration
    layers: Hashable

    def quantize(self, weights: Sequence[Tensor], plan: LinearPlan, scales: ScaleAccess | None) -> BothPasses:
        key, casts = (self.layers, plan.quantizers, plan.out_dtype, plan.grads.input), self.generation.casts
        state = (
            process.weight_changes,
            [(weight.data_ptr(), weight.is_inference() or version(weight)) for weight in weights],
        )
        if key in casts and casts[key][0] == state:
            return casts[key][1]
        cast = CAST_EACH_CALL.quantize(weights, plan._replace(recast_in_backward=False), scales)
        if self.generation.has_room(weights):
            casts[key] = state, cast
        return cast


class GatheredInFP8(NamedTuple):
    """As FSDP2's all-gather brings it. FSDP2 frees these tensors after forward, and fills them again for backward."""

    parts: list[Tensor]
    stats: Tensor  # the siblings of a stack have agreed on one scale
    recast: bool

    def quantize(self, weights: Sequence[Tensor], plan: LinearPlan, scales: ScaleAccess | None) -> BothPasses:
        record(scales, Role.WEIGHT, self.stats)
        data, cols = self.parts[0], self.parts[0].shape[1]
        if len(self.parts) > 1 or cols % 16:
            as_bytes = joined_bytes(self.parts).view(torch.uint8)
            data = (torch.constant_pad_nd(as_bytes, (0, -cols % 16)) if cols % 16 else as_bytes).view(data.dtype)
        weight_t = NOT_SAVED
        if plan.grads.input and (self.recast or (plan.checkpointed and plan.recast_in_backward)):
            weight_t = Saved((self.stats, *self.parts), ProducerKind.ROWS)
        elif plan.grads.input:  # this copy outlives the gather, and so must its scale
            weight_t = Saved((self.stats.clone(), transpose_op(self.parts, cols, None)))
        return Quantized(data, self.stats, Granularity.TENSOR), weight_t


class FrozenWeight(NamedTuple):
    """As kernels/stored.py describes it. Its scales do not suit the transpose, which backward therefore casts anew."""

    parts: list[Tensor]  # backward joins them again, since FSDP2 frees them in between
    scale: Tensor

    def is_in_blocks(self) -> bool:
        return self.scale.dim() > 1 and self.scale.shape[0] < self.parts[0].shape[0]

    def quantize(self, weights: Sequence[Tensor], plan: LinearPlan, scales: ScaleAccess | None) -> BothPasses:
        data, scale = joined_bytes(self.parts), self.scale
        granularity, weight_t = stored_granularity(data, scale), NOT_SAVED
        if plan.grads.input:
            weight_t = Saved((None, *self.parts, scale), ProducerKind.STORED, granularity)
        if granularity == Granularity.BLOCK_128X128 and scale.shape[1] % 4:
            scale = to_layout(scale, granularity, len(data))
        return Quantized(data, scale, granularity), weight_t
