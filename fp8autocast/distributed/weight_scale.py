"""The scale that a weight's shards agree on before they travel in FP8. The siblings of a stack agree on one too."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..formats import E4M3
from ..kernels.cast import NO_OUTPUTS, ScaleAccess, cast_tensor
from ..kernels.enums import SLOT_WIDTH, Policy, Role, Slot, Stat, Status
from ..kernels.producers import Producer
from ..nn.layer_state import LayerState
from ..process import process
from ..quantizers.per_tensor import PerTensorQuantizer
from ..torch_private import version
from ..torch_private.fsdp import Managed

# No rank holds a whole weight, so the guard judges a few numbers in its place: the weight's amax, and a value small
# enough to underflow if any shard's values do. They lie in columns that the guard samples.
AMAX_AT, SMALL_AT, SUMMARY_WIDTH = 0, 4, 8
SMALL = 2.0**-20


class WeightScale:
    def __init__(self, layers: Sequence[LayerState], shards: Sequence[Managed]) -> None:
        self.layers, self.shards, self.group = layers, shards, shards[0].group
        with torch.inference_mode(False):
            # The stored scales as all ranks agree on them, with a row for each sibling.
            self.table = torch.zeros(len(shards), 1, SLOT_WIDTH, dtype=torch.float32, device=shards[0].device)
            self.summary = self.table.new_zeros(len(shards), SUMMARY_WIDTH)
            self.stored = ScaleAccess(
                self.table, None, torch.arange(len(shards), dtype=torch.int32).to(self.table.device)
            )
        self.quantizer: PerTensorQuantizer | None = None  # of the last block
        self.dtype = shards[0].compute_dtype  # to which that block rounded the weights
        self.measured_target = E4M3.max
        self._stats: Tensor | None = None  # for that quantiser and the last measurement
        self.measured_for: object = None
        self.precomputed_for: object = None
        self._unsent: set[Managed] = set()  # the siblings that this gather has yet to send

    def contents(self) -> list[tuple[int, int, int]]:
        """Changes whenever a shard does."""
        shards = [(managed.generation, managed.shard.writes, managed.shard.plain) for managed in self.shards]
        return [
            (generation, writes[0], 0 if shard.is_inference() else version(shard))
            for generation, writes, shard in shards
        ]

    def choose(self, shard: Managed, quantizer: PerTensorQuantizer, dtype: torch.dtype) -> Tensor:
        """The stats to cast with. The amax is known before the cast, so the guard is free, and always on."""
        if shard not in self._unsent:
            if quantizer != self.quantizer:
                self.quantizer, self._stats = quantizer, None
            if dtype != self.dtype:
                self.dtype, self.precomputed_for = dtype, None
            if self.precomputed_for != self.contents():
                measure([self])
            self._unsent = set(self.shards)
        self._unsent.remove(shard)
        return self._judge(quantizer)

    def _judge(self, quantizer: PerTensorQuantizer) -> Tensor:
        if self._stats is None:
            summary = self.summary
            if self.measured_target != quantizer.target:  # underflow was counted under another margin
                summary = summary.clone()
                summary[:, SMALL_AT] = summary[:, AMAX_AT] * SMALL
            policy, stored = (Policy.GUARDED, self.stored) if quantizer.uses_history else (quantizer.policy, None)
            cast = cast_tensor(Producer([summary.view(1, -1)]), NO_OUTPUTS, E4M3.code, policy, quantizer.target, stored)
            self._stats = cast.matrix.scale
        return self._stats

    def finish_precomputing(self) -> None:
        """Done ahead, because forward is CPU-bound and the optimizer's step is not."""
        self.precomputed_for = self.contents()
        if self.quantizer is not None:
            self._judge(self.quantizer)

    def measure_shards(self) -> list[Tensor]:
        # An unchanged weight keeps its scale, so that any backward pass still to come regathers the very same bytes.
        now = self.contents(), process.optimizer_steps
        if self.measured_for != now:
            slots = [layer.scales.tables.forward.slots[layer.scales.row, Role.WEIGHT] for layer in self.layers]
            self.table[:, 0] = torch.stack(slots)
            self.measured_for = now
        self.measured_target, self._stats = E4M3.max if self.quantizer is None else self.quantizer.target, None
        shards = [Producer([managed.shard.plain.to(managed.device)]) for managed in self.shards]
        settings = NO_OUTPUTS, E4M3.code, Policy.GUARDED, self.measured_target, self.stored
        return [cast_tensor(shard, *settings).matrix.scale for shard in shards]


def measure(scales: Sequence[WeightScale]) -> None:
    """One all-reduce tells every rank what the guard needs to know of these whole weights.

    If over an eighth of a weight underflows, so does over an eighth of some shard, so one flag for each is enough.
    """
    stats = torch.stack([measured for scale in scales for measured in scale.measure_shards()])
    slots = torch.cat([scale.table for scale in scales])
    status, stored = stats[:, Stat.STATUS], slots[:, 0, Slot.SCALE]
    amax = torch.where(status == Status.NON_FINITE, torch.inf, stats[:, Stat.AMAX])
    facts = torch.stack([amax, (status == Status.UNDERFLOW).float(), stored, -stored, slots[:, 0, Slot.TARGET]])
    dist.all_reduce(facts, dist.ReduceOp.MAX, group=scales[0].group)
    amax, underflows, highest, negated_lowest, target = facts
    slots[:, 0, Slot.SCALE], slots[:, 0, Slot.TARGET] = -negated_lowest, target
    summaries, sizes = slots.new_zeros(len(slots), SUMMARY_WIDTH), [len(scale.shards) for scale in scales]
    summaries[:, SMALL_AT] = torch.where((underflows > 0) | (highest != -negated_lowest), amax * SMALL, 0.0)
    # The cast rounds a weight to the type that the model computes in, which can raise its amax.
    dtypes = [scale.dtype for scale in scales]
    if len(set(dtypes)) == 1:
        summaries[:, AMAX_AT] = amax.to(dtypes[0])
    else:
        summaries[:, AMAX_AT] = torch.cat(
            [part.to(to).float() for part, to in zip(amax.split(sizes), dtypes, strict=True)]
        )
    torch._foreach_copy_([scale.table for scale in scales], slots.split(sizes))
    torch._foreach_copy_([scale.summary for scale in scales], summaries.split(sizes))
