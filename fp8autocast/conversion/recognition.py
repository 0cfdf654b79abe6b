"""Recognises norms, feed-forward blocks and shared inputs by what they compute, whatever they are called.

A forward that raises on the probe, as most other modules' do, is simply not recognised.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from ..functional.norm import NormKind
from ..kernels import layout as L
from ..kernels.reference.producers import activate, norm_stats, normalized
from ..nn.fused import FeedForwardPlan, NormPlan
from ..nn.linear import weight_of
from ..torch_private import version
from .probing import Stub, Twin, Watch, conditions, same_function, sample


def _estimate_eps(twin: Twin, width: int) -> float:
    """Far below eps, a norm only multiplies by eps ** -0.5; the parameters' share cancels against a large input."""
    pattern = torch.tensor([1.0, -1.0], dtype=torch.float32).repeat(1, 2, width // 2)
    with torch.no_grad():
        tiny, large = (twin.module.forward(pattern * size).double().abs().mean().item() for size in (2.0**-40, 2.0**20))
    return float(f"{(large * 2.0**-40 / tiny) ** 2:.5g}")


def _norm_plan(module: nn.Module, width: int, weight: str | None, bias: str | None) -> NormPlan | None:
    neutral = {
        name: torch.full((width,), float(name == weight), dtype=torch.float32) for name in (weight, bias) if name
    }
    eps = _estimate_eps(Twin(module, {}, neutral), width)
    parameters = {name: sample(width) for name in neutral}
    sizes = torch.tensor([eps**0.5, 0.03, 1.0, 30.0, 1e3, 3 * eps**0.5], dtype=torch.float32).view(2, 3, 1)
    x = ((sample(2, 3, width) + 0.5) * sizes).detach().requires_grad_()
    twin, watch, outputs = Twin(module, {}, parameters), Watch(), []
    for training in (True, False):
        twin.module.train(training)
        with watch:
            outputs.append(twin.module.forward(x))
    assumptions = twin.assumptions()
    if not watch.harmless or assumptions is None:
        return None
    for centered, one_plus in itertools.product((False, True), (False, True) if weight else (False,)):
        affine = parameters.get(weight or ""), parameters.get(bias or "")
        ours = normalized(x, norm_stats(x, eps, centered), *affine, one_plus)
        if all(same_function(theirs, ours, [x, *parameters.values()]) for theirs in outputs):
            # In 16 bits it must keep the type, and use the same eps.
            halved = Twin(module, {}, {name: one.bfloat16() for name, one in parameters.items()})
            theirs = halved.module.forward(x.bfloat16())
            if theirs.dtype == torch.bfloat16 and ((theirs - ours).norm(dim=-1) < 0.03 * ours.norm(dim=-1)).all():
                upcast = bool(watch.names & {"layer_norm", "rms_norm", "norm", "linalg_vector_norm"})
                return NormPlan(NormKind(eps, centered, one_plus), width, weight, bias, upcast, False, assumptions)
    return None


def recognise_norm(module: nn.Module) -> NormPlan | None:
    own = {name: one for name, one in module._parameters.items() if one is not None}
    if any(nn.parameter.is_lazy(one) for one in own.values()):
        return None
    shapes = {tuple(one.shape) for one in own.values()} or {tuple(getattr(module, "normalized_shape", ()))}
    if module._modules or module._buffers or len(own) > 2 or len(shapes) != 1 or len(shape := shapes.pop()) != 1:
        return None
    if shape[0] % 8 or not 0 < shape[0] <= L.MAX_NORM_WIDTH:
        return None
    for order in itertools.permutations(own):
        weight, bias = (*order, None, None)[:2]
        with contextlib.suppress(Exception):
            if plan := _norm_plan(module, shape[0], weight, bias):
                return plan
    return None


def _fixed_answer(layer: nn.Module, answer: Tensor) -> Stub:
    # A copy, in case the module changes it in place.
    stub = Stub(layer, lambda *_, **__: answer.clone())
    stub.stand_in()  # now, so that a Watch does not see its tensors being made
    return stub


def _feed_forward_plan(module: nn.Module, layers: dict[str, nn.Module], dropout: str | None) -> FeedForwardPlan | None:
    spread = torch.tensor([0.01, 0.3, 1.0, 3.0, 1.0, 30.0], dtype=torch.float32).view(2, 3, 1)
    answers = {name: sample(2, 3, weight_of(layer).shape[0], spread=spread) for name, layer in layers.items()}
    found = set()
    for training, width in itertools.product((True, False), {weight_of(layer).shape[1] for layer in layers.values()}):
        stubs = {name: _fixed_answer(layer, answers[name]) for name, layer in layers.items()}
        tail = {dropout: Stub(getattr(module, dropout), lambda y: y * 2)} if dropout else {}
        twin, x = Twin(module, stubs | tail), sample(2, 3, width)
        twin.module.train(training)
        with Watch() as watch:
            y = twin.module.forward(x)
        if not watch.harmless or any(len(stub.calls) != 1 for stub in stubs.values()) or version(x):
            return None
        if any(stub.conditions != {conditions()} for stub in (stubs | tail).values()):
            return None
        ups = [name for name, stub in stubs.items() if stub.calls[0][0] is x]
        downs = [name for name in stubs if name not in ups]
        if len(downs) != 1 or not same_function(y, answers[downs[0]] * (2 if dropout else 1), [answers[downs[0]]]):
            return None
        activation = _activation_of(stubs[downs[0]].calls[0][0], {name: answers[name] for name in ups})
        if activation is None or (assumptions := twin.assumptions()) is None:
            return None
        found.add((activation, downs[0]))
    ((ups_in_order, variant), down), *others = found
    if others or not assumptions or not _keeps_types(module, layers, ups_in_order):
        return None
    return FeedForwardPlan((*ups_in_order, down), variant, dropout, False, assumptions)


def _keeps_types(module: nn.Module, layers: dict[str, nn.Module], ups: tuple[str, ...]) -> bool:
    """A cast of the input or the output to float32 does not show in a float32 probe."""
    answers = {name: sample(2, 3, weight_of(layer).shape[0]).bfloat16() for name, layer in layers.items()}
    stubs = {name: _fixed_answer(layer, answers[name]) for name, layer in layers.items()}
    x = sample(2, 3, weight_of(layers[ups[0]]).shape[1]).bfloat16()
    y = Twin(module, stubs).module.forward(x)
    return y.dtype == x.dtype and all(stubs[name].calls[0][0] is x for name in ups)


def _activation_of(hidden: Tensor, answers: dict[str, Tensor]) -> tuple[tuple[str, ...], int] | None:
    """The layers in the order gate, up, and the activation that makes `hidden` of their outputs."""
    for order, kind in itertools.product(itertools.permutations(answers), (L.SILU, L.GELU, L.GELU_TANH)):
        pre = torch.cat([answers[name] for name in order], -1)
        gated = pre.shape[-1] == 2 * hidden.shape[-1]
        gate, up = pre.chunk(2, -1) if gated else (pre, 1.0)
        if (gated or len(order) == 1) and same_function(hidden, activate(gate, kind) * up, list(answers.values())):
            return order, kind | L.GATED * gated
    return None


def recognise_feed_forward(module: nn.Module, layers: dict[str, nn.Module]) -> FeedForwardPlan | None:
    """`layers` are the module's children that run in FP8."""
    others = [child for name, child in module.named_children() if name not in layers]
    has_state = any(one is not None for one in (*module._parameters.values(), *module._buffers.values()))
    if len(layers) not in (2, 3) or has_state or any([*child.parameters(), *child.buffers()] for child in others):
        return None
    for dropout in (None, *[name for name, child in module.named_children() if type(child) is nn.Dropout]):
        with contextlib.suppress(Exception):
            if plan := _feed_forward_plan(module, layers, dropout):
                *ups, down = (layers[name] for name in plan.layers)
                alike = len({(weight_of(up).shape, up.bias is None) for up in ups}) == 1
                return plan if alike and weight_of(down).shape[1] % 16 == 0 else None
    return None


class Flow:
    """Which of a module's children get its input, or a norm's output, unchanged."""

    def __init__(self, module: nn.Module, layers: dict[str, nn.Module], norms: set[str], width: int) -> None:
        self.readers: dict[str, list[str]] = {}  # by the norm's name, or "" for the input
        self._sources: list[tuple[str, Tensor]] = []
        self._norm_inputs: list[tuple[str, Tensor, int]] = []
        stubs = {
            name: Stub(child, self._answer(name, child, name in layers, name in norms))
            for name, child in module._modules.items()
            if child is not None
        }
        # A batch of two also unpacks, where the parent expects a child to return a pair.
        x = torch.randn(2, 2, width, dtype=torch.float32)
        self._sources.append(("", x))
        # What ran before a missing argument stopped it is all that is needed.
        with contextlib.suppress(Exception):
            forward = Twin(module, stubs).module.forward
            signature = inspect.signature(forward).parameters.values()
            required = [one for one in signature if one.default is one.empty and one.kind == one.POSITIONAL_OR_KEYWORD]
            forward(x, *[x if one.name in ("key", "value", "k", "v") else None for one in required[1:]])

    def overwritten_norms(self) -> set[str]:
        """Those whose input was changed in place afterwards."""
        return {name for name, x, before in self._norm_inputs if version(x) != before}

    def _answer(self, name: str, child: nn.Module, is_layer: bool, is_norm: bool) -> Any:
        def answer(*args: Any, **kwargs: Any) -> Tensor:
            x = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
            for source, tensor in self._sources:
                if tensor is x and not version(x):
                    self.readers.setdefault(source, []).append(name)
            y = x.new_ones((*x.shape[:-1], weight_of(child).shape[0]) if is_layer else x.shape)
            if is_norm:
                self._sources.append((name, y))
                self._norm_inputs.append((name, x, version(x)))
            return y

        return answer
