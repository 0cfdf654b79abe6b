"""What an op must at least move or compute, from the arguments that the trace recorded."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from ..kernels.enums import Granularity, Policy, ProducerKind
from ..kernels.producers import Producer
from ..kernels.quantized import CastOutputs
from .tracing import Event

OURS = "fp8autocast::"
# Where each of torch's GEMMs has its first matrix.
TORCH_GEMMS = {"aten::mm": 0, "aten::bmm": 0, "aten::_scaled_mm": 0, "aten::addmm": 1, "aten::baddbmm": 1}
_SIZES = {"float": 4, "c10::BFloat16": 2, "c10::Half": 2}
_FLOAT32 = 6  # as a trace records that type
_PRODUCERS = {
    ProducerKind.NORM: "norm + ",
    ProducerKind.ACTIVATION: "activation + ",
    ProducerKind.ACTIVATION_GRAD: "activation backward + ",
}
# By whether the cast writes the matrix, and its transpose.
_ORIENTATIONS = {
    (False, False): "amax",
    (True, False): "cast",
    (False, True): "transposed cast",
    (True, True): "cast both ways",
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
        names = [argument.name for argument in getattr(torch.ops.fp8autocast, self.op).default._schema.arguments]
        self.shapes, self.types, self.values = (
            dict(zip(names, event["args"][key], strict=False))
            for key in ("Input Dims", "Input type", "Concrete Inputs")
        )

    def number(self, name: str) -> int:
        value = self.values[name]
        return int(value == "True" if value in ("True", "False") else value)

    def flag(self, name: str) -> bool:
        return bool(self.number(name))

    def producer(self, name: str) -> Producer:
        """Of the list of tensors that `name` holds."""
        tensors = [torch.empty(shape, device="meta") for shape in self.shapes[name]]
        return Producer(tensors, *((self.number("producer"), self.number("variant")) if name == "inputs" else ()))

    def size(self, name: str) -> int:
        return math.prod(self.shapes[name]) * _SIZES.get(self.types[name], 1)


def _gemm(m: int, k: int, n: int, batch: int = 1) -> Work:
    return Work(f"{batch} x " * (batch > 1) + f"{m} x {k} x {n}", flops=2 * batch * m * k * n)


def _launches(call: _Arguments, x: Producer, outputs: CastOutputs) -> tuple[str, ...]:
    if call.op == "cast_fixed":
        return _ONCE
    if call.op == "cast_lines":
        in_one = outputs == CastOutputs() and x.kind != ProducerKind.ACTIVATION_GRAD
        return _CURRENT if call.number("granularity") == Granularity.ROW and not in_one else _ONCE
    return _CURRENT if call.number("policy") in (Policy.CURRENT, Policy.CURRENT_POW2) else _DELAYED


def _cast(call: _Arguments, x: Producer, outputs: CastOutputs, element: int | None) -> Work:
    (rows, cols), launches = x.shape(), _launches(call, x, outputs)
    label = f"{_PRODUCERS.get(x.kind, '')}{_ORIENTATIONS[outputs.data, outputs.data_t]}, {rows} x {cols}"
    if element is None:
        return Work(label, launches=launches)
    first, *others = x.tensors
    matrices = [first] if x.kind == ProducerKind.NORM else [tensor for tensor in x.tensors if tensor.dim() > 1]
    read = sum(matrix.numel() for matrix in matrices) * element
    # After the gradient come the stats of an FP8 pre-activation, and per tensor those of a rebuilt output.
    stats_for_hidden = outputs.hidden_t and call.op != "cast_lines"
    if x.kind == ProducerKind.ACTIVATION_GRAD and len(others) > 1 + stats_for_hidden:
        read -= first.numel() * (element - 1)
    hidden = others[0].numel() if outputs.hidden_t else 0
    return Work(label, read, rows * cols * (outputs.data + outputs.data_t) + hidden, launches=launches)


def _matrix_work(call: _Arguments, name: str, label: str, reads: int, writes: int) -> list[Work]:
    *leading, cols = call.shapes[name]
    rows = math.prod(leading)
    return [Work(f"{label}, {rows} x {cols}", reads * call.size(name), writes * call.size(name))]


def _our_work(call: _Arguments, element: int | None) -> list[Work]:
    if call.op in ("cast_tensor", "cast_lines"):
        outputs = CastOutputs(*(call.flag(f"want_{name}") for name in CastOutputs._fields))
        return [_cast(call, call.producer("inputs"), outputs, element)]
    if call.op == "cast_fixed":
        transposed = call.flag("transposed")
        return [_cast(call, call.producer("inputs"), CastOutputs(not transposed, transposed), element)]
    if call.op == "fill_cache":
        return [_cast(call, call.producer("weights"), CastOutputs(data_t=True), element)]
    if call.op in ("gemm", "gemm_few_tokens", "portable_gemm", "add_gemm"):
        (m, k), (n, _) = call.shapes["a"], call.shapes["b"]
        return [_gemm(m, k, n)]
    if call.op == "transpose":
        return [Work(f"transpose, {rows} x {cols}", rows * cols, rows * cols) for rows, cols in call.shapes["parts"]]
    if call.op == "norm":
        adds = bool(call.shapes["addend"])
        (work,) = _matrix_work(call, "x", "addition + " * adds + "norm", 1, 1 + adds)
        return [work._replace(read=work.read + adds * call.size("addend"))]
    if call.op == "norm_backward":
        adds = bool(call.shapes["residual_grad"])
        (work,) = _matrix_work(call, "x", "norm backward" + " + addition" * adds, 2 + adds, 1)
        narrows = call.types["x"] == "float" and call.number("addend_dtype") != _FLOAT32
        return [work._replace(written=work.written + narrows * work.written // 2)]
    if call.op in ("rotary", "rotary_backward") and element is not None:
        given, normed = (sum(map(math.prod, call.shapes[name])) * element for name in ("given", "normed"))
        return [Work("RoPE" + " backward" * (call.op != "rotary"), given + normed, given)]
    if call.op == "softmax_grad":
        (work,), copies = _matrix_work(call, "logits", "softmax backward + cast", 1, 0), ("want_data", "want_data_t")
        return [work._replace(written=math.prod(call.shapes["logits"]) * sum(map(call.flag, copies)))]
    return _matrix_work(call, "logits", "softmax", 1, 0) if call.op == "log_probs" else []


def work_of(op: Event, element: int | None) -> list[Work]:
    """In order of launch. The trace has no types for a list of tensors, so `element` gives their size, if known."""
    shapes: Any = op.get("args", {}).get("Input Dims")
    if not shapes:
        return []
    if op["name"] in TORCH_GEMMS:
        first = TORCH_GEMMS[op["name"]]
        *batch, m, k = shapes[first]
        return [_gemm(m, k, shapes[first + 1][-1], math.prod(batch))]
    if op["name"] == "aten::mul" and not shapes[1] and (size := _SIZES.get(op["args"]["Input type"][0])):
        moved = math.prod(shapes[0]) * size  # a multiple of one tensor, which is how the cast modes copy
        return [Work(" x ".join(map(str, shapes[0])), moved, moved)]
    return _our_work(_Arguments(op), element) if op["name"].startswith(OURS) else []
