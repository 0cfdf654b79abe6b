"""What training and frozen layers share, so that one call serves both, and so does each fusion."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..functional.autograd import linear
from ..functional.calls import LinearCall
from ..functional.plan import GradsNeeded
from ..kernels.producers import Producer
from ..kernels.quantized import as_matrix
from ..torch_private import reshaped
from ..torch_private.dynamo import is_rehearsing
from .class_swap import Mixin
from .handover import take_output
from .tensors import is_distributed


class Operands(NamedTuple):
    """What a call's plan depends on. Under tensor parallelism these are the rank's own shards."""

    weights: list[Tensor]
    biases: list[Tensor | None]
    like_input: Tensor  # has the input's device and kind of tensor
    input_dtype: torch.dtype
    input_needs_grad: bool
    sharded: bool  # the output's gradient may then arrive in FP8

    def grads_needed(self) -> GradsNeeded:
        if not torch.is_grad_enabled():
            return GradsNeeded(False, False, False)
        weight = any([one.requires_grad for one in self.weights])
        return GradsNeeded(
            self.input_needs_grad, weight, any([one is not None and one.requires_grad for one in self.biases])
        )

    def bias_dtypes(self) -> tuple[torch.dtype | None, ...]:
        return tuple([None if one is None else one.dtype for one in self.biases])


class LinearLayer(Mixin):
    """A layer that multiplies in FP8. `layers` below are this one alone, or the stack that it leads."""

    bias: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Ahead of the hooks, since those of tensor parallelism have run around the whole stack.
        if args and (y := take_output(args[0], self)) is not None:
            return y
        if torch.compiler.is_dynamo_compiling() and is_rehearsing():  # see fusions/fused.py
            dtype = autocast_dtype(args[0]) or args[0].dtype
            return torch.empty((*args[0].shape[:-1], weight_of(self).shape[0]), dtype=dtype, device=args[0].device)
        return super().__call__(*args, **kwargs)

    def _fp8_can_fuse(self, layers: Sequence[Any], x: Tensor, then: object = ...) -> bool:
        """Whether the layers can run as one product now; with `then`, followed by that layer in one function."""
        raise NotImplementedError

    def _fp8_call(self, layers: Sequence[Any], operands: Operands, one_output: bool, fused: bool) -> LinearCall:
        """Plans their call. `fused` marks the first product of a fused module."""
        raise NotImplementedError

    def _fp8_join(self, layers: Sequence[Any]) -> None:
        """Lets siblings share a product again once their tensors have moved. Training layers need nothing."""


def parameter_of(module: nn.Module, name: str) -> Any:
    """`getattr`, without the failed look-up that nn.Module begins with."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name, None)


def weight_of(layer: nn.Module) -> Tensor:
    """[out, in]. Hugging Face's Conv1D stores it transposed."""
    weight = parameter_of(layer, "weight")
    return weight if isinstance(layer, nn.Linear) else weight.t()


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def require_fitting(x: Tensor, weight: Tensor) -> None:
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise InputError(
            f"The input has shape {tuple(x.shape)}; this layer needs a last dimension of {weight.shape[1]}."
        )
    if x.device != weight.device:
        raise InputError(f"The input is on {x.device} and the weight on {weight.device}; move them to one device.")


def for_function(x: Tensor, takes_any_shape: bool) -> Tensor:
    """x as an autograd function gets it. In eager mode each reshape costs the host a node, so it is avoided."""
    return x if takes_any_shape and not torch.compiler.is_dynamo_compiling() else as_matrix(x)


def shaped_like(y: Tensor, x: Tensor) -> Tensor:
    return y if x.dim() == y.dim() else reshaped(y, (*x.shape[:-1], y.shape[1]))


def local_operands(layers: Sequence[Any], x: Tensor) -> tuple[Operands, Any]:
    """The layers' tensors, checked. For DTensors also the ShardedProduct that makes DTensors of the results."""
    weights, biases, sharded = [weight_of(one) for one in layers], [parameter_of(one, "bias") for one in layers], None
    if is_distributed(x) or is_distributed(weights[0]):
        from .sharded import ShardedProduct  # imports DTensor, which takes a second

        sharded = ShardedProduct.of(x, weights, biases)
    require_fitting(x, weights[0])
    if sharded is not None:
        x, (weights, biases) = sharded.local_input(x), sharded.local_parameters(weights, biases)
    return Operands(weights, biases, x, x.dtype, x.requires_grad, sharded is not None), sharded


def local_products(layers: Sequence[Any], operands: Operands, norm: Producer | None) -> list[Tensor]:
    call, x = layers[0]._fp8_call(layers, operands, False, len(layers) > 1), operands.like_input
    norm = norm if call.plan.quantizers.symmetric and not operands.sharded else None
    outputs = linear(for_function(x, call.plan.native), operands.weights, operands.biases, call, norm)
    if len(outputs) < len(layers):  # frozen layers share one product, which is faster on few tokens
        outputs = [part.contiguous() for part in outputs[0].split(list(call.plan.key.out_features), 1)]
    return [shaped_like(y, x) for y in outputs]


def project(layers: Sequence[Any], x: Tensor, norm: Producer | None = None) -> list[Tensor]:
    """Each layer's output for x. `norm` computes x, and is then read in its place."""
    operands, sharded = local_operands(layers, x)
    outputs = local_products(layers, operands, norm)
    return outputs if sharded is None else [sharded.output(y, x, one) for y, one in zip(outputs, layers, strict=True)]
