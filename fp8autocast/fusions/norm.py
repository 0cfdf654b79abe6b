"""RMSNorm and LayerNorm as one kernel each way. A cast that follows can read the norm's input, not its output."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..formats import HIGH_PRECISION
from ..functional.norm import normalize, producer_of
from ..kernels.enums import MAX_NORM_WIDTH
from ..kernels.norm import NormKind
from ..nn.base import for_function, parameter_of
from ..nn.handover import NormOutput
from ..nn.tensors import is_distributed, is_plain
from ..torch_private import has_hooks, shaped_like
from .base import Fusion, ModuleCall
from .tracing.algebra import Algebra, Formula, standardized
from .tracing.graph import TENSOR, Node, NotFusable, Path, Trace

SHORT_ROW = 512
NormParameters = tuple[Any, Any, NormKind]  # the weight, the bias and the settings


class NormMatch(NamedTuple):
    eps: float
    centered: bool
    one_plus: bool
    weight: str | None  # the parameters' names
    bias: str | None
    layers: tuple[Path, ...] = ()
    stacked: int = 0


def _eps_of(formula: Formula) -> float:
    """The constant under the formula's square root."""
    atoms: list[Any] = [atom for term in formula.terms for atom, exponent in term if exponent == -0.5]
    return dict(atoms[0][1]).get(frozenset(), 0.0) if atoms and atoms[0][0] == "base" else 0.0


def match_norm(trace: Trace) -> NormMatch:
    trace.require_complete_and_pure()
    x, y = trace.input, trace.result
    if not x.width or x.width % 8 or x.width > MAX_NORM_WIDTH:
        raise NotFusable(f"its width, {x.width}, is not a multiple of 8 up to {MAX_NORM_WIDTH}")
    algebra = Algebra(trace.steps, x.dtype)
    if not isinstance(y, Node) or y.dtype != x.dtype:
        raise NotFusable("its output may have another type than its input")
    used = {node for step in trace.steps for node in step.operands() if node.op == TENSOR}
    own = {
        node.path[0]: algebra[node] for node in used if node.path and len(node.path) == 1 and node.args == ((x.width,),)
    }
    found, eps = algebra[y].key(), _eps_of(algebra[y])
    for weight, bias in itertools.product([*own, None], repeat=2) if len(own) <= 2 else ():
        for centered, one_plus in itertools.product((False, True), repeat=2):
            formula = standardized(algebra[x], eps, centered)
            formula = formula if weight is None else formula * (own[weight] + float(one_plus))
            if eps >= 0 and (formula if bias is None else formula + own[bias]).key() == found:
                return NormMatch(eps, centered, one_plus, weight, bias)
    raise NotFusable("its formula is not that of RMSNorm or LayerNorm over the last dimension")


def parameters_of_norm(module: nn.Module, match: NormMatch) -> NormParameters:
    weight = None if match.weight is None else parameter_of(module, match.weight)
    bias = None if match.bias is None else parameter_of(module, match.bias)
    return weight, bias, NormKind(match.eps, match.centered, match.one_plus)


def kernel_takes(x: Tensor, weight: Any, bias: Any, sharded: bool = False) -> bool:
    """With `sharded`, tensors of any kind will do."""
    for operand in (x, weight, bias):
        if operand is not None and (operand.dtype != x.dtype or operand.device != x.device):
            return False
        if not (
            operand is None or type(operand) is Tensor or type(operand) is nn.Parameter or sharded or is_plain(operand)
        ):
            return False
    return x.dtype in HIGH_PRECISION and not x.is_meta


class Norm(Fusion):
    name = "norm"
    is_norm = True

    def input_width(self, module: nn.Module, layers: Mapping[Path, nn.Module]) -> int | None:
        own = list(module.parameters(recurse=False))
        if module._modules or len(own) > 2 or any(nn.parameter.is_lazy(parameter) for parameter in own):
            return None
        declared = vars(module).get("normalized_shape", ())
        shapes = {tuple(parameter.shape) for parameter in own} or {
            tuple(declared) if isinstance(declared, (tuple, list)) else (declared,)
        }
        shape = shapes.pop()
        return shape[0] if not shapes and len(shape) == 1 and type(shape[0]) is int and shape[0] > 1 else None

    def match(self, module: nn.Module, trace: Trace) -> NormMatch:
        return match_norm(trace)

    def can_run(self, module: Any, match: NormMatch, x: Tensor) -> bool:
        state = module._fp8
        if not state.is_on() or x.dtype not in HIGH_PRECISION or x.is_meta:
            return False
        # Inductor does better on short rows, such as an attention head's, which it fuses with their neighbours.
        return not (is_dynamo_compiling() and not state.feeds_fp8 and state.width < SHORT_ROW)

    def forward(self, module: Any, match: NormMatch, call: ModuleCall) -> Any:
        parameters = parameters_of_norm(module, match)
        if not kernel_takes(call.x, *parameters[:2]):
            return _on_shards(call, *parameters)
        y, stats = normalize(x := for_function(call.x), *parameters)
        y = shaped_like(y, call.x)
        if is_dynamo_compiling() and module._fp8.feeds_fp8 and not has_hooks(module):
            producer: Any = producer_of(x, stats, *parameters)
            y = y.view_as(y)  # under a checkpoint, Dynamo will not annotate an autograd function's output
            y._fp8_norm = NormOutput(producer)  # type: ignore[attr-defined]
        return y

    def describe(self, module: Any, match: NormMatch) -> str:
        return ("LayerNorm" if match.centered else "RMSNorm") + " + cast" * module._fp8.feeds_fp8


def _on_shards(call: ModuleCall, weight: Any, bias: Any, kind: NormKind) -> Any:
    """Under sequence parallelism each rank has whole tokens."""
    x: Any = call.x
    if is_distributed(x) and kernel_takes(x, weight, bias, sharded=True):
        from ..nn import sharded  # imports DTensor

        if sharded.has_whole_rows(x, [parameter for parameter in (weight, bias) if parameter is not None]) and is_plain(
            own := x.to_local()
        ):
            weight, bias = (
                None if parameter is None else sharded.local_norm_parameter(parameter, x)
                for parameter in (weight, bias)
            )
            y, _ = normalize(for_function(own), weight, bias, kind)
            return sharded.placed_like(shaped_like(y, own), x)
    return call.unfused()
