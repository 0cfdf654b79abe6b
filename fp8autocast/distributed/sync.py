"""Makes the ranks' scaling state equal before it is saved."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..autocast import as_process_group
from ..nn.layers import model_scales_of
from ..saving import converted_layers
from ..scaling import reduction
from ..torch_private import bookkeeping


def sync_meta(model: nn.Module, group: Any = None) -> None:
    """Reduces the amaxes gathered since the last update, without updating, so that one rank's file resumes all.

    Call it on every rank of the group. `None` stands for the groups that the model's blocks were given; if there
    were none it does nothing, and each rank's state stays its own.
    """
    converted_layers(model)
    group, all_scales = None if group is None else as_process_group(group), model_scales_of(model)
    if group is None:
        work = [(process_group, [scales]) for scales in all_scales for process_group in reduction.groups_of(scales)]
    else:
        reduction.require_same_layout(all_scales, group)
        work = [(group, all_scales)]
    with bookkeeping():
        for process_group, members in work:
            reduction.reduce_pending([reduction.Binding.of(scales) for scales in members], process_group)
