"""One weight's all-gather: the scale that its shards agree on, and the form in which they travel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import state
from ..errors import StateError
from ..formats import E4M3
from ..functional.stage import scheme_of
from ..kernels import layout as L
from ..kernels import ops
from ..recipe import Rule
from ..tensor.weights import GatheredWeight
from ..torch_private import bookkeeping, in_backward, version
from .fsdp_private import Managed

FP8, PRECISE = "fp8", "precise"
# Where the probe holds the amax, and a value that underflows if a shard's values do. The guard samples both places.
PROBE_AMAX, PROBE_SMALL, PROBE_WIDTH = 0, 4, 8
SMALL = 2.0**-20


@functools.cache
def _optimizer_steps() -> list[int]:
    count = [0]

    def on_step(*_: Any) -> None:
        count[0] += 1

    register_optimizer_step_post_hook(on_step)
    return count


def _rule_now(layer: Any) -> Rule | None:
    """The weight's rule, if the open block lets it travel in FP8."""
    level, scheme = state.local.level, scheme_of(layer._fp8_site)
    per_tensor = scheme.weight.granularity == L.TENSOR and scheme.symmetric
    return scheme.weight if level.enabled and not level.calibrating and per_tensor else None


def _is_allocated(buffer: Tensor) -> bool:
    return buffer.untyped_storage().size() >= buffer.nbytes


class Gatherer:
    def __init__(self, recompute: bool) -> None:
        self.recompute = recompute
        self.is_attached = False

    def attach(self, layer: Any) -> None:
        if self.is_attached:
            return
        if (managed := Managed.find(layer)) is None:
            raise StateError("This model's weights are not sharded yet; call fully_shard after enable_fp8_all_gather.")
        if managed.reshards_partly:
            raise StateError("FSDP2 cannot gather in FP8 with an integer reshard_after_forward; pass True or False.")
        self.managed, self.is_attached = managed, True
        with bookkeeping():
            # The stored scale that all ranks agree on, as a table of one slot, and the whole weight in miniature.
            self.table = torch.zeros(1, 1, L.SLOT_WIDTH, dtype=torch.float32, device=managed.device)
            self.probe = self.table.new_zeros(1, PROBE_WIDTH)
            self.first_row = self.table.new_zeros(1, dtype=torch.int32)
        self.target = self.measured_target = E4M3.max  # of the last block, and of the last measurement
        self.measured_for: Any = None
        self.precomputed_for: Any = None
        self.info: Tensor | None = None
        self.buffers: dict[str, Tensor] = {}
        self.arriving: set[str] = set()
        self.backward_needs: set[str] = set()
        self.latest = PRECISE  # what the last forward got; it may have been gathered early, with gradients off
        self.needs_since = -1

    def contents(self) -> tuple[Any, ...]:
        """Changes whenever the shard does."""
        shard = self.managed.shard
        return self.managed.generation, shard.writes[0], 0 if shard.plain.is_inference() else version(shard.plain)

    def note_need(self, form: str) -> None:
        """Backward must get every form that a forward since the last optimizer step has used."""
        self.latest = form
        if state.gradients_on():
            if self.needs_since != _optimizer_steps()[0]:
                self.backward_needs, self.needs_since = set(), _optimizer_steps()[0]
            self.backward_needs.add(form)

    def _choose_scale(self, layer: Any, shard: Tensor, rule: Rule, dtype: torch.dtype) -> None:
        self.target = rule.target
        if self.precomputed_for != self.contents():
            measure([(layer, shard)])
        probe = self.probe.clone()
        probe[:, PROBE_AMAX] = probe[:, PROBE_AMAX].to(dtype)
        if self.measured_target != rule.target:  # underflow was counted under another margin
            probe[:, PROBE_SMALL] = probe[:, PROBE_AMAX] * SMALL
        # The amax is known before the cast, so the guard is free, and always on.
        stored = (self.table, self.first_row) if rule.policy < L.CURRENT else (None, None)
        policy = L.GUARDED if rule.policy < L.CURRENT else rule.policy
        self.info = ops.cast_tensor([probe], L.ROWS, 0, 0, E4M3.code, policy, rule.target, *stored, 0)[2]

    def _cast(self, values: Tensor) -> Tensor:
        data = ops.cast_fixed([values], L.ROWS, 0, L.WANT_ROW, E4M3.code, self.info, None)[0]
        return data.view(torch.uint8)[:, : values.shape[1]]

    def _to_shard_shape(self, part: Tensor) -> Tensor:
        missing = self.managed.shard_shape[0] - part.shape[0]
        return (F.pad(part, (0, 0, 0, missing)) if missing else part).contiguous()

    def _make_buffers(self, dtype: torch.dtype) -> None:
        size = self.managed.shard_shape.numel() * self.managed.group.size()
        for form, kind in ((FP8, torch.uint8), (PRECISE, dtype)):
            self.buffers[form] = self.table.new_empty(size, dtype=kind)
        shape = self.managed.shape
        self.whole = {form: buffer[: shape.numel()].view(shape) for form, buffer in self.buffers.items()}
        self.fp8_data, self.whole_info = self.whole[FP8].view(E4M3.dtype), self.table.new_zeros(4)
        for buffer in self.buffers.values():
            buffer.untyped_storage().resize_(0)

    def send(self, layer: Any, shard: Tensor, dtype: torch.dtype) -> Tensor:
        """This rank's part of the all-gather. In backward it has the form and the scale that it had in forward."""
        self.attach(layer)
        rule = _rule_now(layer)
        form = PRECISE if rule is None else FP8
        regathering = in_backward() and bool(self.buffers)
        self.arriving = self.backward_needs | {self.latest} if regathering else {form}
        with bookkeeping():
            if not self.buffers:
                self._make_buffers(dtype)
            if rule is not None and not regathering:
                self._choose_scale(layer, shard, rule, dtype)
            self.managed.gather_into(self.buffers[PRECISE if PRECISE in self.arriving else FP8])
            return self._to_shard_shape(shard.to(dtype) if PRECISE in self.arriving else self._cast(shard.to(dtype)))

    def _allocate(self, form: str) -> Tensor:
        """A form that FSDP2 did not gather, to be written without invalidating what autograd has saved."""
        buffer = self.buffers[form]
        buffer.untyped_storage().resize_(buffer.nbytes)
        self.managed.free_at_reshard(buffer)
        return self.whole[form].data

    def receive(self, parameter: Any) -> Any:
        in_fp8 = PRECISE not in self.arriving
        if not in_backward():
            self.note_need(FP8 if in_fp8 else PRECISE)
        if FP8 in self.arriving and self.info is not None:
            with bookkeeping():
                self.whole_info.data.copy_(self.info)
                if not in_fp8:
                    self._allocate(FP8).copy_(self._cast(self.whole[PRECISE]))
        if parameter is not None:
            getattr(parameter, "_local_tensor", parameter).in_fp8 = in_fp8
            return None
        forms = {"fp8_data": self.fp8_data, "info": self.whole_info, "precise": self.whole[PRECISE], "in_fp8": in_fp8}
        return GatheredWeight(self.whole[PRECISE].dtype, recompute=self.recompute, fetch=self.fetch, **forms), []

    def fetch(self) -> None:
        """Gathers the precise weight if FSDP2 has kept the FP8 one from an earlier forward, as it does for the root."""
        if _is_allocated(self.buffers[PRECISE]):
            return
        if not _is_allocated(self.buffers[FP8]):
            raise StateError("This weight has been resharded; read it from the layer again, or call unshard() first.")
        managed = self.managed
        with bookkeeping():
            part = self._to_shard_shape(managed.shard.plain.to(managed.device, self.whole[PRECISE].dtype))
            parts = [torch.empty_like(part) for _ in range(managed.group.size())]
            dist.all_gather(parts, part, group=managed.group)
            self._allocate(PRECISE).copy_(torch.cat(parts, managed.shard_dim)[: managed.shape[0]])


def _measure_shard(layer: Any, shard: Tensor) -> Tensor:
    gatherer, site = layer._fp8_gatherer, layer._fp8_site
    # An unchanged weight keeps its scale, so that any backward pass still to come regathers the very same bytes.
    now = gatherer.contents(), _optimizer_steps()[0]
    if gatherer.measured_for != now:
        gatherer.table.copy_(site.bank.forward.slots[site.row, L.WEIGHT])
        gatherer.measured_for = now
    gatherer.measured_target, stored = gatherer.target, (gatherer.table, gatherer.first_row, 0)
    shard = shard.to(gatherer.managed.device)
    return ops.cast_tensor([shard], L.ROWS, 0, 0, E4M3.code, L.GUARDED, gatherer.target, *stored)[2]


def measure(shards: Sequence[tuple[Any, Tensor]]) -> None:
    """One all-reduce tells every rank what the guard needs to know of these layers' whole weights.

    If over an eighth of a weight underflows, so does over an eighth of some shard, so one flag for each is enough.
    """
    infos = torch.stack([_measure_shard(layer, shard) for layer, shard in shards])
    gatherers = [layer._fp8_gatherer for layer, _ in shards]
    slots = torch.cat([one.table for one in gatherers])
    status, scale = infos[:, L.INFO_STATUS], slots[:, 0, L.SCALE]
    amax = torch.where(status == L.NONFINITE, torch.inf, infos[:, L.INFO_AMAX])
    facts = torch.stack([amax, (status == L.UNDERFLOW).float(), scale, -scale, slots[:, 0, L.TARGET]])
    dist.all_reduce(facts, dist.ReduceOp.MAX, group=gatherers[0].managed.group)
    amax, underflows, highest, lowest, target = facts[0], facts[1], facts[2], -facts[3], facts[4]
    slots[:, 0, L.SCALE], slots[:, 0, L.TARGET] = lowest, target
    probes = slots.new_zeros(len(shards), PROBE_WIDTH)
    probes[:, PROBE_AMAX] = amax
    probes[:, PROBE_SMALL] = torch.where((underflows > 0) | (highest != lowest), amax * SMALL, 0.0)
    torch._foreach_copy_([one.table for one in gatherers], slots.split(1))
    torch._foreach_copy_([one.probe for one in gatherers], probes.split(1))
