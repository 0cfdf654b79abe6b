"""LoRA on stacked experts, in 16 bits. Each tile of rows has one expert, so each factor is one batched GEMM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.enums import TILE
from ..kernels.routing import Routing, combine_op, take_op


class Factors(NamedTuple):
    """Each expert's weight gains `scaling * b @ a`."""

    a: Tensor  # [experts, rank, in]
    b: Tensor  # [experts, out, rank]
    scaling: float


def _to_rows(x: Tensor, tokens: Tensor) -> Tensor:
    return combine_op(x, tokens[:, None], None, x.dtype)


class _Gather(torch.autograd.Function):
    """Each row's token, or zeros. Its backward needs no atomics, unlike that of indexing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return _to_rows(x, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return combine_op(grad, *ctx.saved_tensors, None, grad.dtype), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        return combine_op(x, rows, None, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _to_rows(grad, *ctx.saved_tensors), None, None


class _RowWeights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return take_op(weights, slots, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return take_op(grad, *ctx.saved_tensors, None), None, None


def _by_tile(adapters: Sequence[Factors], routing: Routing, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """All adapters as one, transposed, for each tile. A GEMM picks them, since indexing has a slow backward."""
    a = torch.cat([adapter.a.to(dtype) for adapter in adapters], 1)
    b = torch.cat([(adapter.b * adapter.scaling).to(dtype) for adapter in adapters], 2)
    picks = (routing.experts[:, None] == torch.arange(a.shape[0], device=a.device)).to(dtype)
    return (picks @ a.flatten(1)).view(-1, *a.shape[1:]).mT, (picks @ b.flatten(1)).view(-1, *b.shape[1:]).mT


def with_first_terms(pre: Tensor, x: Tensor, adapters: Sequence[Factors], routing: Routing) -> Tensor:
    """Adds the adapters' terms for the tokens x to the first projection's rows."""
    a_t, b_t = _by_tile(adapters, routing, pre.dtype)
    rows = _Gather.apply(x.to(pre.dtype), routing.tokens, routing.rows)
    h = rows.view(-1, TILE, rows.shape[1]) @ a_t
    return torch.baddbmm(pre.view(-1, TILE, pre.shape[1]), h, b_t).flatten(0, 1)


def with_last_terms(
    y: Tensor, hidden: Tensor, weights: Tensor, adapters: Sequence[Factors], routing: Routing
) -> Tensor:
    """Adds the adapters' terms for the rows `hidden` to the tokens y. `weights` are the slots'."""
    a_t, b_t = _by_tile(adapters, routing, y.dtype)
    row_weights = _RowWeights.apply(weights, routing.slots, routing.rows)
    h = (hidden.to(y.dtype).reshape(-1, TILE, hidden.shape[1]) @ a_t) * row_weights.view(-1, TILE, 1)
    return y + _Combine.apply((h.to(y.dtype) @ b_t).flatten(0, 1), routing.tokens, routing.rows)
