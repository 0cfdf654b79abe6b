"""Recognises Hugging Face's stacked experts, without importing transformers."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from .base import parameter_of
from .class_swap import hides_forward, original_class
from .forwards import written_at
from .grouped import GroupedLayer

_KNOWN_FLAGS = {"has_gate", "has_bias", "is_transposed", "is_concatenated", "has_post_expert_norm", "original_init"}
_STOCK_IMPLEMENTATIONS = (None, "auto", "eager", "batched_mm", "grouped_mm", "sonicmoe", "deepgemm")
_INTERFACE, _LLAMA_4 = "transformers.integrations.moe", "transformers.models.llama4.modeling_llama4.Llama4TextExperts"
_PARALLEL = "transformers.distributed."


def _decorated(module: nn.Module) -> type | None:
    kinds = original_class(module).__mro__
    return next((base for base in kinds if written_at(vars(base).get("forward")).startswith(f"{_INTERFACE}.")), None)


def is_llama_4s(module: nn.Module) -> bool:
    return written_at(inspect.getattr_static(original_class(module), "forward")) == f"{_LLAMA_4}.forward"


def is_stock_for_experts(forward: Any) -> bool:
    return written_at(forward).startswith((f"{_INTERFACE}.", f"{_LLAMA_4}."))


def _holders(value: Any, forward: Any, depth: int) -> Iterator[tuple[Any, str]]:
    is_function = type(value) is FunctionType
    if depth and (written_at(value) if is_function else type(value).__module__).startswith(_PARALLEL):
        cells = [(cell, "cell_contents") for cell in value.__closure__ or ()] if is_function else []
        for holder, name in cells or [(value, name) for name in getattr(value, "__dict__", ())]:
            held = getattr(holder, name)
            found = type(held) is MethodType and held == forward
            yield from [(holder, name)] if found else _holders(held, forward, depth - 1)


def holders_of_forward(module: nn.Module) -> list[tuple[Any, str]]:
    """If transformers' parallel styles have wrapped the module: the objects and attributes that hold its forward."""
    return list(_holders(vars(module).get("forward"), type(module).forward.__get__(module), 4))


def is_experts(module: nn.Module) -> bool:
    return isinstance(module, GroupedLayer) or _decorated(module) is not None or is_llama_4s(module)


def has_gate(module: nn.Module) -> bool:
    """Llama 4's experts have one, and no flag for it."""
    return getattr(module, "has_gate", True)


def weight_names(module: nn.Module) -> tuple[str, ...]:
    if isinstance(module, GroupedLayer):
        return tuple(module._fp8.weights)
    return "gate_up_proj" if has_gate(module) else "up_proj", "down_proj"


def experts_obstacle(module: Any) -> str | None:
    """Why these experts cannot run in FP8."""
    if isinstance(module, GroupedLayer):
        return None
    owner: Any = _decorated(module)
    hidden = hides_forward(module) and not holders_of_forward(module)
    if hidden or (owner is not None and original_class(module).forward is not owner.forward):
        return f"{type(module).__name__} has its own forward"
    if owner is not None and (flags := set(owner.__init__.__code__.co_freevars) - _KNOWN_FLAGS):
        return f"this release does not know transformers' {min(flags)}"
    if owner is not None and module.config._experts_implementation not in _STOCK_IMPLEMENTATIONS:
        return f"its config chooses the implementation {module.config._experts_implementation!r}"
    weights = [parameter_of(module, name) for name in weight_names(module)]
    if not all(isinstance(weight, Tensor) and weight.dim() == 3 and weight.is_floating_point() for weight in weights):
        return "its weights are not stacks of matrices"
    return "its weights are quantised already" if weights[0].itemsize == 1 else None  # type: ignore[union-attr]


def has_default_gate(module: Any) -> bool:
    """Whether gate and up are the two halves, and give `act_fn(gate) * up`."""
    stock = written_at(type(module)._apply_gate) == f"{_INTERFACE}._default_apply_gate"
    return stock and "_apply_gate" not in module.__dict__


def post_expert_norm(module: Any, rows: Tensor, experts: Tensor) -> Tensor:
    """transformers first called the norm itself, and later a method that is told each row's expert."""
    if hasattr(module, "_apply_post_expert_norm"):
        return module._apply_post_expert_norm(rows, experts)
    return module.post_expert_norm(rows)
