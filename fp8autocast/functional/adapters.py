"""LoRA adapters within a linear layer's two passes, where they read the FP8 operands that it has cast anyway.

    h = factor * (x * mask) @ A.T        y += h @ B.T
    dh = factor * dy @ B                 dx += (dh @ A) * mask        dA = dh.T @ (x * mask)        dB = dy.T @ h

The layer's own weight does not train, so dA and dB take its gradient's place, and x is saved as it would be for that.
Each adapter has three of the call's parameters, after the biases: A, B and dropout's mask.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..kernels.low_rank import LowRank, thin_gemm_op
from ..kernels.quantized import Quantized
from .plan import LinearPlan
from .saved import Saved


class AdapterGrads(NamedTuple):
    """All that dy gives."""

    terms: list[LowRank]  # dh and A
    d_b: list[Tensor]


def forward(x8: Quantized, tensors: Sequence[Any], plan: LinearPlan) -> Saved:
    """Each adapter's three tensors, and its h."""
    saved: list[Any] = []
    for at, (_, factor) in enumerate(plan.adapters):
        a, b, mask = tensors[3 * at : 3 * at + 3]
        saved += [a, b, mask, thin_gemm_op(*x8[:3], 0, a.shape[1], mask, False, a.t(), factor, plan.out_dtype)]
    return Saved(saved)


def _each(saved: Saved, plan: LinearPlan) -> list[tuple[Any, ...]]:
    """The adapter's first column in the stack's output, its factor, and its saved tensors."""
    return [
        (sum(plan.out_features[:layer]), factor, *saved.tensors[4 * at : 4 * at + 4])
        for at, (layer, factor) in enumerate(plan.adapters)
    ]


def output_terms(saved: Saved, plan: LinearPlan, start: int, stop: int) -> list[LowRank]:
    """For the output that has these columns."""
    return [LowRank(h, b.t(), first - start) for first, _, _, b, _, h in _each(saved, plan) if start <= first < stop]


def backward(dy8: Quantized, saved: Saved, plan: LinearPlan, trains: bool) -> AdapterGrads:
    grads = AdapterGrads([], [])
    for first, factor, a, b, mask, h in _each(saved, plan):
        own_dy = *dy8[:3], first, first + b.shape[0], None
        grads.terms.append(LowRank(thin_gemm_op(*own_dy, False, b, factor, plan.out_dtype), a, 0, mask))
        if trains:
            grads.d_b.append(thin_gemm_op(*own_dy, True, h, 1.0, b.dtype))
    return grads


def parameter_grads(grads: AdapterGrads, x: Saved, plan: LinearPlan) -> list[Tensor | None]:
    found: list[Tensor | None] = []
    x_t = x.transposed(plan.quantizers.input_t, grads.d_b[0])
    for (dh, a, _, mask), d_b in zip(grads.terms, grads.d_b, strict=True):
        d_a = thin_gemm_op(*x_t[:3], 0, dh.shape[0], None if mask is None else mask.t(), False, dh, 1.0, a.dtype)
        found += [d_a.t().contiguous(), d_b, None]
    return found
