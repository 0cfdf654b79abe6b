"""Current scaling: one scale from the tensor itself, which is therefore read twice."""

from __future__ import annotations

from dataclasses import dataclass

from ..kernels.cast import ScaleAccess, cast_tensor
from ..kernels.enums import Policy
from ..kernels.producers import Producer
from ..kernels.quantized import CastOutputs, CastResult
from .per_tensor import PerTensorQuantizer


@dataclass(frozen=True)
class CurrentQuantizer(PerTensorQuantizer):
    pow2: bool = False

    @property
    def policy(self) -> int:
        return Policy.CURRENT_POW2 if self.pow2 else Policy.CURRENT

    def quantize(
        self, x: Producer, outputs: CastOutputs, scales: ScaleAccess | None = None, role: int = 0
    ) -> CastResult:
        return cast_tensor(x, outputs, self.encoding, self.policy, self.target)
