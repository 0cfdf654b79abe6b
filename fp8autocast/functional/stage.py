"""Where one call of a layer reads its scales and reports its amaxes: in eager mode, recomputed, or compiled."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .. import state
from ..errors import StateError
from ..hardware import is_capturing
from ..kernels import layout as L
from ..recipe import Scheme
from ..scaling.block import Block
from ..scaling.storage import Group, KeptWeight, Pinning, Site
from ..state import local
from ..torch_private import in_backward, in_function_forward

_TOOK_ANOTHER_PATH = (
    "A checkpointed function ran an FP8 layer when recomputed that it did not run the same way at first, "
    "so the original scales are unknown. Make it take the same path both times."
)


class Slots(NamedTuple):
    """Compiled forward passes read one table and report to another: a compiler may rerun only what changes nothing."""

    scales: Tensor  # the table that casts read
    sink: Tensor | None  # the table that they report to, if any
    layers: Tensor  # the rows of both


class Stage(NamedTuple):
    """One layer, or one stack of sibling layers, for the length of a call."""

    scheme: Scheme
    forward: Slots | None  # None where the recipe keeps no state
    backward: Slots | None
    recompute: bool
    kept: KeptWeight | None = None
    refresh: Tensor | None = None  # whether to cast into `kept` again; None uses it as it is

    def for_backward(self) -> Stage:
        return Stage(self.scheme, None, self.backward, self.recompute)


def scheme_of(site: Site) -> Scheme:
    return local.level.scheme if site.scheme is None else site.scheme


def is_delayed(scheme: Scheme) -> bool:
    return scheme.input.policy <= L.UNGUARDED


def refuse_foreign_recomputation(site: Site) -> None:
    """Other libraries' checkpoints are autograd functions that rerun the model in backward, unseen by the block."""
    if torch.compiler.is_dynamo_compiling() or not site.store.ran_in_foreign_function or local.replay is not None:
        return
    if in_backward():
        raise StateError(
            "An FP8 layer is being recomputed by a checkpoint that is not torch.utils.checkpoint, "
            "so its original scales are unknown. Use torch.utils.checkpoint.checkpoint."
        )
    if in_function_forward():
        site.store.ran_in_foreign_function = False


def _kept_weight(site: Site, group: Group, block: Block) -> tuple[KeptWeight | None, Tensor | None]:
    if local.replay is not None:
        if group not in block.kept:
            raise StateError(_TOOK_ANOTHER_PATH)
        return block.kept[group], None
    # New buffers leave the old ones to any backward pass that is still to come.
    renew = local.level.first_microbatch is True and group not in block.kept
    if group.kept is None or (renew and not (Pinning.on or is_capturing() or state.is_kept_for_compiled(group))):
        group.allocate_kept()
    if group.kept is not None:
        block.kept[group] = group.kept
    return group.kept, local.level.refresh_flag(site.bank)


def _eager_tables(site: Site, group: Group, block: Block, records: bool) -> tuple[Tensor, Tensor, Tensor]:
    bank = site.bank
    if local.replay is not None:
        if bank not in block.frozen:
            raise StateError(_TOOK_ANOTHER_PATH)
        # Reporting to the frozen copy runs the first pass's very ops, and records nothing twice.
        return block.frozen[bank], block.frozen[bank], bank.backward.slots
    if records:
        local.level.note_use(block, site.store, bank, group.layers)
    if local.regions:
        block.freeze(bank)
    return bank.forward.slots, bank.forward.slots, bank.backward.slots


def _compiled_tables(site: Site, records: bool) -> tuple[Tensor, Tensor, Tensor]:
    state.note_compiling()
    traced = site.bank.traced
    with torch.no_grad():
        (traced.recorded if records else traced.ran).add_(0)
    return traced.scales, traced.sink, traced.backward


def enter_stage(site: Site, group: Group, training: bool, may_keep: bool) -> Stage:
    """Tells the open block that the group's layers run now."""
    level, scheme = local.level, scheme_of(site)
    stateful = is_delayed(scheme) or level.calibrating
    records = level.recording and stateful and (training or level.calibrating or state.gradients_on())
    keeps = may_keep and level.keeps_weights and level.enabled
    keeps = keeps and scheme.weight.granularity == L.TENSOR and scheme.symmetric
    kept, refresh = None, None
    if torch.compiler.is_dynamo_compiling():
        scales, sink, gradients = _compiled_tables(site, records)
        if keeps:
            state.note_keeping(group.kind)
            kept, refresh = group.kept, site.bank.traced.refresh
    else:
        block = level.block
        if block is None:
            raise StateError("FP8 products run only inside `with fp8_autocast():`.")
        block.saw_fp8 = True
        if not local.regions and in_function_forward():
            site.store.ran_in_foreign_function = True
        scales, sink, gradients = _eager_tables(site, group, block, records)
        if keeps:
            kept, refresh = _kept_weight(site, group, block)
    forward = Slots(scales, sink if records else None, group.index) if stateful else None
    backward = None
    if scheme.grad.policy <= L.UNGUARDED or level.calibrating:
        backward = Slots(gradients, gradients if records else None, group.index)
    return Stage(scheme, forward, backward, site.recompute, kept, refresh)
