"""Tensor-parallel styles that all-gather activations, and their gradients, in FP8.

The guard needs a tensor's amax before its bytes leave, so a gathered tensor is scaled from itself under any recipe.
Where FP8 cannot serve (outside a block, calibrating, or with finer scales than one per tensor) they are torch's styles.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel

from ..conversion.selection import is_linear
from ..formats import HIGH_PRECISION, inverse_for, scale_for
from ..frames import local
from ..kernels.cast import cast_fixed, measure
from ..kernels.enums import Stat, Status
from ..kernels.producers import Producer
from ..kernels.quantized import as_matrix
from ..nn.linear import FP8Layer
from ..quantizers.base import LinearQuantizers
from ..tensor import Float8Tensor
from ..tensor.collectives import largest_of_all


def _cast_with_all_ranks(x: Tensor, encoding: int, target: float, group: str) -> Tensor:
    matrix = as_matrix(x)
    amax = largest_of_all(measure(matrix)[Stat.AMAX].reshape(1), group)[0]
    scale = scale_for(amax, target)
    scale_inv = inverse_for(amax, scale)
    stats = torch.stack([scale_inv, scale, amax, torch.full_like(amax, Status.CLEAN)])
    data = cast_fixed(Producer([matrix]), stats, encoding).data
    return Float8Tensor(
        data[:, : x.shape[-1]].contiguous().view(x.shape), scale_inv, x.dtype, None, False, False, group
    )


class _CastForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, encoding: int, target: float, group: str) -> Tensor:
        return _cast_with_all_ranks(x, encoding, target, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None


class _CastBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, encoding: int, target: float, group: str) -> Tensor:
        ctx.cast = encoding, target, group
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _cast_with_all_ranks(grad, *ctx.cast), None, None, None


def _through(function: Any, x: DTensor, quantizer: Any) -> DTensor:
    mesh = x.device_mesh
    own = function.apply(x.to_local(), quantizer.encoding, quantizer.target, mesh.get_group().group_name)
    return DTensor.from_local(own, mesh, x.placements, shape=x.shape, stride=x.stride())


def _common_quantizers(layers: Sequence[Any]) -> LinearQuantizers | None:
    """The layers' quantisers, if they all take an FP8 operand as it is."""
    frame = local.frame
    if (
        not frame.enabled
        or frame.calibrating
        or not layers
        or not all([isinstance(layer, FP8Layer) for layer in layers])
    ):
        return None
    quantizers = layers[0]._fp8.quantizers()
    same = all([layer._fp8.scales.quantizers == layers[0]._fp8.scales.quantizers for layer in layers])
    return quantizers if same and quantizers.symmetric and quantizers.input.per_tensor else None


def _gathered(x: Any, mesh: Any, given: Placement, wanted: Placement, layers: Sequence[Any]) -> DTensor | None:
    """x on every rank in FP8, or None if this is not an all-gather that FP8 can serve."""
    quantizers = _common_quantizers(layers)
    if quantizers is None or not wanted.is_replicate() or not isinstance(x, Tensor) or x.dtype not in HIGH_PRECISION:
        return None
    x = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, (given,))
    if not x.placements[0].is_shard() or not any([x.shape[-1] == layer.weight.shape[1] for layer in layers]):
        return None
    return _through(_CastForward, x, quantizers.input).redistribute(placements=(wanted,))


class Float8ColwiseParallel(ColwiseParallel):
    """ColwiseParallel that gathers a sharded input in FP8."""

    @staticmethod
    def _prepare_input_fn(given: Any, wanted: Any, module: nn.Module, inputs: Any, mesh: Any) -> Any:  # type: ignore[override]
        x = _gathered(inputs[0], mesh, given[0], wanted[0], [module])
        return ColwiseParallel._prepare_input_fn(given, wanted, module, inputs, mesh) if x is None else x


class Float8RowwiseParallel(RowwiseParallel):
    """RowwiseParallel that gathers the gradient of a sharded output in FP8, unless a bias needs that gradient."""

    @staticmethod
    def _prepare_output_fn(wanted: Any, use_local: bool, module: Any, y: Any, mesh: Any) -> Any:  # type: ignore[override]
        quantizers = _common_quantizers([module])
        if quantizers is None or not wanted[0].is_shard() or not y.requires_grad or module.bias is not None:
            return RowwiseParallel._prepare_output_fn(wanted, use_local, module, y, mesh)
        y = _through(_CastBackward, y.redistribute(placements=wanted), quantizers.grad)
        return y.to_local() if use_local else y


class PrepareFloat8ModuleInput(PrepareModuleInput):
    """PrepareModuleInput that gathers an input once, in FP8, for a module that passes it only to its linear layers."""

    def _apply(self, module: nn.Module, device_mesh: Any) -> nn.Module:
        # A style object may serve several modules, each with its own layers.
        prepare = _PrepareFor.__new__(_PrepareFor)
        prepare.__dict__.update(self.__dict__, layers=[child for child in module.modules() if is_linear(child)])
        return prepare._apply(module, device_mesh)


class _PrepareFor(PrepareModuleInput):
    layers: list[nn.Module]

    def _prepare_input_arg(self, input: Any, mesh: Any, given: Any, wanted: Any) -> Any:  # type: ignore[override]
        x = None if given is None or wanted is None else _gathered(input, mesh, given, wanted, self.layers)
        if x is None:
            return super()._prepare_input_arg(input, mesh, given, wanted)
        return x.to_local() if self.use_local_output else x
