"""Reads PEFT's LoRA wrappers, without importing peft, so that their adapters can run inside the base layer's call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..functional.plan import LinearCall
from ..kernels.quantized import matrix_shape
from ..torch_private import has_hooks
from ..torch_private.dynamo import run_while_tracing
from .class_swap import without_mixins
from .forwards import is_stock
from .tensors import is_plain


class Adapter(NamedTuple):
    layer: int  # its place in the stack
    a: Tensor
    b: Tensor
    scaling: float
    dropout: float


@run_while_tracing
def _is_lora_class(kind: type[nn.Module]) -> bool:
    kind = without_mixins(kind)
    return (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear")


def is_lora(module: nn.Module) -> bool:
    return _is_lora_class(type(module))


def _is_of_peft(module: nn.Module, base_class: str) -> bool:
    return any(kind.__name__ == base_class and kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def is_tuner(module: nn.Module) -> bool:
    """Whether it is a wrapper of PEFT's with adapters of any kind."""
    return _is_of_peft(module, "BaseTunerLayer")


def is_trained_in_full(module: nn.Module) -> bool:
    """Whether it is PEFT's wrapper for `modules_to_save` or for trainable tokens."""
    return _is_of_peft(module, "AuxiliaryTrainingWrapper")


def base_of(holder: Any) -> Any:
    """The layer inside a LoRA wrapper. Anything else is its own base."""
    wraps = holder is not None and "base_layer" in holder._modules and is_lora(holder)
    return holder._modules["base_layer"] if wraps else holder


def adapters_of(wrapper: Any, layer: int = 0) -> list[Adapter] | None:
    """Those that its forward would add now. None if it would do more, or if something watches its parts."""
    parts, disabled, merged = wrapper._modules, wrapper.disable_adapters, wrapper.merged
    if has_hooks(parts["base_layer"]) or (disabled and merged):
        return None
    found, forwards = [], [without_mixins(type(wrapper)).forward]
    for name in () if disabled or merged else wrapper.active_adapters:
        if name not in parts["lora_A"]._modules:
            continue
        a, b = parts["lora_A"]._modules[name], parts["lora_B"]._modules[name]
        dropout = parts["lora_dropout"]._modules[name]
        if name in wrapper.lora_variant or type(dropout) not in (nn.Identity, nn.Dropout) or has_hooks(dropout):
            return None
        weights: list[Any] = []
        for linear in (a, b):
            if type(linear) is not nn.Linear or has_hooks(linear) or linear.bias is not None:
                return None
            weights.append(weight := linear.weight)
            if type(weight) is not nn.Parameter and not is_plain(weight):
                return None
        chance, scaling = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0, wrapper.scaling[name]
        if chance >= 1 or isinstance(scaling, Tensor):
            return None
        forwards += [nn.Linear.forward, type(dropout).forward]
        found.append(Adapter(layer, weights[0], weights[1], scaling, chance))
    return found if is_stock(*forwards) else None


def with_adapters(
    adapters: Sequence[Adapter], x: Tensor, parameters: list[Any], call: LinearCall
) -> tuple[list[Any], LinearCall]:
    """Adds adapters to a call of their base layers, for as many tokens as x has."""
    tensors, planned, trains = [], [], False
    for layer, a, b, scaling, dropout in adapters:
        mask = None
        if dropout:
            mask = x.new_empty(matrix_shape(x)[0], a.shape[1], dtype=torch.bool).bernoulli_(1 - dropout)
        tensors += [a, b, mask]
        planned.append((layer, scaling / (1 - dropout)))
        trains = trains or (torch.is_grad_enabled() and (a.requires_grad or b.requires_grad))
    grads = call.plan.grads._replace(weight=trains)
    plan = call.plan._replace(grads=grads, differentiable=any(grads), adapters=tuple(planned))
    return [*parameters, *tensors], call._replace(plan=plan)
