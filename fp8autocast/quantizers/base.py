"""What a quantiser is, and the six of them that a linear layer needs."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from torch import Tensor

from ..formats import E4M3
from ..kernels.cast import ScaleAccess
from ..kernels.enums import Granularity
from ..kernels.producers import Producer
from ..kernels.quantized import CastOutputs, CastResult, Quantized


@dataclass(frozen=True)
class Quantizer:
    """Fields are ints and bools: `torch.compile(dynamic=True)` makes a stored float symbolic, and then fails."""

    encoding: int = E4M3.code

    granularity: ClassVar[int]
    per_tensor: ClassVar[bool]  # follows from the granularity
    uses_history: ClassVar[bool] = False  # it reads its scale from the model's table
    alignment: ClassVar[int] = 16  # stacked weights and fused activations need widths that are multiples of this

    def __init_subclass__(cls) -> None:
        cls.per_tensor = getattr(cls, "granularity", None) == Granularity.TENSOR

    def quantize(
        self, x: Producer, outputs: CastOutputs, scales: ScaleAccess | None = None, role: int = 0
    ) -> CastResult:
        raise NotImplementedError

    def recast_transposed(self, x: Producer, stats: Tensor | None, after: Tensor) -> Quantized:
        """In backward, the transpose that forward did not write. `after` is any result of backward."""
        return self.quantize(x, CastOutputs(data=False, data_t=True)).matrix.t()

    def slice_rows(self, matrix: Quantized, start: int, stop: int) -> Quantized:
        """One weight of a stack."""
        raise NotImplementedError


class FastAccum(NamedTuple):
    """Which GEMMs let the tensor cores accumulate in their own, lower precision."""

    fprop: bool | None = False  # None: where the sum is short
    dgrad: bool = False
    wgrad: bool = False


@dataclass(frozen=True)
class LinearQuantizers:
    """For y = input @ weight.T, dx = grad @ weight_t.T and dw = grad_t @ input_t.T."""

    input: Quantizer
    weight: Quantizer
    grad: Quantizer
    input_t: Quantizer
    weight_t: Quantizer
    grad_t: Quantizer
    fast_accum: FastAccum
    symmetric: bool  # one cast gives both orientations of each operand, which fusion relies on

    @property
    def wgrad_in_fp8(self) -> bool:
        return self.grad_t.granularity != Granularity.NONE

    def __hash__(self) -> int:
        # Each call of a layer looks its plan up by this, and hashing all fields would take microseconds.
        return self.input.granularity + self.grad.encoding


@functools.cache
def symmetric(input: Quantizer, weight: Quantizer, grad: Quantizer, fast_accum: FastAccum) -> LinearQuantizers:
    """Each operand has one quantiser for both orientations. Equal recipes share the result, so it compares at once."""
    return LinearQuantizers(input, weight, grad, input, weight, grad, fast_accum, True)


def mixed(forward: LinearQuantizers, backward: LinearQuantizers) -> LinearQuantizers:
    fast_accum = backward.fast_accum._replace(fprop=forward.fast_accum.fprop)
    if forward.input.granularity == backward.grad.granularity and backward.symmetric:
        return symmetric(forward.input, forward.weight, backward.grad, fast_accum)
    return replace(backward, input=forward.input, weight=forward.weight, fast_accum=fast_accum, symmetric=False)
