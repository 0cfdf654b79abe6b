"""torchtitan 0.4's Linear and GroupedLinear in FP8.

Their forward holds collectives and recomputation regions, so only the GEMM within is replaced. Ours goes right
above torchtitan's base class, where its parallel and LoRA subclasses reach it through `super()`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torchtitan.models.common.linear import GroupedLinear, Linear
from torchtitan.models.common.moe import RoutedExperts

from ..conversion import cost
from ..conversion.convert import convert
from ..conversion.selection import select_layers
from ..errors import ConversionError
from ..frames import local
from ..functional.autograd import linear
from ..functional.experts import project_rows
from ..nn.base import for_function
from ..nn.class_swap import set_class
from ..nn.grouped import GroupedLayer, GroupedState, route_sorted
from ..nn.layers import assign_scale_rows, named_modules, scaled_weights
from ..nn.linear import FP8Layer
from ..runtime.checkpointing import refuse_foreign_recomputation
from ..torch_private import shaped_like
from .titan_common import SKIP_SMALL, left_out, require_fp8_layers

_LORA = "torchtitan.models.common.lora"  # its GEMMs call their base class's
_NEVER_CALLED = "wo_a"  # DeepSeek-V4's attention multiplies by this layer's weight itself


class _Linear(FP8Layer, Linear):
    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        return Linear.forward(self, input)

    def _linear(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not local.frame.enabled:
            refuse_foreign_recomputation(self._fp8.scales.model)
            return super()._linear(input, weight, bias)
        parameters = self._flatten_weight_and_bias(weight, bias)
        call = self._fp8_call((self,), input, parameters, False)
        return shaped_like(linear(for_function(input), parameters, call, None)[0], input)


class _GroupedLinear(GroupedLayer, GroupedLinear):
    def _grouped_mm(self, *, input_RI: Tensor, weight_EOI: Tensor, offsets_E: Tensor) -> Tensor:
        if not self._runs_in_fp8():
            return super()._grouped_mm(input_RI=input_RI, weight_EOI=weight_EOI, offsets_E=offsets_E)
        stack = self._fp8.weights["weight"]
        x, weight, width, padded = stack.padded(input_RI, weight_EOI.to(input_RI.dtype), False)
        y = project_rows(x, weight, route_sorted(len(x), offsets_E), stack.call(self, x, weight, False, padded), True)
        return y[:, :width].contiguous() if padded else y


@functools.cache
def _with_our_gemm(kind: type, ours: type) -> Any:
    return type(kind.__name__, (ours,) if issubclass(ours, kind) else (kind, ours), {"__module__": kind.__module__})


def _own_gemm(module: nn.Module, method: str, base: type) -> str | None:
    owner = next(kind for kind in type(module).__mro__ if method in vars(kind) and kind.__module__ != _LORA)
    return None if owner is base else f"{owner.__name__} has its own GEMM"


def _obstacles(model: nn.Module) -> dict[str, tuple[nn.Module, str | None]]:
    """Each of torchtitan's layers by name, with the reason to leave it in high precision if there is one."""
    found: dict[str, tuple[nn.Module, str | None]] = {}
    for candidate in select_layers(model):
        if type(candidate.module).forward.__module__.endswith(".async_linear"):
            raise ConversionError("Asynchronous tensor parallelism has GEMMs of its own; turn it off to use FP8.")
        if isinstance(candidate.module, Linear):
            unused = "its parent uses its weight without calling it" if candidate.name.endswith(_NEVER_CALLED) else None
            found[candidate.name] = (
                candidate.module,
                candidate.by_default or _own_gemm(candidate.module, "_linear", Linear) or unused,
            )
    for path, parent in named_modules(model):
        # Other kinds of experts, and LoRA's adapters, hand their weights to kernels of their own.
        for name, child in parent.named_children() if type(parent).forward is RoutedExperts.forward else ():
            if isinstance(child, GroupedLinear):
                found[f"{path}.{name}"] = child, _own_gemm(child, "_grouped_mm", GroupedLinear)
    return found


def convert_filtered(model: nn.Module, filter_fqns: Sequence[str]) -> None:
    """As titan_common's. Nothing is fused, since each layer must enter its own recomputation region."""
    chosen, reasons = set(), {}
    for name, (module, obstacle) in _obstacles(model).items():
        small = SKIP_SMALL in filter_fqns and isinstance(module, Linear) and cost.is_small([module])
        if reason := left_out(name, filter_fqns) or obstacle or (small and "too small to gain (skip_small)"):
            reasons[module] = reason
            continue
        chosen.add(module)
        if isinstance(module, GroupedLinear):
            vars(module)["_fp8"] = GroupedState(module, ("weight",))
        kind: type = type(module)
        set_class(module, _with_our_gemm(kind, _Linear if isinstance(module, Linear) else _GroupedLinear))
    assign_scale_rows(scaled_weights(model))
    convert(model, filter_fn=lambda module, _: module in chosen, fuse=False)
    for module, reason in reasons.items():
        vars(module)["_fp8_reason"] = reason
    require_fp8_layers(model, filter_fqns)
