"""Fused modules for models written from scratch. `convert` gives existing models the same without them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..errors import InputError
from ..kernels.enums import MAX_NORM_WIDTH, ActivationKind
from ..kernels.producers import Activation
from ..nn.layers import assign_scale_rows, stack
from ..nn.linear import Linear
from .base import Candidate
from .decoder_steps import normalized_by
from .feed_forward import FeedForward
from .fused import Fused, FusedState, attach
from .norm import Norm

_NORMS = {"rmsnorm": nn.RMSNorm, "layernorm": nn.LayerNorm}
_ACTIVATIONS = {
    "swiglu": Activation(ActivationKind.SILU, gated=True),
    "geglu": Activation(ActivationKind.GELU, gated=True),
    "geglu_tanh": Activation(ActivationKind.GELU_TANH, gated=True),
    "silu": Activation(ActivationKind.SILU),
    "gelu": Activation(ActivationKind.GELU),
    "gelu_tanh": Activation(ActivationKind.GELU_TANH),
}


def _choice(name: str, value: str, choices: dict[str, Any]) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name}={value!r} is not valid; pass one of {', '.join(choices)}.")
    return choices[value]


def _fused_norm(name: str, width: int, eps: float, factory: dict[str, Any]) -> nn.Module:
    if not isinstance(eps, (int, float)) or not 0 <= eps < math.inf:
        raise InputError(f"eps={eps!r} is not valid; pass a small positive number.")
    norm = _choice("norm", name, _NORMS)(width, eps=eps, **factory)
    if width % 8 == 0 and width <= MAX_NORM_WIDTH:
        attach(norm, FusedState((Candidate(Norm()),), width, feeds_fp8=True))
    return norm


class NormLinear(nn.Module):
    """`linear(norm(x))`, where the norm is "rmsnorm" or "layernorm"."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        norm: str = "rmsnorm",
        eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.norm = _fused_norm(norm, in_features, eps, {"device": device, "dtype": dtype})
        self.linear = Linear(in_features, out_features, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.norm(x))


class _Unfused(nn.Module):
    gate: Linear | None
    up: Linear
    act: nn.Module
    down: Linear

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.act(self.up(x)) if self.gate is None else self.act(self.gate(x)) * self.up(x))


class MLP(Fused, _Unfused):
    """`down(act(gate(x)) * up(x))`, or `down(act(up(x)))` if the activation is not gated; optionally after a norm."""

    def __init__(
        self,
        features: int,
        hidden_features: int,
        bias: bool = False,
        *,
        activation: str = "swiglu",
        norm: str | None = None,
        eps: float = 1e-5,
        low_memory: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        chosen = _choice("activation", activation, _ACTIVATIONS)
        self.norm = None if norm is None else _fused_norm(norm, features, eps, {"device": device, "dtype": dtype})
        self.gate = Linear(features, hidden_features, bias, device, dtype) if chosen.gated else None
        self.up = Linear(features, hidden_features, bias, device, dtype)
        approximate = "tanh" if chosen.kind == ActivationKind.GELU_TANH else "none"
        self.act = nn.SiLU() if chosen.kind == ActivationKind.SILU else nn.GELU(approximate)
        self.down = Linear(hidden_features, features, bias, device, dtype)

        names = ("up", "down") if self.gate is None else ("gate", "up", "down")
        assign_scale_rows({name: getattr(self, name) for name in names})
        if self.gate is not None:
            stack([self.gate, self.up])
        candidate = Candidate(FeedForward(), tuple((name,) for name in names), len(names) - 1)
        attach(self, FusedState((candidate,), features, low_memory=bool(low_memory)))

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if self.norm is None:
            return super().forward(x)
        y, norm = (self.norm(x), None) if is_dynamo_compiling() else normalized_by(self.norm, x)
        return super().forward(y) if norm is None else self._fp8_forward(y, norm, (y,), {})
