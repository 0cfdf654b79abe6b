"""What an op must at least move or compute, from the arguments that the trace recorded."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import layout as L
from .tracing import Event

OURS = "fp8autocast::"
# Where each of torch's products has its first matrix.
TORCH_PRODUCTS = {"aten::mm": 0, "aten::bmm": 0, "aten::_scaled_mm": 0, "aten::addmm": 1, "aten::baddbmm": 1}
_SIZES = {"float": 4, "c10::BFloat16": 2, "c10::Half": 2}
_PRODUCERS = {L.NORM: "norm + ", L.ACTIVATION: "activation + ", L.ACTIVATION_GRAD: "activation backward + "}
_ORIENTATIONS = {
    0: "amax",
    L.WANT_ROW: "cast",
    L.WANT_COL: "transposed cast",
    L.WANT_ROW | L.WANT_COL: "cast both ways",
}
# The launches of a per-tensor cast, in order.
_DELAYED, _CURRENT, _ONCE = ("cast", "guard"), ("measure", "cast"), ("cast",)


class Work(NamedTuple):
    label: str
    read: int = 0  # bytes
    written: int = 0
    flops: int = 0
    launches: tuple[str, ...] = _ONCE


class _Arguments:
    """One recorded call of one of our ops, by the names in its schema."""

    def __init__(self, event: Event) -> None:
        self.op = event["name"].removeprefix(OURS)
        names = [one.name for one in getattr(torch.ops.fp8autocast, self.op).default._schema.arguments]
        self.shapes, self.types, self.values = (
            dict(zip(names, event["args"][key], strict=False))
            for key in ("Input Dims", "Input type", "Concrete Inputs")
        )

    def number(self, name: str) -> int:
        value = self.values[name]
        return int(value == "True" if value in ("True", "False") else value)

    def size(self, name: str) -> int:
        return math.prod(self.shapes[name]) * _SIZES.get(self.types[name], 1)


def _product(m: int, k: int, n: int, batch: int = 1) -> Work:
    return Work(f"{batch} x " * (batch > 1) + f"{m} x {k} x {n}", flops=2 * batch * m * k * n)


def _launches(call: _Arguments) -> tuple[str, ...]:
    if call.op == "cast_fixed":
        return _ONCE
    if call.op == "cast_lines":
        in_one = call.number("wants") == L.WANT_ROW and call.number("producer") != L.ACTIVATION_GRAD
        return _CURRENT if call.number("granularity") == L.ROW and not in_one else _ONCE
    return _CURRENT if "policy" in call.values and call.number("policy") >= L.CURRENT else _DELAYED


def _source(call: _Arguments, name: str) -> tuple[list[Tensor], int, int]:
    inputs = [torch.empty(shape, device="meta") for shape in call.shapes[name]]
    return (inputs, call.number("producer"), call.number("variant")) if name == "inputs" else (inputs, L.ROWS, 0)


def _cast(call: _Arguments, name: str, wants: int, element: int | None) -> Work:
    """The cast of the list of tensors that `name` holds."""
    inputs, producer, variant = _source(call, name)
    rows, cols = L.produced_shape(inputs, producer, variant)
    orientations = wants & (L.WANT_ROW | L.WANT_COL)
    label = f"{_PRODUCERS.get(producer, '')}{_ORIENTATIONS[orientations]}, {rows} x {cols}"
    if element is None:
        return Work(label, launches=_launches(call))
    matrices = {L.ROWS: inputs, L.COLUMNS: inputs, L.ACTIVATION_GRAD: inputs[:2]}.get(producer, inputs[:1])
    read = sum(one.numel() for one in matrices) * element
    # One info more than the granularity needs belongs to a pre-activation that is itself FP8.
    if producer == L.ACTIVATION_GRAD and len(inputs) == (3 if call.op == "cast_lines" else 4):
        read -= inputs[0].numel() * (element - 1)
    hidden = inputs[1].numel() if wants & L.WANT_HIDDEN else 0
    return Work(label, read, rows * cols * orientations.bit_count() + hidden, launches=_launches(call))


def _linear_forward(call: _Arguments, element: int | None) -> list[Work]:
    m, k = L.produced_shape(*_source(call, "inputs"))
    widths = [shape[0] for shape in call.shapes["weights"]]
    return [
        _cast(call, "inputs", L.WANT_ROW | L.WANT_COL * call.number("keep_input"), element),
        _cast(call, "weights", L.WANT_ROW | L.WANT_COL * call.number("keep_weight"), element),
        *(_product(m, k, n) for n in (widths if call.number("separate") else [sum(widths)])),
    ]


def _linear_backward(call: _Arguments, element: int | None) -> list[Work]:
    (m, n), x_t, weight_t = L.produced_shape(*_source(call, "inputs")), call.shapes["x_t"], call.shapes["weight_t"]
    wants = call.number("wants") | L.WANT_ROW * bool(weight_t) | L.WANT_COL * bool(x_t)
    works = [_cast(call, "inputs", wants, element)]
    if weight_t:
        works.append(_product(m, n, weight_t[0]))
    if x_t:
        works.append(_product(n, m, x_t[0]))
    return works


def _matrix_work(call: _Arguments, name: str, label: str, reads: int, writes: int) -> list[Work]:
    rows, cols = call.shapes[name]
    return [Work(f"{label}, {rows} x {cols}", reads * call.size(name), writes * call.size(name))]


def _our_work(call: _Arguments, element: int | None) -> list[Work]:
    if call.op in ("cast_tensor", "cast_and_record", "cast_gradient", "cast_fixed", "cast_lines"):
        return [_cast(call, "inputs", call.number("wants"), element)]
    if call.op == "keep_weight":
        return [_cast(call, "weights", L.WANT_ROW | L.WANT_COL, element)]
    if call.op in ("product", "portable_product"):
        (m, k), (n, _) = call.shapes["a"], call.shapes["b"]
        return [_product(m, k, n)]
    if call.op in ("linear_forward", "linear_forward_and_record"):
        return _linear_forward(call, element)
    if call.op == "linear_backward":
        return _linear_backward(call, element)
    if call.op == "transpose":
        return _matrix_work(call, "data", "transpose", 1, 1)
    if call.op == "norm":
        return _matrix_work(call, "x", "norm", 1, call.number("want_output"))
    return _matrix_work(call, "x", "norm backward", 2, 1) if call.op == "norm_backward" else []


def work_of(op: Event, element: int | None) -> list[Work]:
    """In order of launch. The trace has no types for a list of tensors, so `element` gives their size, if known."""
    shapes: Any = op.get("args", {}).get("Input Dims")
    if not shapes:
        return []
    if op["name"] in TORCH_PRODUCTS:
        first = TORCH_PRODUCTS[op["name"]]
        *batch, m, k = shapes[first]
        return [_product(m, k, shapes[first + 1][-1], math.prod(batch))]
    if op["name"] == "aten::mul" and not shapes[1] and (size := _SIZES.get(op["args"]["Input type"][0])):
        moved = math.prod(shapes[0]) * size  # a multiple of one tensor, which is how the cast modes copy
        return [Work(" x ".join(map(str, shapes[0])), moved, moved)]
    return _our_work(_Arguments(op), element) if op["name"].startswith(OURS) else []
