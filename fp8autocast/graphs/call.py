"""A call of a module, split into the tensors that change from call to call and all that a graph takes as fixed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..frames import local
from ..fusions.tracing.guards import is_constant
from ..torch_private import tree_flatten, tree_unflatten
from .capturable import NotCapturable


class Place(NamedTuple):
    """Stands for one of a tree's tensors."""

    position: int


class Tree(NamedTuple):
    """Nested arguments or results, without their tensors."""

    leaves: tuple[Any, ...]
    structure: Any

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        return tree_unflatten(
            [tensors[leaf.position] if type(leaf) is Place else leaf for leaf in self.leaves], self.structure
        )


def split(value: Any, device: torch.device, verb: str) -> tuple[Tree, list[Tensor]]:
    """A tensor that occurs twice is listed once."""
    (leaves, structure), places = tree_flatten(value), dict[Tensor, Place]()
    for position, leaf in enumerate(leaves):
        if type(leaf) in (Tensor, nn.Parameter) and leaf.device == device and leaf.layout == torch.strided:
            if leaf.is_nested:
                raise NotCapturable(f"it {verb} a nested tensor")
            leaves[position] = places.setdefault(leaf, Place(len(places)))
        elif not is_constant(leaf):
            where = f" on {leaf.device}" if isinstance(leaf, Tensor) else ""
            raise NotCapturable(f"it {verb} a {type(leaf).__name__}{where}")
    return Tree(tuple(leaves), structure), list(places)


def autocast_state(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _settings(device: torch.device) -> tuple[Hashable, ...]:
    """All outside the module that chooses its kernels."""
    frame, cuda = local.frame, torch.backends.cuda
    return (
        *(frame.recipe, frame.recording, frame.caches_weights, frame.group, autocast_state(device)),
        *(torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled(), cuda.matmul.fp32_precision),
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
    )


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Tree  # of (args, kwargs)
    tensors: list[Tensor]
    kind: Hashable  # all but the tensors' sizes
    signature: Hashable  # calls with the same one can share a graph

    @staticmethod
    def of(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], device: torch.device) -> Call:
        arguments, tensors = split((args, kwargs), device, "is given")
        constants = tuple([(type(leaf), leaf) for leaf in arguments.leaves])
        types = tuple([(tensor.dtype, tensor.requires_grad) for tensor in tensors])
        kind: Any = constants, repr(arguments.structure), types, _settings(device)
        signature: Any = kind, *[(tensor.shape, tensor.stride()) for tensor in tensors]
        return Call(function, arguments, tensors, kind, signature)

    def detached(self) -> Call:
        return self._replace(tensors=[tensor.detach().requires_grad_(tensor.requires_grad) for tensor in self.tensors])

    def run(self, tensors: Sequence[Tensor]) -> Any:
        args, kwargs = self.arguments.filled(tensors)
        return self.function(*args, **kwargs)
