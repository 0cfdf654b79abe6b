"""linear.py and mlp.py for plain delayed scaling, with one op for each layer's casts and products.

The kernels and the results are the same. A small layer's time is the host's, and this takes a third of the calls.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import layout as L
from ..kernels import ops
from .gradients import Needs, refuse_double_backward, split_rows
from .stage import Stage


def fits(stage: Stage, weights: Sequence[Tensor], biases: Sequence[Tensor | None], dtype: torch.dtype) -> bool:
    """Whether the call needs no padding, no kept or recast operand, and no bias outside the product."""
    if (
        stage.recompute
        or stage.kept is not None
        or stage.scheme.grad.policy >= L.CURRENT
        or len(weights) > L.MAX_OUTPUTS
    ):
        return False
    for weight, bias in zip(weights, biases, strict=True):
        outputs, inputs = weight.shape
        if outputs % 16 or inputs % 16 or not inputs or (bias is None) != (biases[0] is None):
            return False
        if bias is not None and (bias.dtype != dtype or dtype == torch.float32):
            return False
    return True


def _forward(
    source: Any, weights: Any, biases: Any, separate: bool, stage: Any, keep_x: bool, keep_w: bool, dtype: torch.dtype
) -> tuple[list[Tensor], list[Any]]:
    """The outputs, and [x_t, x_info, weight_t, weight_info]."""
    (table, sink, layers), rule = stage.forward, stage.scheme.input
    op = ops.linear_forward_and_record if sink is table else ops.linear_forward
    x_t, x_info, weight_t, weight_info, *outputs = op(
        *source, weights, [] if biases[0] is None else biases, separate, table, layers,
        rule.policy == L.GUARDED, rule.target, keep_x, keep_w, dtype, stage.scheme.fast_accum[0],
    )  # fmt: skip
    if sink is not None and sink is not table:
        ops.record(sink, [layers, layers], [L.INPUT, L.WEIGHT], [x_info, weight_info])
    held = [x_t if keep_x else None, x_info, weight_t if keep_w else None, weight_info]
    return outputs[: len(weights) if separate else 1], held


def _backward(source: Any, wants: int, held: Any, scheme: Any, slots: Any, needs: Needs) -> Any:
    (table, sink, layers), rule = slots, scheme.grad
    return ops.linear_backward(
        *source, wants | L.WANT_SUMS * needs.bias, *held, table, layers, rule.policy == L.GUARDED, rule.target,
        sink is not None, rule.encoding, needs.input_dtype, needs.weight_dtype, *scheme.fast_accum[1:],
    )  # fmt: skip


def _hand_out(dw: Tensor, db: Tensor, needs: Needs, sizes: list[int]) -> tuple[Tensor | None, ...]:
    if len(sizes) == 1:
        return dw if needs.weight else None, db if needs.bias else None
    return *split_rows(dw if needs.weight else None, sizes), *split_rows(db if needs.bias else None, sizes)


class Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        (stage, needs, dtype, origin), count = call, len(parameters) // 2
        source, weights = ([x], L.ROWS, 0) if origin is None else origin, list(parameters[:count])
        outputs, held = _forward(
            source, weights, list(parameters[count:]), True, stage, needs.weight, needs.input, dtype
        )
        ctx.save_for_backward(*held)
        ctx.call = stage.scheme, stage.backward, needs, [weight.shape[0] for weight in weights]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        scheme, slots, needs, sizes = ctx.call
        dx, dw, db, _, _ = _backward((list(grads), L.COLUMNS, 0), 0, ctx.saved_tensors, scheme, slots, needs)
        return None, dx if needs.input else None, *_hand_out(dw, db, needs, sizes)


class FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, x: Tensor, down_weight: Tensor, down_bias: Any, *ups: Any) -> Tensor:
        (up_stage, down_stage, up, down, activation, dtype, origin), count = call, len(ups) // 2
        source, weights = ([x], L.ROWS, 0) if origin is None else origin, list(ups[:count])
        bias = ups[count] if ups[count] is None or count == 1 else torch.cat(ups[count:])
        (pre,), held_up = _forward(source, weights, [bias], False, up_stage, up.weight, up.input, dtype)
        hidden = [pre], L.ACTIVATION, activation
        (y,), held_down = _forward(hidden, [down_weight], [down_bias], False, down_stage, False, True, dtype)
        ctx.save_for_backward(pre, *held_up, *held_down)
        sizes = [weight.shape[0] for weight in weights]
        ctx.call = up_stage.scheme, up_stage.backward, down_stage.backward, up, down, activation, sizes
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        scheme, up_slots, down_slots, up, down, activation, sizes = ctx.call
        pre, *held = ctx.saved_tensors
        d_hidden, _, d_down_bias, dy_t, dy_info = _backward(
            ([dy], L.ROWS, 0), L.WANT_COL * down.weight, held[4:], scheme, down_slots, down
        )
        hidden_info, d_down = held[5], None
        d_pre = [pre, d_hidden, hidden_info], L.ACTIVATION_GRAD, activation
        dx, d_up, d_bias, hidden_t, _ = _backward(d_pre, L.WANT_HIDDEN * down.weight, held[:4], scheme, up_slots, up)
        if down.weight:
            del d_pre, d_hidden
            d_down = ops.product(
                dy_t, dy_info, L.TENSOR, hidden_t, hidden_info, L.TENSOR, None, down.weight_dtype, scheme.fast_accum[2]
            )
        d_down_bias = d_down_bias if down.bias else None
        return None, dx if up.input else None, d_down, d_down_bias, *_hand_out(d_up, d_bias, up, sizes)
