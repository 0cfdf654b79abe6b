"""Finds what a CUDA graph cannot hold, before CUDA does, since its own refusal is hard to recover from."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..torch_private import TorchDispatchMode, tensors_in

aten = torch.ops.aten
_COPIES = aten._to_copy.default, aten.copy_.default
_INDEXING = aten.index.Tensor, aten.index_put_.default, aten.index_put.default


class NotCapturable(BaseException):
    """Says why, in words for `summary`. It is no Exception, which the model's own code might catch."""

    def __init__(self, reason: str, passing: bool = False) -> None:
        super().__init__(reason)
        self.passing = passing  # later calls may well be replayed, so it is worth no warning


def _waits_for_device(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if op in _INDEXING:
        by_mask = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        return by_mask and (op is aten.index.Tensor or args[2].numel() > 1)
    by_data = torch.Tag.dynamic_output_shape in op.tags and "output_size" not in kwargs
    return by_data or torch.Tag.data_dependent_output in op.tags


class OnlyDeviceWork(TorchDispatchMode):
    """Raises ahead of an op that needs the host."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo runs a compiled block eagerly, now and ever after

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        devices = {tensor.device.type for tensor in tensors_in((args, kwargs))}
        devices |= {kwargs["device"].type} if kwargs.get("device") else set()
        if self.device.type in devices and _waits_for_device(op, args, kwargs):
            raise NotCapturable(f"its forward waits for the GPU in {op.overloadpacket}")
        if op in _COPIES and {"cpu", "cuda"} <= devices:
            raise NotCapturable("its forward copies between the CPU and the GPU")
        if torch.Tag.nondeterministic_seeded in op.tags and self.device.type not in devices:
            raise NotCapturable("its forward draws random numbers on the CPU")
        return op(*args, **kwargs)


def require_known_leaves(outputs: list[Tensor], leaves: Collection[Tensor]) -> None:
    """A graph could not pass a gradient on to any other tensor."""
    known, waiting, seen = set(map(id, leaves)), [output.grad_fn for output in outputs], set()
    found = [output for output in outputs if output.requires_grad and output.is_leaf]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            found += [node.variable] if hasattr(node, "variable") else []
    if not all(id(leaf) in known for leaf in found):
        raise NotCapturable("its forward uses a tensor that trains, and is neither an argument nor its own parameter")
