"""Fused modules for models written from scratch. `convert` gives existing models the same without them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..functional.norm import NormKind
from ..kernels import layout as L
from .adoption import adopt
from .fused import Assumptions, FeedForwardPlan, FusedFeedForward, FusedNorm, NormPlan
from .layers import house_together, stack
from .linear import Linear

_NORMS = {"rmsnorm": nn.RMSNorm, "layernorm": nn.LayerNorm}
_ACTIVATIONS = {
    "swiglu": L.SILU | L.GATED,
    "geglu": L.GELU | L.GATED,
    "geglu_tanh": L.GELU_TANH | L.GATED,
    "silu": L.SILU,
    "gelu": L.GELU,
    "gelu_tanh": L.GELU_TANH,
}


def _choice(name: str, value: str, choices: dict[str, Any]) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name}={value!r} is not valid; pass one of {', '.join(choices)}.")
    return choices[value]


def _fused_norm(name: str, width: int, eps: float, factory: dict[str, Any]) -> nn.Module:
    if not isinstance(eps, (int, float)) or not 0 <= eps < math.inf:
        raise InputError(f"eps={eps!r} is not valid; pass a small positive number.")
    norm = _choice("norm", name, _NORMS)(width, eps=eps, **factory)
    if width % 8 == 0 and width <= L.MAX_NORM_WIDTH:
        centered = name == "layernorm"
        kind, assumptions = NormKind(float(eps), centered, False), Assumptions((("eps", eps),))
        norm._fp8_plan = NormPlan(kind, width, "weight", "bias" if centered else None, True, True, assumptions)
        adopt(norm, FusedNorm)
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


class MLP(FusedFeedForward, _Unfused):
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
        variant = _choice("activation", activation, _ACTIVATIONS)
        self.norm = None if norm is None else _fused_norm(norm, features, eps, {"device": device, "dtype": dtype})
        self.gate = Linear(features, hidden_features, bias, device, dtype) if variant & L.GATED else None
        self.up = Linear(features, hidden_features, bias, device, dtype)
        approximate = "tanh" if variant % L.GATED == L.GELU_TANH else "none"
        self.act = nn.SiLU() if variant % L.GATED == L.SILU else nn.GELU(approximate)
        self.down = Linear(hidden_features, features, bias, device, dtype)

        names = ("up", "down") if self.gate is None else ("gate", "up", "down")
        house_together({name: getattr(self, name) for name in names})
        if self.gate is not None:
            stack([self.gate, self.up])
        of_act = Assumptions((("approximate", approximate),) if isinstance(self.act, nn.GELU) else ())
        assumptions = Assumptions(children=(("act", type(self.act), of_act),))
        self._fp8_plan = FeedForwardPlan(names, variant, None, bool(low_memory), assumptions)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x if self.norm is None else self.norm(x))
