"""The private parts of FSDP2 that the FP8 all-gather relies on.

FSDP2's all-gather hooks assume that a weight always travels in one form, and allocate its buffer once. Ours travels
in FP8 or in high precision, so it tells FSDP2 before each gather which buffer to fill.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


def is_managed(module: nn.Module) -> bool:
    """Whether fully_shard has been applied to the module or to one that holds it."""
    return getattr(module, "_is_fsdp_managed_module", False)


def _all_parameters() -> Iterator[tuple[object, Any]]:
    from torch.distributed._composable_state import _module_state_mapping

    for held in list(_module_state_mapping.values()):
        state = held() if isinstance(held, weakref.ref) else held
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for group in groups:
            yield from ((group, record) for record in (group.fsdp_params if group is not None else ()))


class Managed:
    """FSDP2's record of one layer's weight."""

    def __init__(self, unit: object, record: Any) -> None:
        self.unit = unit  # the parameters that are gathered together
        self._record, self._storage, self._generation = record, None, 0
        self.device: torch.device = record.device
        self.shape: torch.Size = record._orig_size
        self.shard_shape: torch.Size = record.padded_sharded_param_size
        self.shard_dim: int = record.fsdp_placement.dim
        self.group: Any = record.mesh_info.shard_process_group
        self.reshards_partly: bool = record.post_forward_mesh_info not in (None, record.mesh_info)

    @classmethod
    def find(cls, layer: Any) -> Managed | None:
        module, name = layer._home()
        for unit, record in _all_parameters():
            if record._module_info.module is module and record._module_info.param_name == name:
                return cls(unit, record)
        return None

    @property
    def shard(self) -> Any:
        return self._record.sharded_param._local_tensor

    @property
    def compute_dtype(self) -> torch.dtype:
        return self._record.mp_policy.param_dtype or self.shard.dtype

    @property
    def generation(self) -> int:
        """Goes up on all ranks when FSDP2 takes the shard in anew, which gives only those that pad a new tensor."""
        if self._storage is not self._record._sharded_param_data:
            self._storage, self._generation = self._record._sharded_param_data, self._generation + 1
        return self._generation

    def gather_into(self, buffer: Tensor) -> None:
        self._record.all_gather_outputs, self._record._unsharded_inner_tensors = [buffer], []

    def free_at_reshard(self, buffer: Tensor) -> None:
        self._record._unsharded_inner_tensors.append(buffer)
