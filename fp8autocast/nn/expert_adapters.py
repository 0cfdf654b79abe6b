"""PEFT's LoRA on stacked experts. Its own forward adds each adapter to the whole weight; ours passes the factors on."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..functional.expert_adapters import Factors
from ..torch_private import has_hooks
from .class_swap import original_class
from .forwards import is_stock
from .merging import Merges
from .tensors import is_plain


def is_parameter_wrapper(module: nn.Module) -> bool:
    kind = original_class(module)
    return (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "ParamWrapper")


def _factors_of(wrapper: Any, experts: Any) -> list[Factors] | None:
    """Those that its forward would add now. None if it would do more."""
    if (wrapper.disable_adapters and wrapper.merged) or not is_stock(type(wrapper)._fp8_original.forward):
        return None
    found, count = [], wrapper.num_experts
    # PEFT puts A on the inputs, unless it mistakes which way the weight lies, as it does for Llama 4.
    a_is_first = getattr(wrapper, "_did_swap_in_out_features", False) != experts._fp8_lies_transposed()
    for name in () if wrapper.disable_adapters or wrapper.merged else wrapper.active_adapters:
        if name in wrapper.lora_A:
            a, b = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight
            if count == 1 or not (is_plain(a) and is_plain(b)):
                return None
            a, b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
            found.append(Factors(*((a, b) if a_is_first else (b.mT, a.mT)), wrapper.scaling[name]))
    return found


class AdaptedExperts(Merges):
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        adapters = None if kwargs.get("adapter_names") else self._fp8_adapters()
        if adapters is None:
            return super().forward(*args, **kwargs)
        return self.get_base_layer()(*args, **kwargs, fp8_adapters=adapters)

    def _fp8_adapters(self: Any) -> dict[str, list[Factors]] | None:
        """By weight, with those of the wrappers within this one. None if PEFT's own forward has to run."""
        experts, wrapper, found = self.get_base_layer(), self, dict[str, list[Factors]]()
        if not (hasattr(experts, "_fp8_takes_factors") and experts._fp8_takes_factors()):
            return None
        while wrapper is not experts:
            if not isinstance(wrapper, AdaptedExperts) or (wrapper is not self and has_hooks(wrapper)):
                return None
            name = wrapper.parameter_name
            if name not in experts._fp8.weights or (factors := _factors_of(wrapper, experts)) is None:
                return None
            found[name], wrapper = found.get(name, []) + factors, wrapper.base_layer  # type: ignore[call-overload,index]
        return found
