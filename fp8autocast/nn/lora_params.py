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
from .class_swap import original_class, without_mixins
from .forwards import is_stock
from .tensors import is_plain


class Adapter(NamedTuple):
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


def base_of(holder: Any) -> Any:
    """The layer inside a LoRA wrapper. Anything else is its own base."""
    wraps = holder is not None and "base_layer" in holder._modules and is_lora(holder)
    return holder._modules["base_layer"] if wraps else holder


def adapters_of(wrapper: Any) -> list[Adapter] | None:
    """Those that its forward would add now. None if it would do more, or if something watches its parts."""
    if has_hooks(wrapper._modules["base_layer"]) or (wrapper.disable_adapters and wrapper.merged):
        return None
    if not is_stock(original_class(wrapper).forward):
        return None
    found = []
    for name in () if wrapper.disable_adapters or wrapper.merged else wrapper.active_adapters:
        if name not in wrapper.lora_A:
            continue
        a, b, dropout = wrapper.lora_A[name], wrapper.lora_B[name], wrapper.lora_dropout[name]
        if name in wrapper.lora_variant or type(dropout) not in (nn.Identity, nn.Dropout) or has_hooks(dropout):
            return None
        for one in (a, b):
            if type(one) is not nn.Linear or has_hooks(one) or one.bias is not None or not is_plain(one.weight):
                return None
        if not (is_stock(nn.Linear.forward) and is_stock(type(dropout).forward)):
            return None
        chance, scaling = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0, wrapper.scaling[name]
        if chance >= 1 or isinstance(scaling, Tensor):
            return None
        found.append(Adapter(a.weight, b.weight, scaling, chance))
    return found


def with_adapters(
    holders: Sequence[Any], x: Tensor, parameters: list[Any], call: LinearCall
) -> tuple[list[Any], LinearCall]:
    """Adds the wrappers' adapters to a call of their base layers, for as many tokens as x has."""
    tensors, planned, trains = [], [], False
    for layer, holder in enumerate(holders):
        for a, b, scaling, dropout in (adapters_of(holder) or ()) if "base_layer" in holder._modules else ():
            mask = None
            if dropout:
                mask = x.new_empty(matrix_shape(x)[0], a.shape[1], dtype=torch.bool).bernoulli_(1 - dropout)
            tensors += [a, b, mask]
            planned.append((layer, scaling / (1 - dropout)))
            trains = trains or (torch.is_grad_enabled() and (a.requires_grad or b.requires_grad))
    if not planned:
        return parameters, call
    grads = call.plan.grads._replace(weight=trains)
    plan = call.plan._replace(grads=grads, differentiable=any(grads), adapters=tuple(planned))
    return [*parameters, *tensors], call._replace(plan=plan)
