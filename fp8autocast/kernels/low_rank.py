"""The GEMMs that a low-rank adapter adds to a layer. They read its FP8 operands, and keep the adapter in 16 bits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .gemm import GEMM_ARGUMENTS, accumulates_fast, add_gemm, gemm_flops
from .library import define
from .quantized import Quantized, inverse_scales


class ThinGemm(NamedTuple):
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
    call = ThinGemm(*args)
    values = (call.data.float() * inverse_scales(Quantized(*call[:3])))[:, call.start : call.stop]
    values = values if call.mask is None else values * call.mask
    return ((values.t() if call.transposed else values) @ call.thin.bfloat16().float() * call.factor).to(call.dtype)


def thin_flops(*shapes: Any, **_: object) -> int:
    call = dict(zip(ThinGemm._fields, shapes, strict=True))
    return 2 * call["data"][0] * (call["stop"] - call["start"]) * call["thin"][1]


thin_gemm_op = define(
    "thin_gemm(Tensor data, Tensor scale, int granularity, SymInt start, SymInt stop, Tensor? mask, bool transposed,"
    " Tensor thin, float factor, ScalarType dtype) -> Tensor",
    _thin_gemm,
    lambda *args: args[0].new_empty(ThinGemm(*args).result_shape(), dtype=ThinGemm(*args).dtype),
)


class LowRank(NamedTuple):
    """`(left @ right) * mask`, to be added to a GEMM's columns from `start` on. With a mask, to all of them."""

    left: Tensor
    right: Tensor
    start: int = 0
    mask: Tensor | None = None


def _side_by_side(terms: Sequence[LowRank], width: int) -> tuple[Tensor, Tensor]:
    """The factors of the terms' sum, since each GEMM would be a pass over the result."""
    if len(terms) == 1 and terms[0].right.shape[1] == width:
        return terms[0].left, terms[0].right
    rights = [F.pad(term.right, (term.start, width - term.start - term.right.shape[1])) for term in terms]
    return torch.cat([term.left for term in terms], 1), torch.cat(rights)


def _gemm_with_terms(*args: Any) -> Tensor:
    """The terms come first. The FP8 GEMM, which is bound by arithmetic, then reads them at little cost."""
    a, b, (bias, dtype, fast_accum, *fields) = Quantized(*args[:3]), Quantized(*args[3:6]), args[6:]
    terms = [LowRank(left.to(dtype), right.to(dtype), *rest) for left, right, *rest in zip(*fields, strict=True)]
    masked = [(term.left, term.right, term.mask) for term in terms if term.mask is not None]
    if whole := [term for term in terms if term.mask is None]:
        left, right = _side_by_side(whole, len(b.data))
        out = F.linear(left, right.t(), None if bias is None else bias.to(dtype))
    else:
        left, right, mask = masked.pop()
        out = (left @ right).mul_(mask) if bias is None else torch.addcmul(bias.to(dtype), left @ right, mask)
    for left, right, mask in masked:
        out.addcmul_(left @ right, mask)
    add_gemm(out, a, b, fast_accum)
    return out


def gemm_with_terms_flops(*shapes: Any, **_: object) -> int:
    *_gemm, lefts, rights, _starts, _masks = shapes
    terms = sum(2 * left[0] * right.numel() for left, right in zip(lefts, rights, strict=True))
    return gemm_flops(*shapes) + terms


# One op, since neither a compiler nor a selective checkpoint lets a GEMM's result be changed in place for free.
gemm_with_terms_op = define(
    f"gemm_with_terms({GEMM_ARGUMENTS}, Tensor[] lefts, Tensor[] rights, SymInt[] starts, Tensor?[] masks) -> Tensor",
    _gemm_with_terms,
    lambda *args: args[0].new_empty(args[0].shape[0], args[3].shape[0], dtype=args[7]),
    has_kernel=False,
)


def gemm_with_terms(
    a: Quantized,
    b: Quantized,
    dtype: torch.dtype,
    fast_accum: bool | None,
    bias: Tensor | None,
    terms: Sequence[LowRank],
) -> Tensor:
    """`gemm`, plus the terms."""
    fields = [[term[at] for term in terms] for at in range(4)]
    return gemm_with_terms_op(*a[:3], *b[:3], bias, dtype, accumulates_fast(fast_accum, a.data.shape[1]), *fields)
