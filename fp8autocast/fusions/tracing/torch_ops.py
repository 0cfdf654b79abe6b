"""What the tracer knows of torch's functions: which are free of side effects, and their results' types and widths."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.nn import functional as F

from .graph import TENSOR, Node

CAST, COLUMNS, METADATA = "cast", "columns", "metadata"
_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
_METADATA = {
    "size",
    "dim",
    "ndim",
    "numel",
    "shape",
    "device",
    "dtype",
    "is_cuda",
    "is_floating_point",
    "is_contiguous",
}
_ON_SIZES = {"getitem", "add", "sub", "mul", "floor_divide", "remainder", "eq", "ne", "lt", "le", "gt", "ge"}
_NOT_IN_ATEN = {"type", "getitem", "T", "mT", *_CASTS, *_METADATA}
# They change state although their names do not end in an underscore.
_STATEFUL = {"backward", "retain_grad", "record_stream", "batch_norm", "instance_norm", "embedding", "embedding_bag"}
_NORMS = {"layer_norm", "rms_norm"}
_ELEMENTWISE = {"add", "sub", "mul", "div", "neg", "pow", "square", "sqrt", "rsqrt", "reciprocal", "erf", "tanh"}
_ELEMENTWISE |= {
    "sigmoid",
    "silu",
    "gelu",
    "relu",
    "dropout",
    "contiguous",
    "clone",
    "clamp",
    "clamp_min",
    *_NORMS,
    COLUMNS,
}
_REDUCTIONS = {"mean", "sum", "var"}
_WIDENED_BY_AUTOCAST = {"pow", "square", "rsqrt", "reciprocal", "sum", *_NORMS}
# Positional parameters after the tensor itself.
_PARAMETERS = {
    "mean": ("dim", "keepdim"),
    "sum": ("dim", "keepdim"),
    "var": ("dim", "unbiased", "keepdim"),
    "clamp": ("min", "max"),
    "clamp_min": ("min",),
    "silu": ("inplace",),
    "relu": ("inplace",),
    "dropout": ("p", "training", "inplace"),
    "layer_norm": ("normalized_shape", "weight", "bias", "eps"),
    "rms_norm": ("normalized_shape", "weight", "eps"),
    "chunk": ("chunks", "dim"),
    "split": ("split_size", "dim"),
    "cat": ("dim",),
    "unsqueeze": ("dim",),
}


def is_pure(name: str) -> bool:
    """Apart from writing to its first argument, if the name ends in an underscore."""
    known = name in _NOT_IN_ATEN or (not name.startswith("_") and hasattr(torch.ops.aten, name))
    return known and name.rstrip("_") not in _STATEFUL


def name_of(function: object) -> str | None:
    """The name of one of torch's own pure functions."""
    name = getattr(function, "__name__", "") if isinstance(function, (type(torch.add), type(F.silu))) else ""
    is_torchs = name and any(vars(space).get(name) is function for space in (torch, F))
    is_torchs = is_torchs and getattr(function, "__globals__", vars(F))["__name__"].startswith("torch.")  # not a patch
    return name if is_torchs and is_pure(name) else None


def named(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same arguments, with each option under its name."""
    kwargs = {"training" if name == "train" else name: value for name, value in kwargs.items()}
    if not args and "input" in kwargs:
        args = (kwargs.pop("input"),)
    if op not in _PARAMETERS or not 1 <= len(args) <= 1 + len(_PARAMETERS[op]):
        return args, kwargs
    return args[:1], dict(zip(_PARAMETERS[op], args[1:], strict=False)) | kwargs


def cast_target(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype | None:
    """The type that the call casts to, if that is all it does."""
    given = [*args[1:], *kwargs.values()]
    if op in ("to", "type", "type_as") and len(given) == 1:
        return given[0].dtype if isinstance(given[0], Node) else given[0] if isinstance(given[0], torch.dtype) else None
    return None if given else _CASTS.get(op)


def is_metadata(node: Node) -> bool:
    """Whether it is a size, a device or the like, or arithmetic on those."""
    on_sizes = node.op in _ON_SIZES and all(operand.op == METADATA for operand in node.operands())
    return on_sizes or node.op in _METADATA


def may_share_memory(node: Node) -> bool:
    """With its operand, for the steps of a formula. A cast copies nothing if the operand has that type already."""
    return node.op in (COLUMNS, "contiguous") or (node.op == CAST and node.operands()[0].dtype is None)


def known_shape(node: Node) -> object:
    """Of a tensor attribute, also after a cast or arithmetic with numbers."""
    while node.op in (CAST, "add", "sub", "mul") and len(operands := node.operands()) == 1:
        node = operands[0]
    return node.args[0] if node.op == TENSOR else None


def _is_widened_by_autocast(node: Node) -> bool:
    divides_a_number = node.op == "div" and not isinstance(node.args[0], Node)  # torch runs `1 / x` as a reciprocal
    return divides_a_number or node.op in _WIDENED_BY_AUTOCAST


def infer(node: Node, autocast: bool) -> None:
    """Sets the type and the width where they are certain."""
    operands = node.operands()
    if node.op not in {*_ELEMENTWISE, *_REDUCTIONS, "cat", "unsqueeze"} or not operands or "dtype" in node.kwargs:
        return
    keeps_first_type = node.in_place or node.op in _NORMS
    dtypes: list[Any] = [operand.dtype for operand in (operands[:1] if keeps_first_type else operands)]
    if None not in dtypes:
        node.dtype = functools.reduce(torch.promote_types, dtypes)
        if autocast and _is_widened_by_autocast(node) and node.dtype != torch.float32:
            node.dtype = None  # it depends on the device
    widths: list[Any] = [operand.width for operand in operands]
    if node.op in _ELEMENTWISE:
        node.width = None if None in widths else max(widths)
    elif node.op == "cat":
        node.width = sum(widths) if node.kwargs == {"dim": -1} and None not in widths else None
    elif node.op == "unsqueeze":
        dim, rank = node.kwargs.get("dim"), operands[0].rank
        if rank is not None and type(dim) is int and (0 <= dim < rank or dim < -1):
            node.width, node.rank = widths[0], rank + 1
    elif node.kwargs.get("dim") in (-1, (-1,), [-1]) and node.kwargs.get("keepdim"):
        node.width = 1


def column_ranges(node: Node) -> list[tuple[int, int]] | None:
    """For a chunk, split or slice of the last dimension alone, the columns of each part."""
    x, options = node.args[0], node.kwargs
    if not isinstance(x, Node) or not x.width:
        return None
    if node.op == "getitem" and type(index := node.args[1]) is tuple and len(index) == 2 and index[0] is ...:
        columns = index[1]
        known = type(columns) is slice and all(
            bound is None or type(bound) is int for bound in (columns.start, columns.stop)
        )
        return [columns.indices(x.width)[:2]] if known and columns.step is None else None
    size = options.get("split_size")
    if node.op == "chunk" and type(chunks := options.get("chunks")) is int and x.width % chunks == 0:
        size = x.width // chunks
    if node.op in ("chunk", "split") and options.get("dim") == -1 and type(size) is int and x.width % size == 0:
        return [(start, start + size) for start in range(0, x.width, size)]
    return None
