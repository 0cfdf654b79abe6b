"""Layers and norms on DTensors: each rank computes on its own shards, with its own scales."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..errors import InputError


class Split(NamedTuple):
    """How one dimension of the mesh divides the GEMM."""

    x: Placement
    bias: Placement
    y: Placement
    x_grad: Placement
    weight_grad: Placement
    bias_grad: Placement


def _split(weight: Placement, x: Placement, last: int) -> Split:
    if isinstance(weight, Shard) and weight.dim == 0:
        return Split(Replicate(), weight, Shard(last), Partial(), weight, weight)
    if isinstance(weight, Shard):
        return Split(Shard(last), Replicate(), Partial(), Shard(last), weight, Replicate())
    if not weight.is_replicate():
        raise InputError(f"The weight is placed as {weight!r}; an FP8 layer needs Shard or Replicate.")
    if isinstance(x, Shard) and x.dim != last:
        return Split(x, weight, x, x, Partial(), Partial())
    return Split(weight, weight, weight, weight, weight, weight)


def _own_part(tensor: DTensor, placements: list[Placement], gradient: list[Placement]) -> Tensor:
    if list(tensor.placements) != placements:
        tensor = tensor.redistribute(placements=placements)
    return tensor.to_local(grad_placements=gradient)


def _joined(y: Tensor, mesh: Any, placements: list[Placement], shape: tuple[int, ...]) -> DTensor:
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    return DTensor.from_local(y, mesh, placements, shape=torch.Size(shape), stride=tuple(strides))


class ShardedGemm(NamedTuple):
    mesh: Any
    splits: list[Split]  # for each dimension of the mesh

    @staticmethod
    def of(x: Any, parameters: Sequence[Any]) -> ShardedGemm:
        weights, biases = parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]
        present = [bias for bias in biases if bias is not None]
        for name, tensors in (("input", [x]), ("weight", weights), ("bias", present)):
            if not all([isinstance(tensor, DTensor) for tensor in tensors]):
                raise InputError(
                    f"This layer got DTensors, but its {name} is not one. Give the layer a parallel style; "
                    "under FSDP2, call it through the module that fully_shard was applied to."
                )
        mesh = weights[0].device_mesh
        if x.device_mesh != mesh:
            raise InputError(f"The input is on {x.device_mesh} and the weight on {mesh}; put them on one mesh.")
        pairs = zip(weights[0].placements, x.placements, strict=True)
        return ShardedGemm(mesh, [_split(*pair, x.dim() - 1) for pair in pairs])

    def followed_by(self, weight: Any, x: Tensor) -> ShardedGemm:
        """The GEMM that takes this one's output, which comes from x."""
        pairs = zip(weight.placements, self.splits, strict=True)
        return ShardedGemm(self.mesh, [_split(placement, split.y, x.dim() - 1) for placement, split in pairs])

    def local_input(self, x: Any) -> Tensor:
        return _own_part(x, [split.x for split in self.splits], [split.x_grad for split in self.splits])

    def _local_bias(self, bias: Any) -> Tensor:
        bias = _own_part(bias, [split.bias for split in self.splits], [split.bias_grad for split in self.splits])
        if any([split.y.is_partial() and self.mesh.get_local_rank(dim) > 0 for dim, split in enumerate(self.splits)]):
            return bias - bias.detach()  # one rank adds it to the sum, and all get its gradient
        return bias

    def local_parameters(self, parameters: Sequence[Any]) -> list[Any]:
        weights, biases = parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]
        own = [weight.to_local(grad_placements=[split.weight_grad for split in self.splits]) for weight in weights]
        return own + [None if bias is None else self._local_bias(bias) for bias in biases]

    def output(self, y: Tensor, x: Tensor, layer: Any) -> DTensor:
        return _joined(y, self.mesh, [split.y for split in self.splits], (*x.shape[:-1], layer.weight.shape[0]))


def own_operands(x: Tensor, parameters: Sequence[Any]) -> tuple[Tensor, list[Any], ShardedGemm]:
    gemm = ShardedGemm.of(x, parameters)
    return gemm.local_input(x), gemm.local_parameters(parameters), gemm


def has_whole_rows(x: Any, parameters: Sequence[Any]) -> bool:
    """Whether each rank can normalise its own tokens, as under sequence parallelism."""
    if not all([isinstance(parameter, DTensor) and parameter.device_mesh == x.device_mesh for parameter in parameters]):
        return False
    whole = all([placement.is_replicate() for parameter in parameters for placement in parameter.placements])
    return whole and all(
        [
            placement.is_replicate() or (isinstance(placement, Shard) and placement.dim < x.dim() - 1)
            for placement in x.placements
        ]
    )


def local_norm_parameter(parameter: Any, x: Any) -> Tensor:
    return parameter.to_local(
        grad_placements=[placement if placement.is_replicate() else Partial() for placement in x.placements]
    )


def placed_like(y: Tensor, x: Any) -> DTensor:
    return _joined(y, x.device_mesh, list(x.placements), tuple(x.shape))
