"""A layer whose weight is a DTensor: each rank multiplies its own shards, with its own scales."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..errors import InputError
from .linear import require_fitting
from .subclasses import forward_on_rank


class Split(NamedTuple):
    """How one dimension of the mesh divides the product."""

    x: Placement
    bias: Placement
    y: Placement
    x_grad: Placement
    weight_grad: Placement
    bias_grad: Placement


def _split(weight: Placement, x: Placement, last: int) -> Split:
    if type(weight) is Shard and weight.dim == 0:
        return Split(Replicate(), weight, Shard(last), Partial(), weight, weight)
    if type(weight) is Shard:
        return Split(Shard(last), Replicate(), Partial(), Shard(last), weight, Replicate())
    if not weight.is_replicate():
        raise InputError(f"The weight is placed as {weight!r}; an FP8 layer needs Shard or Replicate.")
    if type(x) is Shard and x.dim != last:
        return Split(x, weight, x, x, Partial(), Partial())
    return Split(weight, weight, weight, weight, weight, weight)


def _own_part(tensor: DTensor, placements: list[Placement], gradient: list[Placement]) -> Tensor:
    if list(tensor.placements) != placements:
        tensor = tensor.redistribute(placements=placements)
    return tensor.to_local(grad_placements=gradient)


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    return tuple(strides)


def _require_distributed(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    for name, tensor in (("input", x), ("weight", weight), ("bias", weight if bias is None else bias)):
        if not isinstance(tensor, DTensor):
            raise InputError(
                f"This layer got DTensors, but its {name} is not one. Give the layer a parallel style; "
                "under FSDP2, call it through the module that fully_shard was applied to."
            )


def forward(layer: Any, x: Any, weight: Any) -> Tensor:
    bias = layer.bias
    _require_distributed(x, weight, bias)
    mesh = weight.device_mesh
    if x.device_mesh != mesh:
        raise InputError(f"The input is on {x.device_mesh} and the weight on {mesh}; put them on one mesh.")
    require_fitting(x, weight)
    splits = [_split(*pair, x.dim() - 1) for pair in zip(weight.placements, x.placements, strict=True)]
    own_x = _own_part(x, [one.x for one in splits], [one.x_grad for one in splits])
    own_weight = weight.to_local(grad_placements=[one.weight_grad for one in splits])
    if bias is not None:
        bias = _own_part(bias, [one.bias for one in splits], [one.bias_grad for one in splits])
        if any([one.y.is_partial() and mesh.get_local_rank(dim) > 0 for dim, one in enumerate(splits)]):
            bias = bias - bias.detach()  # one rank adds it to the sum, and all get its gradient
    y, shape = forward_on_rank(layer, own_x, own_weight, bias), (*x.shape[:-1], weight.shape[0])
    placements = [one.y for one in splits]
    return DTensor.from_local(y, mesh, placements, shape=torch.Size(shape), stride=contiguous_strides(shape))
