"""The shapes and types of each op's results, for torch.compile and the meta device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..formats import E4M3, ENCODINGS
from . import layout as L


def _operand(like: Tensor, wanted: int, rows: int, cols: int, encoding: int = E4M3.code) -> Tensor:
    return like.new_empty(rows, L.round_up(cols), dtype=ENCODINGS[encoding].dtype) if wanted else L.nothing(like)


def _floats(like: Tensor, wanted: int, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32) if wanted else L.nothing(like)


def cast_tensor(inputs: list[Tensor], producer: int, variant: int, wants: int, encoding: int, *_: Any) -> Any:
    x, (rows, cols) = inputs[0], L.produced_shape(inputs, producer, variant)
    return (
        _operand(x, wants & L.WANT_ROW, rows, cols, encoding),
        _operand(x, wants & L.WANT_COL, cols, rows, encoding),
        _floats(x, True, 4),
        _floats(x, wants & L.WANT_SUMS, cols),
        _operand(x, wants & L.WANT_HIDDEN, cols // 2 if variant & L.GATED else cols, rows),
    )


def cast_fixed(*args: Any) -> Any:
    return cast_tensor(*args)[:2]


def cast_lines(
    inputs: list[Tensor], producer: int, variant: int, wants: int, encoding: int, granularity: int, *_: Any
) -> Any:
    row, col, _info, sums, hidden = cast_tensor(inputs, producer, variant, wants, encoding)

    def with_scales(data: Tensor) -> tuple[Tensor, Tensor]:
        if data.dim() != 2:
            return data, L.nothing(data)
        return data, data.new_empty(L.scale_shape(granularity, *data.shape), dtype=L.scale_dtype(granularity))

    return *with_scales(row), *with_scales(col), sums, *with_scales(hidden)


def record_gradient(table: Tensor, layers: Tensor, role: int, info: Tensor) -> Tensor:
    return torch.empty_like(info)


def in_place(*_: Any) -> None:
    return None


def transpose(data: Tensor, cols: int, after: Tensor | None) -> Tensor:
    return data.new_empty(cols, L.round_up(data.shape[0]))


def product(a: Tensor, a_scale: Tensor, a_granularity: int, b: Tensor, *rest: Any) -> Tensor:
    *_, dtype, _fast_accum = rest
    return a.new_empty(a.shape[0], b.shape[0], dtype=dtype)


def linear_forward(
    inputs: list[Tensor], producer: int, variant: int, weights: list[Tensor], biases: Any, separate: bool, *rest: Any
) -> Any:
    *_, keep_input, keep_weight, dtype, _fast_accum = rest
    x, (m, k), sizes = inputs[0], L.produced_shape(inputs, producer, variant), [weight.shape[0] for weight in weights]
    outputs = [x.new_empty(m, n, dtype=dtype) for n in (sizes if separate else [sum(sizes)])]
    outputs += [L.nothing(x) for _ in range(L.MAX_OUTPUTS - len(outputs))]
    x_t, weight_t = _operand(x, keep_input, k, m), _operand(x, keep_weight, k, sum(sizes))
    return x_t, _floats(x, True, 4), weight_t, _floats(x, True, 4), *outputs


def linear_backward(inputs: list[Tensor], producer: int, variant: int, wants: int, *rest: Any) -> Any:
    x_t, _, weight_t, *_, encoding, input_dtype, weight_dtype, _fast_input, _fast_weight = rest
    dy, (m, n) = inputs[int(producer == L.ACTIVATION_GRAD)], L.produced_shape(inputs, producer, variant)
    _, col, info, _, hidden = cast_tensor(inputs, producer, variant, wants, encoding)
    return (
        L.nothing(dy) if weight_t is None else dy.new_empty(m, weight_t.shape[0], dtype=input_dtype),
        L.nothing(dy) if x_t is None else dy.new_empty(n, x_t.shape[0], dtype=weight_dtype),
        dy.new_empty(n) if wants & L.WANT_SUMS else L.nothing(dy),
        col if wants & L.WANT_COL else hidden,
        info,
    )


def norm(x: Tensor, *rest: Any) -> Any:
    *_, want_output = rest
    return x.new_empty(x.shape) if want_output else L.nothing(x), _floats(x, True, x.shape[0], 2)


def norm_backward(dy: Tensor, x: Tensor, *rest: Any) -> Any:
    wanted_parameters = rest[-2:]
    return x.new_empty(x.shape), *(x.new_empty(x.shape[1]) if wanted else L.nothing(x) for wanted in wanted_parameters)
