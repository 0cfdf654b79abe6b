"""What training and frozen layers share, so that one call serves both, and so does each fusion."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..errors import InputError
from ..functional.autograd import linear
from ..functional.plan import LinearCall, LinearPlan, autocast_dtype
from ..kernels.enums import ProducerKind
from ..kernels.producers import Producer
from ..kernels.quantized import as_matrix
from ..tensor.frozen import FrozenTensor
from ..torch_private import shaped_like
from ..torch_private.dynamo import is_tracing_for_guards
from .class_swap import Mixin
from .forwards import is_stock
from .handover import take_output
from .lora_params import Adapter, base_of, with_adapters
from .tensors import is_distributed


class TakesOutput(Mixin):
    """A layer, or an adapter's wrapper around one, whose output a fusion may have computed already."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Ahead of the hooks, since those of tensor parallelism have run around the whole stack.
        if args and (y := take_output(args[0], self)) is not None:
            return y
        if is_dynamo_compiling() and is_tracing_for_guards():  # see fusions/fused.py
            dtype = autocast_dtype(args[0]) or args[0].dtype
            shape = *args[0].shape[:-1], weight_of(base_of(self)).shape[0]
            return torch.empty(shape, dtype=dtype, device=args[0].device)
        return super().__call__(*args, **kwargs)


class LinearLayer(TakesOutput):
    """A layer that multiplies in FP8. `layers` below are this one alone, or the stack that it leads."""

    bias: Any

    def _fp8_has_stock_forward(self) -> bool:
        """Whether the forward beneath ours is nn.Linear's or Conv1D's, and has not been patched."""
        kind: Any = getattr(type(self), "_fp8_original", nn.Linear)
        return is_stock(nn.Linear.forward if issubclass(kind, LinearLayer) else kind.forward)

    def _fp8_takes_adapters(self) -> bool:
        """Whether adapters may read its FP8 operands; see functional/adapters.py."""
        raise NotImplementedError

    def _fp8_can_fuse(self, layers: Sequence[Any], x: Tensor, then: object = ...) -> bool:
        """Whether the layers can run as one GEMM now; with `then`, followed by that layer in one function."""
        raise NotImplementedError

    def _fp8_call(
        self,
        layers: Sequence[Any],
        x: Tensor,
        parameters: Sequence[Any],
        sharded: bool,
        one_output: bool = False,
        after: LinearPlan | None = None,
    ) -> LinearCall:
        """Plans their call on this rank's tensors. With `after`, their input is what that plan makes of x."""
        raise NotImplementedError

    def _fp8_join(self, layers: Sequence[Any]) -> None:
        """Lets siblings share a GEMM again once their tensors have moved. Training layers need nothing."""


def parameter_of(module: nn.Module, name: str) -> Any:
    """`getattr`, without the failed look-up that nn.Module begins with. A frozen weight comes as it is stored."""
    if name in module._parameters:
        found = module._parameters[name]
        return found.fp8_data if type(found) is FrozenTensor else found
    return module._buffers[name] if name in module._buffers else getattr(module, name, None)


def weight_of(layer: Any) -> Any:
    """[out, in]. Hugging Face's Conv1D stores it transposed."""
    weight = parameter_of(layer, "weight")
    return weight if isinstance(layer, nn.Linear) else weight.t()


def weight_shape(layer: Any) -> tuple[int, int]:
    """As it is cast. A stack of experts' matrices counts as one matrix."""
    *rows, cols = weight_of(layer).shape if isinstance(layer, nn.Module) else layer.weight.shape
    return math.prod(rows), int(cols)


def parameters_of(layers: Sequence[nn.Module]) -> list[Any]:
    """The weights, then the biases."""
    weights, biases = [], []
    for layer in layers:
        own = layer._parameters
        weight = own["weight"] if "weight" in own and isinstance(layer, nn.Linear) else weight_of(layer)
        weights.append(weight.fp8_data if type(weight) is FrozenTensor else weight)
        biases.append(own["bias"] if "bias" in own else parameter_of(layer, "bias"))
    return weights + biases


def for_function(x: Tensor) -> Tensor:
    """x as an autograd function gets it. In eager mode a reshape would add a node to the autograd graph."""
    return as_matrix(x) if is_dynamo_compiling() else x


def local_operands(layers: Sequence[Any], x: Tensor) -> tuple[Tensor, list[Any], Any]:
    """This rank's input and parameters, checked. For DTensors also the ShardedGemm that wraps the results."""
    parameters = parameters_of(layers)
    weight, width = parameters[0], parameters[0].shape[1]
    if x.dim() == 0 or x.shape[-1] != width:
        raise InputError(f"The input has shape {tuple(x.shape)}; this layer needs a last dimension of {width}.")
    if x.device != weight.device:
        raise InputError(f"The input is on {x.device} and the weight on {weight.device}; move them to one device.")
    if (type(x) is Tensor and type(weight) in (nn.Parameter, Tensor)) or not (
        is_distributed(x) or is_distributed(weight)
    ):
        return x, parameters, None
    from .sharded import own_operands  # imports DTensor, which takes a second

    return own_operands(x, parameters)


def project(
    layers: Sequence[Any],
    x: Tensor,
    producer: Producer | None = None,
    adapters: Sequence[Adapter] = (),
    widths: tuple[int, ...] = (),
) -> Sequence[Tensor]:
    """Each layer's output for x, with its adapters' terms; with `widths`, those parts of a single layer's.

    `producer` computes x, and is read in its place. A norm is read only where that pays.
    """
    own_x, parameters, sharded = local_operands(layers, x)
    call = layers[0]._fp8_call(layers, own_x, parameters, sharded is not None)
    if adapters:  # each one's gradient comes from its own layer's output
        parameters, call = with_adapters(adapters, own_x, parameters, call)
        widths = call.plan.out_features
    if widths:
        call = call._replace(plan=call.plan._replace(widths=widths))
    plan = call.plan
    if producer is not None and producer.kind == ProducerKind.NORM and not (sharded is None and plan.reads_norm):
        producer = None
    outputs = linear(for_function(own_x), parameters, call, producer)
    if len(outputs) < len(layers):  # frozen layers share one GEMM, which is faster on few tokens
        outputs = [part.contiguous() for part in outputs[0].split(list(plan.out_features), -1)]
    if outputs[0].dim() != x.dim():
        outputs = [shaped_like(y, own_x) for y in outputs]
    return (
        outputs if sharded is None else [sharded.output(y, x, layer) for y, layer in zip(outputs, layers, strict=True)]
    )
