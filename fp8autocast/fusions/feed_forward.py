"""A feed-forward block: gate and up as one GEMM, and an activation that writes FP8 in both passes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F

from ..functional.feed_forward import FeedForwardCall, feed_forward
from ..kernels.producers import Activation, Producer
from ..nn.base import for_function, local_operands, parameters_of, weight_of
from ..nn.lora_layer import Fusable, fusable
from ..nn.lora_params import with_adapters
from ..torch_private import shaped_like
from ..torch_private.parallel_hooks import ROWWISE, redistribute_input, redistribute_output
from .activations import FORMULAS, name_of
from .base import Fusion, ModuleCall, dotted, holders_of
from .shared_input import has_hooks_as_proved, is_column_parallel
from .tracing.algebra import Algebra, Formula
from .tracing.graph import LAYER, Node, NotFusable, Path, Trace
from .tracing.torch_ops import COLUMNS


class FeedForwardMatch(NamedTuple):
    layers: tuple[Path, ...]  # gate, up and down; or up and down
    stacked: int
    activation: tuple[int, bool, bool]  # the fields of an Activation
    dropout: float = 0.0  # after the last layer
    parallel: bool = False


def forms(ups: Sequence[Node], values: Algebra) -> Iterator[tuple[Sequence[Node], Activation, Formula]]:
    """Each way that the kernels can make `hidden` of these layers' outputs."""
    for order, (kind, formula) in itertools.product(itertools.permutations(ups), FORMULAS):
        first, width = values[order[0]], order[0].width or 0
        if len(order) == 2:
            yield order, Activation(kind, True), formula(first) * values[order[1]]
            continue
        left, right = (Formula.atom((COLUMNS, first.key(), start, start + width // 2)) for start in (0, width // 2))
        yield order, Activation(kind), formula(first)
        yield order, Activation(kind, True), formula(left) * right
        yield order, Activation(kind, True, up_first=True), formula(right) * left


def _is_parallel(ups: Sequence[Node], down: Node) -> bool:
    parallel = is_column_parallel(ups)
    up_style, down_style = (layer.kwargs["parallel_style"] for layer in (ups[0], down))
    if isinstance(up_style, tuple) and isinstance(down_style, tuple):
        (_, _, up_by_features), (style, _, down_by_features) = up_style, down_style
        if style == ROWWISE and up_by_features and down_by_features:
            return True
    if parallel or down_style:
        raise NotFusable("its parallel styles do not keep the activation sharded by features")
    return False


def run_feed_forward(
    found: Fusable, activation: Activation, low_memory: bool, x: Tensor, norm: Producer | None
) -> Tensor:
    (*ups, down), up_adapters, down_adapters = found
    (own_x, first, sharded), last = local_operands(ups, x), parameters_of((down,))
    if sharded is not None:
        sharded = sharded.followed_by(down.weight, x)
        last = sharded.local_parameters(last)
    up_call = ups[0]._fp8_call(ups, own_x, first, sharded is not None, True)
    if up_adapters:
        first, up_call = with_adapters(up_adapters, own_x, first, up_call)
    down_call = down._fp8_call((down,), own_x, last, sharded is not None, True, up_call.plan)
    if down_adapters:
        last, down_call = with_adapters(down_adapters, own_x, last, down_call)

    calls, norm = FeedForwardCall(up_call, down_call, activation, low_memory), norm if sharded is None else None
    y = feed_forward(for_function(own_x), first, last, calls, norm if up_call.plan.reads_norm else None)
    return shaped_like(y, own_x) if sharded is None else sharded.output(shaped_like(y, own_x), x, down)


class FeedForward(Fusion):
    name = "feed-forward"

    def input_width(self, module: nn.Module, layers: Mapping[Path, nn.Module]) -> int | None:
        shapes = [weight_of(layer).shape for layer in layers.values()]
        for *ups, (_, hidden) in itertools.permutations(shapes) if len(shapes) in (2, 3) else ():
            if len(set(ups)) == 1 and ups[0][0] in (hidden, 2 * hidden):
                return ups[0][1]
        return None

    def match(self, module: nn.Module, trace: Trace) -> FeedForwardMatch:
        trace.require_complete_and_pure()
        steps, result, dropout = trace.steps, trace.result, 0.0
        if steps and result is steps[-1] and steps[-1].op == "dropout" and len(steps[-1].args) == 1:
            options = {"p": 0.5, "training": True} | steps[-1].kwargs
            if len(options) == 2 and options["training"] is True and type(options["p"]) in (int, float):
                steps, (result,), dropout = steps[:-1], steps[-1].args, options["p"]  # type: ignore[assignment]
        calls = [step for step in steps if step.op == LAYER]
        if len(calls) not in (2, 3) or len({call.path for call in calls}) < len(calls):
            raise NotFusable("its forward does not call two or three layers once each")
        *ups, down = calls
        values = Algebra(steps, ups[0].dtype)
        if any(up.args != (trace.input,) for up in ups) or result is not down:
            raise NotFusable("its forward does something to its input, or to its last layer's output")
        hidden: Any = down.args[0]
        if len({up.width for up in ups}) > 1 or hidden.width != down.kwargs["in_features"] or hidden.width % 16:
            raise NotFusable("its hidden widths differ, or are not multiples of 16")
        if down.dtype != ups[0].dtype:
            raise NotFusable("its last layer gets another type than the first gives")
        for order, activation, formula in forms(ups, values):
            if formula.key() == values[hidden].key():
                paths = tuple(call.path or () for call in (*order, down))
                return FeedForwardMatch(paths, len(ups), (*activation,), dropout, _is_parallel(ups, down))
        raise NotFusable("its activation is not SiLU, GELU, ReLU or its square, gated or plain")

    def can_run(self, module: nn.Module, match: FeedForwardMatch, x: Tensor) -> Fusable | None:
        return fusable(holders_of(module, match), match.stacked, x)

    def forward(self, module: Any, match: FeedForwardMatch, call: ModuleCall) -> Any:
        if is_dynamo_compiling() and not has_hooks_as_proved(module, match):
            return call.unfused()
        layers = call.found.layers
        x = redistribute_input(layers[0], call.x) if match.parallel else call.x
        y = run_feed_forward(call.found, Activation(*match.activation), module._fp8.low_memory, x, call.norm)
        y = redistribute_output(layers[-1], y) if match.parallel else y
        return F.dropout(y, match.dropout) if match.dropout else y

    def describe(self, module: Any, match: FeedForwardMatch) -> str:
        name = name_of(Activation(*match.activation))
        return f"{name} feed-forward of {dotted(match.layers)}" + ", low memory" * module._fp8.low_memory
