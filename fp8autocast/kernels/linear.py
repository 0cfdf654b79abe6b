"""The C++ twin of functional/linear.py: a whole pass under delayed scaling as one op, which saves host time.

It launches the same kernels. Its reference is that file, which runs wherever the extension does not.
Outputs keep the input's leading dimensions, which spares autograd a node for each reshape.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .cast import PRODUCER
from .gemm import gemm_flops, gemm_op, portable_gemm_op
from .library import define, nothing
from .producers import Producer, side_by_side
from .quantized import empty_data

MAX_OUTPUTS = 3


class ForwardCall(NamedTuple):
    """The arguments of linear_forward."""

    inputs: list[Tensor]
    producer: int
    variant: int
    weights: list[Tensor]  # with `weight_stats`, one matrix that is in FP8 already
    weight_stats: Tensor | None
    biases: list[Tensor]
    widths: list[int]  # of the outputs
    table: Tensor
    rows: Tensor
    policy: int
    target: float
    want_x_t: bool
    want_weight_t: bool
    dtype: torch.dtype
    fast_accum: bool


class BackwardCall(NamedTuple):
    """The arguments of linear_backward. It computes dx if it has `weight_t`, and dw if it has `x_t`."""

    dy: list[Tensor]  # side by side
    want_bias: bool
    want_dy_t: bool
    x_t: Tensor | None
    x_stats: Tensor | None
    weight_t: Tensor | None
    weight_stats: Tensor | None
    table: Tensor
    rows: Tensor
    record: bool
    encoding: int
    policy: int
    target: float
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    fast_dgrad: bool
    fast_wgrad: bool


def _fake_forward(*args: Any) -> tuple[Tensor, ...]:
    call = ForwardCall(*args)
    x, (m, k) = call.inputs[0], Producer(call.inputs, call.producer, call.variant).shape()
    outputs = [x.new_empty(*x.shape[:-1], n, dtype=call.dtype) for n in call.widths]
    return (
        empty_data(x, call.want_x_t, k, m),
        x.new_empty(4, dtype=torch.float32),
        empty_data(x, call.want_weight_t, k, sum(call.widths)),
        x.new_empty(4 if call.weight_stats is None else 0, dtype=torch.float32),
        *outputs,
        *(nothing(x) for _ in range(MAX_OUTPUTS - len(outputs))),
    )


def _fake_backward(*args: Any) -> tuple[Tensor, ...]:
    call = BackwardCall(*args)
    dy, (m, n) = call.dy[0], side_by_side(call.dy).shape()
    return (
        nothing(dy)
        if call.weight_t is None
        else dy.new_empty(*dy.shape[:-1], call.weight_t.shape[0], dtype=call.input_dtype),
        nothing(dy) if call.x_t is None else dy.new_empty(n, call.x_t.shape[0], dtype=call.weight_dtype),
        dy.new_empty(n) if call.want_bias else nothing(dy),
        empty_data(dy, call.want_dy_t, n, m, call.encoding),
        dy.new_empty(4, dtype=torch.float32),
    )


def _forward_flops(*shapes: Any, **_: object) -> int:
    call = dict(zip(ForwardCall._fields, shapes, strict=True))
    tokens, (_rows, width) = call["inputs"][0][:-1].numel(), call["weights"][0]
    return 2 * tokens * width * sum(call["widths"])


def _backward_flops(*shapes: Any, **_: object) -> int:
    call = dict(zip(BackwardCall._fields, shapes, strict=True))
    tokens, width = call["dy"][0][:-1].numel(), sum(shape[-1] for shape in call["dy"])
    dgrad = tokens * call["weight_t"].numel() if call["weight_t"] else 0
    return 2 * (dgrad + (width * call["x_t"].numel() if call["x_t"] else 0))


_FORWARD = (
    f"({PRODUCER}, Tensor[] weights, Tensor? weight_stats, Tensor[] biases, int[] widths, {{}} table, Tensor rows,"
    " int policy, float target, bool want_x_t, bool want_weight_t, ScalarType dtype, bool fast_accum)"
    " -> (Tensor x_t, Tensor x_stats, Tensor weight_t, Tensor cast_weight_stats, Tensor y, Tensor y2, Tensor y3)"
)
forward_op = define("linear_forward" + _FORWARD.format("Tensor"), None, _fake_forward)
forward_and_record_op = define("linear_forward_and_record" + _FORWARD.format("Tensor(a!)"), None, _fake_forward)
backward_op = define(
    "linear_backward(Tensor[] dy, bool want_bias, bool want_dy_t, Tensor? x_t, Tensor? x_stats, Tensor? weight_t,"
    " Tensor? weight_stats, Tensor table, Tensor rows, bool record, int encoding, int policy, float target,"
    " ScalarType input_dtype, ScalarType weight_dtype, bool fast_dgrad, bool fast_wgrad)"
    " -> (Tensor dx, Tensor dw, Tensor db, Tensor dy_t, Tensor dy_stats)",
    None,
    _fake_backward,
)

# What a selective checkpointing policy saves so as not to recompute products.
PRODUCT_OPS = frozenset({gemm_op, portable_gemm_op, forward_op, forward_and_record_op})
FLOP_FORMULAS = {
    gemm_op: gemm_flops,
    portable_gemm_op: gemm_flops,
    forward_op: _forward_flops,
    forward_and_record_op: _forward_flops,
    backward_op: _backward_flops,
}
