"""What takes the place of Transformer Engine's fused modules. Plain modules, which `convert` then fuses."""

from __future__ import annotations

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn


def _gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _squared_relu(x: Tensor) -> Tensor:
    return F.relu(x).square()


# By Transformer Engine's name: the function, and whether the first half of the features gates the second.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], bool]] = {
    "gelu": (_gelu, False),
    "geglu": (_gelu, True),
    "silu": (F.silu, False),
    "swiglu": (F.silu, True),
    "relu": (F.relu, False),
    "reglu": (F.relu, True),
    "srelu": (_squared_relu, False),
    "sreglu": (_squared_relu, True),
}


class Norm(nn.Module):
    """LayerNorm, or RMSNorm where there is no bias."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, eps: float, zero_centered_gamma: bool) -> None:
        super().__init__()
        self.weight, self.bias, self.eps, self.zero_centered_gamma = weight, bias, eps, zero_centered_gamma

    def forward(self, x: Tensor) -> Tensor:
        # In float32, where adding one does not round a small weight away.
        gain = self.weight.float() + 1 if self.zero_centered_gamma else self.weight.float()
        if self.bias is None:
            return F.rms_norm(x.float(), gain.shape, gain, self.eps).to(x.dtype)
        return F.layer_norm(x.float(), gain.shape, gain, self.bias.float(), self.eps).to(x.dtype)


class FeedForward(nn.Module):
    def __init__(self, fc1: nn.Linear, activation: str, fc2: nn.Linear) -> None:
        super().__init__()
        self.fc1, self.activation, self.fc2 = fc1, activation, fc2

    def forward(self, x: Tensor) -> Tensor:
        function, gated = ACTIVATIONS[self.activation]
        if not gated:
            return self.fc2(function(self.fc1(x)))
        gate, up = self.fc1(x).chunk(2, -1)
        return self.fc2(function(gate) * up)
