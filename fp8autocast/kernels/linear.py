"""The C++ twin of functional/linear.py: a whole pass under delayed scaling as one op, which saves host time.

It launches the same kernels. Its reference is that file, which runs wherever the extension does not.
Outputs keep the input's leading dimensions, which spares autograd a node for each reshape.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .cast import PRODUCER
from .enums import READY
from .gemm import add_gemm_flops, add_gemm_op, gemm_flops, gemm_op, portable_gemm_op
from .grouped import grouped_flops, grouped_gemm_op, one_by_one_op
from .library import define
from .low_rank import gemm_with_terms_flops, gemm_with_terms_op, thin_flops, thin_gemm_op
from .producers import Producer, side_by_side
from .quantized import empty_data, matrix_shape

MAX_OUTPUTS = 3


class ForwardCall(NamedTuple):
    """The arguments of linear_forward."""

    inputs: list[Tensor]
    producer: int
    variant: int
    weights: list[Tensor]  # with `weight_stats`, one matrix that is in FP8 already
    weight_stats: Tensor | None
    biases: list[Tensor]
    table: Tensor
    rows: Tensor
    amax_out: Tensor | None  # the write is not declared; see cast.py
    want_x_t: bool
    want_weight_t: bool
    widths: list[int]  # of the outputs
    policy: int
    target: float
    dtype: torch.dtype
    fast_accum: bool


class BackwardCall(NamedTuple):
    """The arguments that both backward ops end with. Each operand is a `Saved` of functional/saved.py."""

    x: list[Tensor]
    x_producer: int
    x_variant: int
    weight: list[Tensor]
    weight_producer: int
    weight_variant: int
    want_bias: bool
    total: Tensor | None  # takes the weight's gradient; only eager calls pass one, so the write is not declared
    rows: Tensor
    table: Tensor
    record: bool
    encoding: int
    policy: int
    target: float
    fast_dgrad: bool
    fast_wgrad: bool
    input_dtype: torch.dtype
    weight_dtype: torch.dtype


def _fake_forward(*args: Any) -> tuple[Tensor | None, ...]:
    call = ForwardCall(*args)
    x, (m, k) = call.inputs[0], Producer(call.inputs, call.producer, call.variant).shape()
    return (
        empty_data(x, True, k, m) if call.want_x_t else None,
        x.new_empty(4, dtype=torch.float32),
        empty_data(x, True, k, sum(call.widths)) if call.want_weight_t else None,
        x.new_empty(4, dtype=torch.float32) if call.weight_stats is None else None,
        *[x.new_empty(*x.shape[:-1], n, dtype=call.dtype) for n in call.widths],
        *[None] * (MAX_OUTPUTS - len(call.widths)),
    )


def saved_width(tensors: list[Any], producer: int, variant: int) -> int:
    """The layer's input width, from a saved operand's tensors or from their shapes."""
    shapes = [one.shape if isinstance(one, Tensor) else one for one in tensors[1:]]
    if producer == READY:
        return shapes[0][0]
    return Producer([torch.empty(1, shapes[0][-1], device="meta")], producer, variant).shape()[1]


def _fake_grads(dy: Tensor, width: int, call: BackwardCall) -> tuple[Tensor | None, ...]:
    returns_dw = call.x and call.total is None
    return (
        dy.new_empty(*dy.shape[:-1], saved_width(*call[3:6]), dtype=call.input_dtype) if call.weight else None,
        dy.new_empty(width, saved_width(*call[:3]), dtype=call.weight_dtype) if returns_dw else None,
        dy.new_empty(width) if call.want_bias else None,
    )


def _fake_backward(dys: list[Tensor], *rest: Any) -> tuple[Tensor | None, ...]:
    return _fake_grads(dys[0], side_by_side(dys).shape()[1], BackwardCall(*rest))


def _fake_feed_forward_backward(dy: Tensor, pre: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    _, _, hidden_stats, *down, want_bias, total, _, dtype, leaves_dw = args[:11]
    returns_dw, call = hidden_stats is not None and total is None, BackwardCall(*args[11:])
    (dx, dw, db), (rows, cols) = _fake_grads(dy, pre.shape[-1], call), matrix_shape(pre)
    return (
        dx,
        empty_data(dy, True, cols, rows, call.encoding) if leaves_dw else dw,
        db,
        dy.new_empty(dy.shape[-1], saved_width(*down), dtype=dtype) if returns_dw else None,
        dy.new_empty(dy.shape[-1]) if want_bias else None,
        dy.new_empty(4, dtype=torch.float32) if leaves_dw else None,
    )


def _forward_flops(*shapes: Any, **_: object) -> int:
    call = dict(zip(ForwardCall._fields, shapes, strict=True))
    tokens, (_rows, width) = call["inputs"][0][:-1].numel(), call["weights"][0]
    return 2 * tokens * width * sum(call["widths"])


def _backward_flops(dys: list[torch.Size], *rest: Any, **_: object) -> int:
    return sum(2 * dy.numel() * saved_width(*operand) for dy in dys for operand in (rest[:3], rest[3:6]) if operand[0])


def _feed_forward_backward_flops(dy: torch.Size, pre: torch.Size, *rest: Any, **_: object) -> int:
    _, _, hidden_stats, *down = rest[:6]
    first = _backward_flops([pre], [] if rest[10] else rest[11], *rest[12:])
    return 2 * dy.numel() * saved_width(*down) * (1 if hidden_stats is None else 2) + first


forward_op = define(
    f"linear_forward({PRODUCER}, Tensor[] weights, Tensor? weight_stats, Tensor[] biases, Tensor table, Tensor rows,"
    " Tensor? amax_out, bool want_x_t, bool want_weight_t, int[] widths, int policy, float target,"
    " ScalarType dtype, bool fast_accum)"
    " -> (Tensor? x_t, Tensor x_stats, Tensor? weight_t, Tensor? cast_weight_stats, Tensor y, Tensor? y2, Tensor? y3)",
    None,
    _fake_forward,
)
_BACKWARD = (
    "Tensor[] x, int x_producer, int x_variant, Tensor[] weight, int weight_producer, int weight_variant,"
    " bool want_bias, Tensor? total, Tensor rows, Tensor table, bool record, int encoding, int policy, float target,"
    " bool fast_dgrad, bool fast_wgrad, ScalarType input_dtype, ScalarType weight_dtype"
)
backward_op = define(
    f"linear_backward(Tensor[] dy, {_BACKWARD}) -> (Tensor? dx, Tensor? dw, Tensor? db)", None, _fake_backward
)
# The last layer, the activation, and the first layer. `hidden_stats` asks for the last layer's weight gradient.
# With `leaves_dw`, dw's place holds that product's first operand, which has `d_pre_stats`.
feed_forward_backward_op = define(
    "feed_forward_backward(Tensor dy, Tensor pre, Tensor? pre_stats, int activation, Tensor? hidden_stats,"
    " Tensor[] down, int down_producer, int down_variant, bool want_down_bias, Tensor? down_total, Tensor down_rows,"
    f" ScalarType down_dtype, bool leaves_dw, {_BACKWARD})"
    " -> (Tensor? dx, Tensor? dw, Tensor? db, Tensor? d_down, Tensor? d_down_bias, Tensor? d_pre_stats)",
    None,
    _fake_feed_forward_backward,
)


def _fake_experts_backward(dy: Tensor, pre: Tensor, *args: Any) -> tuple[Tensor, ...]:
    _, _, _, weights, (_, x), _, (_, down), (*_, starts), *_, input_dtype, weight_dtype = args
    count = starts.shape[0] - 1
    return (
        x.new_empty(x.shape, dtype=input_dtype),
        weights.new_empty(weights.shape, dtype=torch.float32),
        x.new_empty(count, pre.shape[1], x.shape[1], dtype=weight_dtype),
        x.new_empty(count, dy.shape[1], down.shape[0], dtype=weight_dtype),
    )


# Of `_Experts` in functional/experts.py. `x`, `up` and `down` are the tensors of a `Saved`.
experts_backward_op = define(
    "experts_backward(Tensor dy, Tensor pre, Tensor? pre_stats, int activation, Tensor hidden_scale, Tensor weights,"
    " Tensor[] x, Tensor[] up, Tensor[] down, Tensor[] routing, Tensor table, Tensor up_rows, Tensor down_rows,"
    " bool record, int encoding, int policy, float target, bool fast_dgrad, bool fast_wgrad, ScalarType input_dtype,"
    " ScalarType weight_dtype) -> (Tensor dx, Tensor d_weights, Tensor d_up, Tensor d_down)",
    None,
    _fake_experts_backward,
)

# What a selective checkpointing policy saves so as not to recompute products.
PRODUCT_OPS = frozenset({gemm_op, portable_gemm_op, forward_op, grouped_gemm_op, one_by_one_op, gemm_with_terms_op})
FLOP_FORMULAS: dict[Any, Any] = {
    grouped_gemm_op: grouped_flops,
    one_by_one_op: grouped_flops,
    gemm_op: gemm_flops,
    gemm_with_terms_op: gemm_with_terms_flops,
    thin_gemm_op: thin_flops,
    portable_gemm_op: gemm_flops,
    forward_op: _forward_flops,
    add_gemm_op: add_gemm_flops,
    backward_op: _backward_flops,
    feed_forward_backward_op: _feed_forward_backward_flops,
}
