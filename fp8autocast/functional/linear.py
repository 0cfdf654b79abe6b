"""A linear layer, or a stack of them on one input, as three FP8 products.

    y  = x    @ W.T      sums over the input features
    dx = dy   @ W        sums over the output features
    dW = dy.T @ x        sums over the tokens

The hardware wants the summed dimension contiguous in both operands, so backward needs x, W and dy transposed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import layout as L
from ..kernels.operand import multiply, row_range
from . import direct
from .gradients import Needs, bias_grads, dtypes_of, needs_of, refuse_double_backward, run, split_rows
from .quantize import (
    UNQUANTIZED,
    Source,
    cast_input,
    cast_weights,
    measure,
    measure_gradient,
    quantize,
    restore,
    save,
    transposed,
)
from .stage import Slots, Stage


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stage: Stage, needs: Needs, dtype: torch.dtype, origin: Source | None, x: Tensor, *parameters: Any
    ) -> tuple[Tensor, ...]:
        weights, biases = parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]
        x8, held_x = cast_input(Source([x]) if origin is None else origin, stage, needs.weight)
        w8, held_w = cast_weights(weights, stage, needs.input)
        save(ctx, held_x, held_w)
        ctx.stage, ctx.needs = stage.for_backward(), needs
        ctx.sizes, ctx.bias_dtypes = [weight.shape[0] for weight in weights], dtypes_of(biases)
        # One product each: slices of a shared output could not be changed in place, nor freed one by one.
        outputs, start = [], 0
        for size, bias in zip(ctx.sizes, biases, strict=True):
            part = w8 if len(weights) == 1 else row_range(w8, start, start + size)
            outputs.append(multiply(x8, part, dtype, stage.scheme.fast_accum[0], bias))
            start += size
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        scheme, needs, (held_x, held_w) = ctx.stage.scheme, ctx.needs, restore(ctx)
        wants = needs.wants() & ~L.WANT_COL if held_x.form == UNQUANTIZED else needs.wants()
        source = Source(list(grads), L.COLUMNS if len(grads) > 1 else L.ROWS)
        dy = quantize(source, scheme.grad, wants, ctx.stage.backward, L.GRAD_OUTPUT)
        dx = dw = None
        if needs.input:
            dx = multiply(
                dy.row, transposed(held_w, scheme.weight_t, dy.row.data), needs.input_dtype, scheme.fast_accum[1]
            )
        if held_x.form == UNQUANTIZED:
            dw = (grads[0].t() @ held_x.tensors[0].to(grads[0].dtype)).to(needs.weight_dtype)
        elif needs.weight:
            dw = multiply(
                dy.col, transposed(held_x, scheme.input_t, dy.col.data), needs.weight_dtype, scheme.fast_accum[2]
            )
        db = bias_grads(dy.sums if needs.bias else None, ctx.sizes, ctx.bias_dtypes)
        return None, None, None, None, dx, *split_rows(dw, ctx.sizes), *db


def project(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    stage: Stage,
    dtype: torch.dtype,
    origin: Source | None = None,
) -> Sequence[Tensor]:
    """`x @ weight.T + bias` for each weight, for a matrix x. `origin` computes x, and is then read in its place."""
    needs = needs_of(x, weights, biases)
    if direct.fits(stage, weights, biases, dtype):
        return run(direct.Projection, needs.wants() != 0, (stage, needs, dtype, origin), x, *weights, *biases)
    return run(_Projection, needs.wants() != 0, stage, needs, dtype, origin, x, *weights, *biases)


class _MeasureGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, slots: Slots | None) -> Tensor:
        ctx.slots = slots
        return y.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return measure_gradient(dy, ctx.slots), None


def observe(x: Tensor, weight: Tensor, y: Tensor, stage: Stage) -> Tensor:
    """Records the amaxes of a layer whose product did not; returns y."""
    measure(x.detach(), stage.forward, L.INPUT)
    measure(weight.detach(), stage.forward, L.WEIGHT)
    return _MeasureGradient.apply(y, stage.backward) if y.requires_grad else y
