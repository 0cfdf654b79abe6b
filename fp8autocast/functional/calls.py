"""The arguments and the results of a linear layer's two passes."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ..kernels.cast import ScaleAccess
from ..kernels.quantized import Quantized
from .plan import LinearPlan
from .weights import WeightSource


class LinearCall(NamedTuple):
    """One call of a layer, or of a stack, apart from the tensors that autograd differentiates."""

    plan: LinearPlan
    weight: WeightSource
    scales: ScaleAccess | None  # None where the recipe keeps no state
    grad_scales: ScaleAccess | None


class Grads(NamedTuple):
    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    dy_t: Quantized | None  # for a weight gradient that is still to be computed
