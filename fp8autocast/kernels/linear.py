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
from .routing import Routing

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

    def width_of_x(self) -> int:
        return saved_width(self.x, self.x_producer, self.x_variant)

    def width_of_weight(self) -> int:
        return saved_width(self.weight, self.weight_producer, self.weight_variant)


class LastLayer(NamedTuple):
    """The arguments that feed_forward_backward has before those of a BackwardCall, which are the first layer's."""

    dy: Tensor
    pre: Tensor
    pre_stats: Tensor | None
    activation: int
    hidden_stats: Tensor | None  # asks for this layer's weight gradient
    down: list[Tensor]
    down_producer: int
    down_variant: int
    want_down_bias: bool
    down_total: Tensor | None
    down_rows: Tensor
    down_dtype: torch.dtype
    leaves_dw: bool  # in place of the first layer's dw, the op returns that GEMM's first operand and its stats

    def hidden_width(self) -> int:
        return saved_width(self.down, self.down_producer, self.down_variant)


def both_layers(args: tuple[Any, ...]) -> tuple[LastLayer, BackwardCall]:
    count = len(LastLayer._fields)
    return LastLayer(*args[:count]), BackwardCall(*args[count:])


class ExpertsBackwardCall(NamedTuple):
    """The arguments of experts_backward. `x` is stats and data. Each weight is a `Saved`, without its variant."""

    dy: Tensor
    pre: Tensor
    pre_stats: Tensor | None
    activation: int
    hidden_scale: Tensor
    weights: Tensor  # the routing's
    x: list[Tensor]
    up: list[Tensor]
    up_producer: int
    down: list[Tensor]
    down_producer: int
    routing: list[Tensor]
    table: Tensor
    up_rows: Tensor
    down_rows: Tensor
    record: bool
    encoding: int
    policy: int
    target: float
    fast_dgrad: bool
    fast_wgrad: bool
    input_dtype: torch.dtype
    weight_dtype: torch.dtype

    def hidden_width(self) -> int:
        return saved_width(self.down, self.down_producer, 0)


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
        dy.new_empty(*dy.shape[:-1], call.width_of_weight(), dtype=call.input_dtype) if call.weight else None,
        dy.new_empty(width, call.width_of_x(), dtype=call.weight_dtype) if returns_dw else None,
        dy.new_empty(width) if call.want_bias else None,
    )


def _fake_backward(dys: list[Tensor], *rest: Any) -> tuple[Tensor | None, ...]:
    return _fake_grads(dys[0], side_by_side(dys).shape()[1], BackwardCall(*rest))


def _fake_feed_forward_backward(*args: Any) -> tuple[Tensor | None, ...]:
    last, first = both_layers(args)
    dy, (rows, cols) = last.dy, matrix_shape(last.pre)
    dx, dw, db = _fake_grads(dy, cols, first)
    returns_d_down = last.hidden_stats is not None and last.down_total is None
    return (
        dx,
        empty_data(dy, True, cols, rows, first.encoding) if last.leaves_dw else dw,
        db,
        dy.new_empty(dy.shape[-1], last.hidden_width(), dtype=last.down_dtype) if returns_d_down else None,
        dy.new_empty(dy.shape[-1]) if last.want_down_bias else None,
        dy.new_empty(4, dtype=torch.float32) if last.leaves_dw else None,
    )


def _fake_experts_backward(*args: Any) -> tuple[Tensor, ...]:
    call = ExpertsBackwardCall(*args)
    (_, x), count = call.x, Routing(*call.routing).starts.shape[0] - 1
    return (
        x.new_empty(x.shape, dtype=call.input_dtype),
        call.weights.new_empty(call.weights.shape, dtype=torch.float32),
        x.new_empty(count, call.pre.shape[1], x.shape[1], dtype=call.weight_dtype),
        x.new_empty(count, call.dy.shape[1], call.hidden_width(), dtype=call.weight_dtype),
    )


# torch's FlopCounterMode passes these formulas shapes in place of tensors.
def _forward_flops(*shapes: Any, **_: object) -> int:
    call: Any = ForwardCall(*shapes)
    tokens, (_rows, width) = call.inputs[0][:-1].numel(), call.weights[0]
    return 2 * tokens * width * sum(call.widths)


def _flops_per_value_of_dy(call: BackwardCall) -> int:
    return 2 * ((call.width_of_x() if call.x else 0) + (call.width_of_weight() if call.weight else 0))


def _backward_flops(dys: list[torch.Size], *rest: Any, **_: object) -> int:
    return sum(dy.numel() for dy in dys) * _flops_per_value_of_dy(BackwardCall(*rest))


def _feed_forward_backward_flops(*shapes: Any, **_: object) -> int:
    last, first = both_layers(shapes)
    of_last = 2 * last.dy.numel() * last.hidden_width() * (1 if last.hidden_stats is None else 2)
    return of_last + last.pre.numel() * _flops_per_value_of_dy(first._replace(x=[]) if last.leaves_dw else first)


def _experts_backward_flops(*shapes: Any, **_: object) -> int:
    call: Any = ExpertsBackwardCall(*shapes)
    (rows, pre_width), (_stats, (_tokens, width)) = call.pre, call.x
    return 4 * rows * (pre_width * width + call.hidden_width() * call.dy[1])


forward_op = define(
    f"linear_forward({PRODUCER}, Tensor[] weights, Tensor? weight_stats, Tensor[] biases, Tensor table, Tensor rows,"
    " Tensor? amax_out, bool want_x_t, bool want_weight_t, int[] widths, int policy, float target,"
    " ScalarType dtype, bool fast_accum)"
    " -> (Tensor? x_t, Tensor x_stats, Tensor? weight_t, Tensor? cast_weight_stats, Tensor y, Tensor? y2, Tensor? y3)",
    None,
    _fake_forward,
)
_SETTINGS = (
    "bool record, int encoding, int policy, float target, bool fast_dgrad, bool fast_wgrad, ScalarType input_dtype,"
    " ScalarType weight_dtype"
)
_BACKWARD = (
    "Tensor[] x, int x_producer, int x_variant, Tensor[] weight, int weight_producer, int weight_variant,"
    f" bool want_bias, Tensor? total, Tensor rows, Tensor table, {_SETTINGS}"
)
backward_op = define(
    f"linear_backward(Tensor[] dy, {_BACKWARD}) -> (Tensor? dx, Tensor? dw, Tensor? db)", None, _fake_backward
)
# The last layer, the activation, and the first layer.
feed_forward_backward_op = define(
    "feed_forward_backward(Tensor dy, Tensor pre, Tensor? pre_stats, int activation, Tensor? hidden_stats,"
    " Tensor[] down, int down_producer, int down_variant, bool want_down_bias, Tensor? down_total, Tensor down_rows,"
    f" ScalarType down_dtype, bool leaves_dw, {_BACKWARD})"
    " -> (Tensor? dx, Tensor? dw, Tensor? db, Tensor? d_down, Tensor? d_down_bias, Tensor? d_pre_stats)",
    None,
    _fake_feed_forward_backward,
)
# Of `_Experts` in functional/experts.py.
experts_backward_op = define(
    "experts_backward(Tensor dy, Tensor pre, Tensor? pre_stats, int activation, Tensor hidden_scale, Tensor weights,"
    " Tensor[] x, Tensor[] up, int up_producer, Tensor[] down, int down_producer, Tensor[] routing, Tensor table,"
    f" Tensor up_rows, Tensor down_rows, {_SETTINGS}) -> (Tensor dx, Tensor d_weights, Tensor d_up, Tensor d_down)",
    None,
    _fake_experts_backward,
)

# What a selective checkpointing policy saves so as not to recompute GEMMs.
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
    experts_backward_op: _experts_backward_flops,
}
