"""One weight's all-gather, and the form in which its shards travel."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from ..errors import StateError
from ..formats import E4M3
from ..frames import gradients_on, local
from ..functional.plan import autocast_dtype
from ..kernels.cast import cast_fixed
from ..kernels.producers import rounded_to
from ..process import process
from ..quantizers.per_tensor import PerTensorQuantizer
from ..scaling.weight_cache import watch_optimizers
from ..tensor.weights import GatheredWeight
from ..torch_private import bookkeeping, in_backward, local_tensor
from ..torch_private.fsdp import Managed
from .weight_scale import WeightScale

FP8, HIGH_PRECISION = "fp8", "precise"


def _quantizer_now(layer: Any) -> PerTensorQuantizer | None:
    """The weight's quantiser, if the open block lets it travel in FP8."""
    frame, quantizers = local.frame, layer._fp8.quantizers()
    per_tensor = quantizers.weight.per_tensor and quantizers.symmetric
    return quantizers.weight if frame.enabled and not frame.calibrating and per_tensor else None


def _gathered_together(layer: Any, managed: Managed) -> dict[Any, Managed]:
    """The layer's whole stack, if all of that travels in FP8 in one all-gather; or else the layer alone."""
    stack = layer._fp8.scales.stack
    siblings = [] if stack is None else [stack.layers[position]() for position in range(stack.size)]
    found = {
        sibling: Managed.find(sibling)
        for sibling in siblings
        if sibling is not None and sibling._fp8.gatherer is not None
    }
    together = {
        sibling: theirs for sibling, theirs in found.items() if theirs is not None and theirs.unit is managed.unit
    }
    return together if siblings and len(together) == len(siblings) else {layer: managed}


def _is_allocated(buffer: Tensor) -> bool:
    return buffer.untyped_storage().size() >= buffer.nbytes


class Gatherer:
    def __init__(self, recompute: bool) -> None:
        self.recompute = recompute
        self.is_attached = False

    def attach(self, layer: Any) -> Gatherer:
        if self.is_attached:
            return self
        if (managed := Managed.find(layer)) is None:
            raise StateError("This model's weights are not sharded yet; call fully_shard after enable_fp8_all_gather.")
        if managed.reshards_partly:
            raise StateError("FSDP2 cannot gather in FP8 with an integer reshard_after_forward; pass True or False.")
        watch_optimizers()
        members = _gathered_together(layer, managed)
        scale = WeightScale([sibling._fp8 for sibling in members], list(members.values()))
        for sibling, theirs in members.items():
            sibling._fp8.gatherer._begin(theirs, scale)
        return self

    def _begin(self, managed: Managed, scale: WeightScale) -> None:
        self.managed, self.scale, self.is_attached = managed, scale, True
        self.stats: Tensor | None = None
        self.stats_in_place: Tensor | None = None  # those that `whole_stats` is a copy of
        self.buffers: dict[str, Tensor] = {}
        self.arriving: set[str] = set()
        self.backward_needs: set[str] = set()
        self.latest = HIGH_PRECISION  # what the last forward got; it may have been gathered early, with gradients off
        self.needs_since = -1

    def note_need(self, form: str) -> None:
        """Backward must get every form that a forward since the last optimizer step has used."""
        self.latest = form
        if gradients_on():
            if self.needs_since != process.optimizer_steps:
                self.backward_needs, self.needs_since = set(), process.optimizer_steps
            self.backward_needs.add(form)

    def _cast(self, values: Tensor, stats: Tensor) -> Tensor:
        data = cast_fixed(rounded_to(values, self.scale.dtype), stats).data.view(torch.uint8)
        return data if data.shape == values.shape else data[:, : values.shape[-1]].reshape(values.shape)

    def _to_shard_shape(self, part: Tensor) -> Tensor:
        missing = self.managed.shard_shape[0] - part.shape[0]
        return (F.pad(part, (0, 0) * (part.dim() - 1) + (0, missing)) if missing else part).contiguous()

    def _make_buffers(self, dtype: torch.dtype) -> None:
        size = self.managed.shard_shape.numel() * self.managed.group.size()
        for form, kind in ((FP8, torch.uint8), (HIGH_PRECISION, dtype)):
            self.buffers[form] = torch.empty(size, dtype=kind, device=self.managed.device)
        shape = self.managed.shape
        self.whole = {form: buffer[: shape.numel()].view(shape) for form, buffer in self.buffers.items()}
        self.fp8_data = self.whole[FP8].view(E4M3.dtype)
        self.whole_stats = torch.zeros(4, dtype=torch.float32, device=self.managed.device)
        for buffer in self.buffers.values():
            buffer.untyped_storage().resize_(0)

    def send(self, layer: Any, shard: Tensor, dtype: torch.dtype) -> Tensor:
        """This rank's part of the all-gather. In backward it has the form and the scale that it had in forward."""
        self.attach(layer)
        quantizer = _quantizer_now(layer)
        form = HIGH_PRECISION if quantizer is None else FP8
        regathering = in_backward() and bool(self.buffers)
        self.arriving = self.backward_needs | {self.latest} if regathering else {form}
        with bookkeeping():
            if not self.buffers:
                self._make_buffers(dtype)
            if quantizer is not None and not regathering:
                autocast = autocast_dtype(shard) if dtype == torch.float32 else None
                self.stats = self.scale.choose(self.managed, quantizer, autocast or dtype)
            self.managed.gather_into(self.buffers[HIGH_PRECISION if HIGH_PRECISION in self.arriving else FP8])
            if HIGH_PRECISION in self.arriving or self.stats is None:
                return self._to_shard_shape(shard.to(dtype))
            return self._to_shard_shape(self._cast(shard, self.stats))

    def _allocate(self, form: str) -> Tensor:
        """A form that FSDP2 did not gather, to be written without invalidating what autograd has saved."""
        buffer = self.buffers[form]
        buffer.untyped_storage().resize_(buffer.nbytes)
        self.managed.free_at_reshard(buffer)
        return self.whole[form].data

    def receive(self, parameter: Any) -> Any:
        in_fp8 = HIGH_PRECISION not in self.arriving
        if not in_backward():
            self.note_need(FP8 if in_fp8 else HIGH_PRECISION)
        if FP8 in self.arriving and self.stats is not None and not (in_fp8 and self.stats is self.stats_in_place):
            with bookkeeping():
                self.whole_stats.data.copy_(self.stats)
                self.stats_in_place = self.stats
                if not in_fp8:
                    self._allocate(FP8).copy_(self._cast(self.whole[HIGH_PRECISION], self.stats))
        if parameter is not None:
            weight = local_tensor(parameter)
            weight.in_fp8, weight.rounded_to = in_fp8, self.scale.dtype
            return None
        precise = self.whole[HIGH_PRECISION]
        forms = {"fp8_data": self.fp8_data, "stats": self.whole_stats, "precise": precise, "in_fp8": in_fp8}
        settings = {"recast": self.recompute, "stack_agrees": len(self.scale.shards) > 1, "fetch": self.fetch}
        return GatheredWeight(precise.dtype, rounded_to=self.scale.dtype, **forms, **settings), []

    def fetch(self) -> None:
        """Gathers the weight in high precision, for a call that the FP8 one does not suit."""
        if _is_allocated(self.buffers[HIGH_PRECISION]):
            return
        if not _is_allocated(self.buffers[FP8]):
            raise StateError("This weight has been resharded; read it from the layer again, or call unshard() first.")
        managed = self.managed
        with bookkeeping():
            part = self._to_shard_shape(managed.shard.plain.to(managed.device, self.whole[HIGH_PRECISION].dtype))
            parts = [torch.empty_like(part) for _ in range(managed.group.size())]
            dist.all_gather(parts, part, group=managed.group)
            self._allocate(HIGH_PRECISION).copy_(torch.cat(parts, managed.shard_dim)[: managed.shape[0]])
