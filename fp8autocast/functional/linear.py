"""A linear layer, or a stack of them on one input, as three FP8 products.

    y  = x    @ W.T      sums over the input features
    dx = dy   @ W        sums over the output features
    dW = dy.T @ x        sums over the tokens

The hardware wants the summed dimension contiguous in both operands, so backward needs x, W and dy transposed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import StateError
from ..kernels import layout as L
from ..kernels import ops
from ..kernels.operand import multiply, row_range
from ..state import local
from .quantize import UNQUANTIZED, Source, cast_input, cast_weights, measure, quantize, restore, save, transposed
from .stage import Slots, Stage, is_delayed


class Needs(NamedTuple):
    """Which gradients backward must give, and in which types."""

    input: bool
    weight: bool
    bias: bool
    input_dtype: torch.dtype
    weight_dtype: torch.dtype

    def wants(self) -> int:
        return L.WANT_ROW * self.input | L.WANT_COL * self.weight | L.WANT_SUMS * self.bias


def needs_of(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Needs:
    on = torch.is_grad_enabled()
    weight = on and any([one.requires_grad for one in weights])
    bias = on and any([one is not None and one.requires_grad for one in biases])
    return Needs(on and x.requires_grad, weight, bias, x.dtype, weights[0].dtype)


class _NoBackward:
    def save_for_backward(self, *_: Tensor) -> None:
        pass


def run(function: Any, differentiable: bool, *arguments: Any) -> Any:
    """`function.apply`. Without gradients Dynamo miscounts a forward's *args, and eager mode can save the time."""
    return function.apply(*arguments) if differentiable else function.forward(_NoBackward(), *arguments)


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise StateError("FP8 layers have no second derivative; run what needs create_graph=True outside the block.")


def split_rows(stacked: Tensor | None, sizes: Sequence[int]) -> Sequence[Tensor | None]:
    if stacked is None or len(sizes) == 1:
        return [stacked] * len(sizes)
    return stacked.split(list(sizes))


def bias_grads(sums: Tensor | None, sizes: Sequence[int], dtypes: Sequence[torch.dtype | None]) -> list[Tensor | None]:
    parts = zip(split_rows(sums, sizes), dtypes, strict=True)
    return [None if part is None or dtype is None else part.to(dtype) for part, dtype in parts]


def dtypes_of(biases: Sequence[Tensor | None]) -> list[torch.dtype | None]:
    return [None if bias is None else bias.dtype for bias in biases]


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stage: Stage, needs: Needs, dtype: torch.dtype, origin: Source | None, x: Tensor, *parameters: Any
    ) -> tuple[Tensor, ...]:
        weights, biases = parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]
        x8, held_x = cast_input(Source([x]) if origin is None else origin, stage, needs.weight)
        w8, held_w = cast_weights(weights, stage, needs.input)
        save(ctx, held_x, held_w)
        ctx.stage, ctx.needs = Stage(stage.scheme, None, stage.backward, stage.recompute), needs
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
            dx = multiply(dy.row, transposed(held_w, scheme.weight_t, dy.row.data), needs.input_dtype, scheme.fast_accum[1])
        if held_x.form == UNQUANTIZED:
            dw = (grads[0].t() @ held_x.tensors[0].to(grads[0].dtype)).to(needs.weight_dtype)
        elif needs.weight:
            dw = multiply(dy.col, transposed(held_x, scheme.input_t, dy.col.data), needs.weight_dtype, scheme.fast_accum[2])
        db = bias_grads(dy.sums if needs.bias else None, ctx.sizes, ctx.bias_dtypes)
        return None, None, None, None, dx, *split_rows(dw, ctx.sizes), *db


class _DelayedLinear(torch.autograd.Function):
    """_Projection's commonest case with one op for each pass, because a small layer's time is the host's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: Any) -> Tensor:
        (scheme, (table, sink, layers), backward, *_), needs, dtype = call
        rule = scheme.input
        y, x_t, x_info, weight_t, weight_info = ops.linear_forward(
            x, weight, bias, table, layers, rule.policy == L.GUARDED, rule.target, sink is not None,
            needs.weight, needs.input, dtype, scheme.fast_accum[0],
        )  # fmt: skip
        ctx.save_for_backward(x_t if needs.weight else None, x_info, weight_t if needs.input else None, weight_info)
        ctx.call = scheme, backward, needs, dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        scheme, (table, sink, layers), needs, dtype = ctx.call
        rule = scheme.grad
        dx, dw, db = ops.linear_backward(
            dy, *ctx.saved_tensors, table, layers, rule.policy == L.GUARDED, rule.target, sink is not None,
            rule.encoding, needs.bias, needs.input_dtype, needs.weight_dtype, *scheme.fast_accum[1:],
        )  # fmt: skip
        return dx if needs.input else None, dw if needs.weight else None, db.to(dtype) if needs.bias else None, None


def _fits_one_op(stage: Stage, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> bool:
    # Under a checkpoint the products stay visible, so that a selective policy can name them.
    if torch.compiler.is_dynamo_compiling() or local.regions or local.replay is not None:
        return False
    if stage.recompute or stage.kept is not None or not is_delayed(stage.scheme) or stage.scheme.grad.policy >= L.CURRENT:
        return False
    outputs, inputs = weight.shape
    return inputs > 0 and not (inputs % 16 or outputs % 16) and (bias is None or bias.dtype == dtype != torch.float32)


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
    if origin is None and len(weights) == 1 and _fits_one_op(stage, weights[0], biases[0], dtype):
        return (_DelayedLinear.apply(x, weights[0], biases[0], (stage, needs, dtype)),)
    return run(_Projection, needs.wants() != 0, stage, needs, dtype, origin, x, *weights, *biases)


class _MeasureGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, slots: Slots | None) -> Tensor:
        ctx.slots = slots
        return y.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        measure(dy.detach().reshape(-1, dy.shape[-1]), ctx.slots, L.GRAD_OUTPUT)
        return dy, None


def observe(x: Tensor, weight: Tensor, y: Tensor, stage: Stage) -> Tensor:
    """Records the amaxes of a layer whose product did not; returns y."""
    measure(x.detach(), stage.forward, L.INPUT)
    measure(weight.detach(), stage.forward, L.WEIGHT)
    return _MeasureGradient.apply(y, stage.backward) if y.requires_grad else y
