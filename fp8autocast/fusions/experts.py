"""Hugging Face's stacked experts in FP8.

transformers lets any implementation stand in for the forward of a class that it has decorated as experts, given a few
flags on the module. This is one more, which is chosen by the open block and not by the config.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..functional.expert_adapters import Factors, with_first_terms, with_last_terms
from ..functional.experts import ExpertsCall, experts, project_and_combine
from ..functional.grouped import has_one_scale
from ..functional.plan import GradsNeeded
from ..kernels.producers import Activation
from ..kernels.routing import Routing, route_op
from ..nn.class_swap import Mixin, mix_in
from ..nn.expert_forms import (
    has_default_gate,
    has_gate,
    holders_of_forward,
    is_llama_4s,
    is_stock_for_experts,
    post_expert_norm,
    weight_names,
)
from ..nn.grouped import GroupedLayer, GroupedState, route_sorted, with_bias
from ..nn.tensors import is_distributed
from .activations import activation_kind

Adapters = Mapping[str, Sequence[Factors]]  # by weight


def convert_experts(module: nn.Module, fuse: bool, low_memory: bool) -> None:
    """Its weights still need their rows in a table of scales."""
    state = vars(module)["_fp8"] = GroupedState(module, weight_names(module), fuse, low_memory)
    state.takes_sorted_rows, holders = is_llama_4s(module), holders_of_forward(module)
    mix_in(module, ConvertedExperts)
    for holder, name in holders:
        setattr(holder, name, type(module).forward.__get__(module))


class Experts(Mixin):
    """The forward pass, for experts that train and for frozen ones. `_fp8.weights` holds their two Projections."""

    _fp8: Any

    def forward(self: Any, *args: Any, fp8_adapters: Adapters = {}, **kwargs: Any) -> Any:  # noqa: B006
        if not (fp8_adapters or self._fp8_takes_factors()):
            return super().forward(*args, **kwargs)
        first, last = (fp8_adapters.get(name, ()) for name in self._fp8.weights)
        if self._fp8.takes_sorted_rows:
            return self._sorted(first, last, *args, **kwargs)
        return self._routed(first, last, *_arguments(*args, **kwargs))

    def _fp8_takes_factors(self: Any) -> bool:
        return self._runs_in_fp8() and self._fp8_has_stock_forward()

    def _fp8_lies_transposed(self: Any) -> bool:
        """Whether its parameters are [experts, in, out]."""
        return self._fp8.takes_sorted_rows or self.is_transposed

    def _fp8_has_stock_forward(self: Any) -> bool:
        return is_stock_for_experts(type(self)._fp8_original.forward)

    def _multiplies_transposed(self) -> bool:
        return self._fp8_lies_transposed()

    def _fused(self, x: Tensor, weights: Tensor, routing: Routing, transposed: bool, gated: bool) -> Any:
        """None where the activation, the recipe or the widths rule it out."""
        kind = activation_kind(getattr(self, "act_fn", None), x) if self._fp8.fuse else None
        if kind is None:
            return None
        first, last = self._fp8.weights.values()
        up, down = first.operand(self, x), last.operand(self, x)
        (pre, width), (_, hidden) = (weight.shape[:0:-1] if transposed else weight.shape[1:] for weight in (up, down))
        fits = width == x.shape[1] and pre == hidden * (1 + gated)
        quantizers, aligned = first.quantizers(self), not any([n % 16 for n in (width, *down.shape[1:])])
        only_forward = up.itemsize == 1 and not (torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad))
        if not (
            fits and aligned and (only_forward or has_one_scale(quantizers)) and quantizers == last.quantizers(self)
        ):
            return None
        up_call = first.call(self, x, up, transposed, False)
        down_call = last.call(self, x, down, transposed, False, up_call.plan)
        if down_call.plan.differentiable or (weights.requires_grad and torch.is_grad_enabled()):
            down_call = _with_input_grad(down_call)
        call = ExpertsCall(up_call, down_call, Activation(kind, gated), self._fp8.low_memory)
        return experts(x, weights, up, down, routing, call)

    def _first(self, x: Tensor, routing: Routing, adapters: Sequence[Factors]) -> Tensor:
        first, _ = self._fp8.weights.values()
        pre = first.project(self, x, routing, self._multiplies_transposed(), False)
        return with_first_terms(pre, x, adapters, routing) if adapters else pre

    def _last(self, hidden: Tensor, weights: Tensor, routing: Routing, adapters: Sequence[Factors]) -> Tensor:
        last, transposed = self._fp8.weights["down_proj"], self._multiplies_transposed()
        rows, down, width, padded = last.padded(hidden, last.operand(self, hidden), transposed)
        call = last.call(self, rows, down, transposed, padded)
        call = _with_input_grad(call) if weights.requires_grad and torch.is_grad_enabled() else call
        y = project_and_combine(rows, weights, down, routing, call)
        y = y[:, :width].contiguous() if padded else y
        return with_last_terms(y, hidden, weights, adapters, routing) if adapters else y

    def _routed(self: Any, on_first: Any, on_last: Any, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """`on_first` and `on_last` are the adapters of the two projections."""
        first, _ = self._fp8.weights.values()
        gated = has_gate(self)
        count, transposed = first.operand(self, x).shape[0], self._multiplies_transposed()
        routing, weights = Routing(*route_op(choices, count)), weights.float()
        has_norm = getattr(self, "has_post_expert_norm", False)
        is_plain_form = not (self.has_bias or has_norm or on_first or on_last) and (not gated or has_default_gate(self))
        if is_plain_form and (y := self._fused(x, weights, routing, transposed, gated)) is not None:
            return y.to(x.dtype)

        pre = self._first(x, routing, on_first)
        if self.has_bias:
            pre = with_bias(pre, _local(getattr(self, f"{first.name}_bias")), routing)
        hidden = self._apply_gate(pre) if gated else self.act_fn(pre)
        if not (has_norm or self.has_bias):
            return self._last(hidden, weights, routing, on_last).to(x.dtype)
        ids, weights = choices.clamp(0, count - 1), weights.where(routing.rows >= 0, 0)
        if not has_norm:
            y, bias = self._last(hidden, weights, routing, on_last), _local(self.down_proj_bias)
            shares = weights.new_zeros(len(x), count).scatter_add(1, ids, weights)
            return (y + shares.to(bias.dtype) @ bias).to(x.dtype)
        ys = self._last(hidden, weights.new_ones(weights.numel(), 1), routing.per_slot(), on_last)
        ys = ys + _local(self.down_proj_bias)[ids.flatten()].to(ys.dtype) if self.has_bias else ys
        ys = post_expert_norm(self, ys, ids.flatten())
        return (ys.view(*weights.shape, ys.shape[1]) * weights[..., None]).sum(1).to(x.dtype)

    def _sorted(self: Any, on_first: Any, on_last: Any, hidden_states: Tensor) -> Tensor:
        """Llama 4's, each of which gets as many rows as the others."""
        first, x = self._fp8.weights["gate_up_proj"], hidden_states.reshape(-1, self.hidden_size)
        count, transposed = len(first.operand(self, x)), self._multiplies_transposed()
        if len(x) % count:
            raise InputError(f"{len(x)} rows do not divide among {count} experts; pass as many for each.")
        routing = route_sorted(len(x), torch.arange(1, count + 1, device=x.device) * (len(x) // count))
        ones = x.new_ones(len(x), 1, dtype=torch.float32)
        if not (on_first or on_last) and (y := self._fused(x, ones, routing, transposed, gated=True)) is not None:
            return y
        gate, up = self._first(x, routing, on_first).chunk(2, -1)
        return self._last(up * self.act_fn(gate), ones, routing, on_last)


class ConvertedExperts(Experts, GroupedLayer):
    @property
    def fp8_meta(self) -> dict[str, Any]:
        """The first projection's under a linear layer's keys, and the last one's with "down_proj." before them."""
        first, last = self._fp8.weights.values()
        return first.fp8_meta | {f"{last.name}.{key}": meta for key, meta in last.fp8_meta.items()}


def _with_input_grad(call: Any) -> Any:
    """The routing weights' gradient is computed from that of the last projection's input."""
    return call._replace(
        plan=call.plan._replace(grads=GradsNeeded(True, call.plan.grads.weight, False), differentiable=True)
    )


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_distributed(tensor) else tensor


def _arguments(
    hidden_states: Tensor,
    top_k_index: Any = None,
    top_k_weights: Any = None,
    *,
    router_indices: Any = None,  # as gpt-oss names them
    routing_weights: Any = None,
) -> tuple[Tensor, Tensor, Tensor]:
    x, choices = hidden_states, router_indices if top_k_index is None else top_k_index
    weights = routing_weights if top_k_weights is None else top_k_weights
    fits = isinstance(choices, Tensor) and isinstance(weights, Tensor) and choices.dim() == 2
    if (
        not (fits and choices.shape == weights.shape and choices.shape[:1] == x.shape[:1])
        or choices.is_floating_point()
    ):
        found = [
            f"{argument.dtype} {tuple(argument.shape)}" if isinstance(argument, Tensor) else argument
            for argument in (x, choices, weights)
        ]
        raise InputError(f"Experts got {found}; pass [tokens, width], then integer indices and weights of [tokens, k].")
    if not x.device == choices.device == weights.device:
        raise InputError(f"The input is on {x.device} and its routing on {choices.device}; move them to one device.")
    return x, choices.long(), weights
