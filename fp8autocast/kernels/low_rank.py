"""The products that a low-rank adapter adds to a layer. They read its FP8 operands, and keep the adapter in 16 bits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .gemm import gemm, gemm_flops
from .library import define
from .quantized import Quantized, inverse_scales


class ThinProduct(NamedTuple):
    """The arguments of thin_gemm: `factor * (matrix[:, start:stop] * mask) @ thin`, or with that part transposed."""

    data: Tensor
    scale: Tensor
    granularity: int
    start: int
    stop: int
    mask: Tensor | None
    transposed: bool
    thin: Tensor  # a few columns, which are rounded to bfloat16
    factor: float
    dtype: torch.dtype

    def result_shape(self) -> tuple[int, int]:
        return self.stop - self.start if self.transposed else self.data.shape[0], self.thin.shape[1]


def _thin_gemm(*args: Any) -> Tensor:
    call = ThinProduct(*args)
    values = (call.data.float() * inverse_scales(Quantized(*call[:3])))[:, call.start : call.stop]
    values = values if call.mask is None else values * call.mask
    return ((values.t() if call.transposed else values) @ call.thin.bfloat16().float() * call.factor).to(call.dtype)


def thin_flops(*shapes: Any, **_: object) -> int:
    call = dict(zip(ThinProduct._fields, shapes, strict=True))
    return 2 * call["data"][0] * (call["stop"] - call["start"]) * call["thin"][1]


thin_gemm_op = define(
    "thin_gemm(Tensor data, Tensor scale, int granularity, SymInt start, SymInt stop, Tensor? mask, bool transposed,"
    " Tensor thin, float factor, ScalarType dtype) -> Tensor",
    _thin_gemm,
    lambda *args: args[0].new_empty(ThinProduct(*args).result_shape(), dtype=ThinProduct(*args).dtype),
)


class LowRank(NamedTuple):
    """`(left @ right) * mask`, to be added to a product's columns from `start` on."""

    left: Tensor
    right: Tensor
    start: int = 0
    mask: Tensor | None = None


def _gemm_with_terms(*args: Any) -> Tensor:
    bias, dtype, fast_accum, *fields = args[6:]
    out = gemm(Quantized(*args[:3]), Quantized(*args[3:6]), dtype, fast_accum, bias)
    for left, right, start, mask in zip(*fields, strict=True):
        part, left, right = out.narrow(1, start, right.shape[1]), left.to(dtype), right.to(dtype)
        if mask is None:
            part.addmm_(left, right)
        else:
            part.addcmul_(left @ right, mask)
    return out


def gemm_with_terms_flops(*shapes: Any, **_: object) -> int:
    *_product, lefts, rights, _starts, _masks = shapes
    terms = sum(2 * left[0] * right.numel() for left, right in zip(lefts, rights, strict=True))
    return gemm_flops(*shapes) + terms


# One op, since neither a compiler nor a selective checkpoint lets a product's result be changed in place for free.
gemm_with_terms_op = define(
    "gemm_with_terms(Tensor a, Tensor a_scale, int a_granularity, Tensor b, Tensor b_scale, int b_granularity,"
    " Tensor? bias, ScalarType dtype, bool fast_accum, Tensor[] lefts, Tensor[] rights, SymInt[] starts,"
    " Tensor?[] masks) -> Tensor",
    _gemm_with_terms,
    lambda *args: args[0].new_empty(args[0].shape[0], args[3].shape[0], dtype=args[7]),
    has_kernel=False,
)


def gemm_with_terms(
    a: Quantized, b: Quantized, dtype: torch.dtype, fast_accum: bool, bias: Tensor | None, terms: Sequence[LowRank]
) -> Tensor:
    """`gemm`, plus the terms."""
    fields = [[term[at] for term in terms] for at in range(4)]
    return gemm_with_terms_op(*a[:3], *b[:3], bias, dtype, fast_accum, *fields)
