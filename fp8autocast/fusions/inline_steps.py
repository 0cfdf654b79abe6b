"""Steps for the forms that a block spells out in its own forward, where no module stands for them.

Each takes the place of a Region, and runs that region itself wherever it cannot prove the form for its input.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..formats import HIGH_PRECISION
from ..functional.concatenation import unwritten_concatenation
from ..functional.plan import autocast_dtype
from ..kernels.gemm import FEW_TOKENS
from ..kernels.norm import NormKind
from ..kernels.producers import Activation, Producer
from ..nn.base import project, weight_of
from ..nn.linear import FP8Layer
from ..nn.lora_layer import Fusable, fusable
from ..torch_private.dynamo import at_trace_time
from .feed_forward import forms, run_feed_forward
from .norm import NormMatch, NormParameters, match_norm
from .tracing.algebra import Algebra
from .tracing.graph import Node, NotFusable, Path
from .tracing.regions import Region, TensorKind, proved


def _is_dense(x: Any) -> bool:
    return type(x) is Tensor and x.dim() > 0 and x.dtype in HIGH_PRECISION and not (x.is_nested or x.is_meta)


def _fusable(holders: list[Any], x: Any) -> Fusable | None:
    return fusable(holders, 1, x) if _is_dense(x) else None


def _prove_norm(region: Region, autocast: torch.dtype | None, dtype: torch.dtype, x: Any, *inputs: Any) -> NormMatch:
    return match_norm(region.trace(autocast, x._replace(dtype=dtype), *inputs))


@dataclass(frozen=True)
class FunctionNorm:
    """Stands for a norm's Site in `decoder_steps.norm`. In the module's place it gets the region's inputs."""

    region: Region
    path: Path

    def call(self, inputs: tuple[Any, ...], x: Any) -> Any:
        return self.region.run(x, *inputs)

    def parameters(self, inputs: tuple[Any, ...], x: Tensor, dtype: torch.dtype) -> NormParameters | None:
        match = proved(_prove_norm, self.region, (autocast_dtype(x), dtype, x, *inputs)) if _is_dense(x) else None
        if match is None:
            return None
        weight, bias = (None if position is None else inputs[int(position)] for position in (match.weight, match.bias))
        return weight, bias, NormKind(match.eps, match.centered, match.one_plus)


def prove_activation(
    region: Region, autocast: torch.dtype | None, dtype: torch.dtype, width: int, *inputs: Any
) -> tuple[tuple[int, bool, bool], int]:
    """The fields of an Activation, and the width of its result."""
    trace = region.trace(autocast, TensorKind(dtype, width), *inputs)
    values, hidden = Algebra(trace.steps, dtype), trace.result
    if isinstance(hidden, Node) and hidden.width and hidden.width % 16 == 0 and (autocast or hidden.dtype) == dtype:
        for _, activation, formula in forms([trace.input], values):
            if formula.key() == values[hidden].key():
                return (*activation,), hidden.width
    raise NotFusable("no kernel has its activation")


def feed_forward(region: Region, block: Any, up: Any, down: Any, x: Any, norm: Producer | None, *inputs: Any) -> Any:
    """`down(region(up(x)))`."""
    if found := _fusable([up, down], x):
        (pre, _), (_, hidden) = (weight_of(layer).shape for layer in found.layers)
        autocast = autocast_dtype(x)
        proof = proved(prove_activation, region, (autocast, autocast or x.dtype, pre, *inputs))
        if proof is not None and proof[1] == hidden:
            return run_feed_forward(found, Activation(*proof[0]), block._fp8.low_memory, x, norm)
    return down._fp8_forward(region.run(up._fp8_forward(x, norm), *inputs), None)


def after_concatenation(region: Region, layer: Any, plain: Any, pre: Any, dim: Any) -> Any:
    """`layer(torch.cat([plain, region(pre)], dim))`, as in Flux's single-stream block."""
    if (found := _is_dense(plain) and _fusable([layer], pre)) and dim in (-1, pre.dim() - 1):
        proof = proved(prove_activation, region, (None, pre.dtype, pre.shape[-1]))
        alike = plain.dtype == pre.dtype and plain.device == pre.device and plain.shape[:-1] == pre.shape[:-1]
        if proof is not None and proof[1] == pre.shape[-1] and alike and plain.shape[-1] % 16 == 0:
            x, producer = unwritten_concatenation(plain, pre, proof[0][0])
            return project(found.layers, x, producer, found.adapters)[0]
    return layer._fp8_forward(torch.cat([plain, region.run(pre)], dim), None)


class Part(NamedTuple):
    """A view of some neighbouring columns, in all rows of a matrix."""

    start: int
    width: int
    order: tuple[int, ...]  # of its dimensions, as they lie in memory


def _part_of(whole: Tensor, view: Any) -> Part | None:
    is_view = isinstance(view, Tensor) and view.untyped_storage() is whole.untyped_storage()
    if not (is_view and view.dtype == whole.dtype and view.numel()):
        return None
    width = int(view.numel() // math.prod(whole.shape[:-1]))
    order, expected = sorted(range(view.dim()), key=view.stride, reverse=True), 1
    for dim in [dim for dim in reversed(order) if view.shape[dim] != 1]:
        expected = whole.shape[-1] if expected == width else expected
        if view.stride(dim) != expected:
            return None
        expected *= view.shape[dim]
    return Part(int(view.storage_offset()), width, tuple(order)) if expected in (width, whole.numel()) else None


def _parts_of(_: object, whole: Tensor, *views: Any) -> tuple[tuple[Any, ...], ...] | None:
    """If the views take each column once. As plain tuples, which Dynamo takes for literals."""
    parts: list[Any] = [_part_of(whole, view) for view in views]
    if None in parts:
        return None
    ends = [0, *(part.start + part.width for part in sorted(parts))]
    return tuple(map(tuple, parts)) if ends == [*(part.start for part in sorted(parts)), whole.shape[-1]] else None


def split(region: Region, layer: Any, x: Any, norm: Producer | None, *inputs: Any) -> Any:
    """`region(layer(x))`, which takes the output apart. Each part gets a GEMM, so that backward never joins them."""
    trains = torch.is_grad_enabled() and isinstance(layer, FP8Layer) and (found := _fusable([layer], x))
    if trains and found and x.numel() > FEW_TOKENS * x.shape[-1]:
        # The same views of an empty tensor show which columns each part has.
        whole = torch.empty(*x.shape[:-1], weight_of(layer).shape[0], dtype=x.dtype, device="meta")
        views = region.run(whole, *inputs)
        parts = (
            at_trace_time(_parts_of, region, whole, *views)
            if is_dynamo_compiling()
            else _parts_of(region, whole, *views)
        )
        alignment = layer._fp8.quantizers().weight.alignment
        if parts and not any([width % alignment for _, width, _ in parts]):
            columns = sorted([(start, width) for start, width, _ in parts])
            outputs = project(found.layers, x, norm, widths=tuple([width for _, width in columns]))
            return [
                outputs[columns.index((start, width))]
                .view([view.shape[dim] for dim in order])
                .permute([order.index(dim) for dim in range(len(order))])
                for view, (start, width, order) in zip(views, parts, strict=True)
            ]
    return region.run(layer._fp8_forward(x, norm), *inputs)


def gated_sum(region: Region, x: Any, a: Any, b: Any, /, *inputs: Any) -> Any:
    """`(x.float() + a * b).type_as(x)` in one pass, which also computes in float32."""
    if is_dynamo_compiling() or not (all(map(_is_dense, (x, a, b))) and x.device == a.device == b.device):
        return region.run(x, *inputs)
    with torch.autocast(x.device.type, enabled=False):
        return torch.addcmul(x, a.to(x.dtype), b.to(x.dtype))
