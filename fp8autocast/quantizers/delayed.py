"""Delayed scaling: one pass over the tensor, with the scale that earlier steps left in the table."""

from __future__ import annotations

from dataclasses import dataclass

from ..kernels.cast import ScaleAccess, cast_tensor
from ..kernels.enums import Policy
from ..kernels.producers import Producer
from ..kernels.quantized import CastOutputs, CastResult
from .per_tensor import PerTensorQuantizer


@dataclass(frozen=True)
class DelayedQuantizer(PerTensorQuantizer):
    """The cast learns the true amax as it goes. With `guard`, it is repeated on the device if the scale was stale."""

    margin: int = 0
    guard: bool = True

    uses_history = True

    @property
    def policy(self) -> int:
        return Policy.GUARDED if self.guard else Policy.UNGUARDED

    @property
    def target(self) -> float:
        return (448.0, 57344.0)[self.encoding] / (1 << int(self.margin))

    def quantize(
        self, x: Producer, outputs: CastOutputs, scales: ScaleAccess | None = None, role: int = 0
    ) -> CastResult:
        return cast_tensor(x, outputs, self.encoding, self.policy, self.target, scales, role)
