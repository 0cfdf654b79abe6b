"""The mixin that runs any fusion, on training and on frozen layers.

A call is fused only under a proof for the module as it is now. Otherwise the module's own forward runs, and its layers
compute in FP8 one by one.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..frames import local
from ..functional.plan import autocast_dtype
from ..nn.base import LinearLayer
from ..nn.class_swap import Mixin, original_class
from ..nn.forwards import is_ours
from ..nn.handover import take_norm
from ..nn.linear import FP8Layer
from ..nn.lora_params import base_of
from ..runtime.checkpointing import fusions_of_first_pass, note_fusions
from ..torch_private import has_global_hooks
from ..torch_private.dynamo import at_trace_time, never_traced, trace_for_guards
from .base import Fusion, Match, ModuleCall, layers_of
from .deferred import Deferred, with_values
from .tracing.graph import NotFusable
from .tracing.guards import Guard, hold, merged
from .tracing.tracer import ANY_OBJECT, PLAIN_VALUE, THE_INPUT, Settings, Signature, trace_forward

MAX_TRACINGS = 100  # for a module that keeps changing; after that, only the proofs at hand serve
MAX_PROOFS = 4  # for one kind of call, as in training and in evaluation


class Proof(NamedTuple):
    match: Match | None
    reason: str | None  # why there is no match
    guards: list[Guard]


class Choice(NamedTuple):
    """What `_choose` found for a call, and all that this depended on."""

    signature: tuple[Any, ...]
    could_run: list[tuple[Fusion, Match, bool]]
    guards: list[Guard]
    chosen: list[tuple[int, Match]]


def prove(fusion: Fusion, module: nn.Module, signature: Signature, settings: Settings) -> Proof:
    traces, guards = trace_forward(module, signature, settings, Fused)
    try:
        if fusion.replaces_forward and ANY_OBJECT in (*signature.args, *dict(signature.kwargs).values()):
            raise NotFusable("it is given an object, which its forward might tell from others with `is`")
        match = fusion.match_all(module, traces)
    except NotFusable as reason:
        return Proof(None, str(reason), guards)
    needed = [len(guards) if trace.guards_needed is None else trace.guards_needed for trace in traces]
    return Proof(match, None, guards[: max(needed)])


def has_stock_forward(layer: nn.Module) -> bool:
    """False for a user's subclass of our Linear that does something of its own, or if our class was patched."""
    return is_ours(type(layer).forward)


def settings_now(fusion: Fusion, module: nn.Module, planned: Match) -> Settings:
    """For a module that is fused already. Its layers train, or are frozen."""
    trains = not planned.layers or isinstance(layers_of(module, planned)[0], FP8Layer)

    def is_layer(child: nn.Module) -> bool:
        if not fusion.inlines and isinstance(child, Fused):
            return True
        layer = base_of(child)
        is_ours_alone = has_stock_forward(layer) and has_stock_forward(child)
        return isinstance(layer, LinearLayer) and isinstance(layer, FP8Layer) == trains and is_ours_alone

    return Settings(is_layer, fusion.inlines)


def forward_parameters(module: nn.Module) -> list[inspect.Parameter]:
    """Those that have a name of their own."""
    try:
        _self, *parameters = inspect.signature(original_class(module).forward).parameters.values()
    except (TypeError, ValueError):
        return []
    return [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]


def input_name(module: nn.Module) -> str | None:
    return next((one.name for one in forward_parameters(module)), None)


@dataclass
class FusedState:
    candidates: tuple[tuple[Fusion, Match], ...]  # each with what it matched when the module was fused
    width: int
    input_name: str | None = None  # under which the input may come as a keyword
    low_memory: bool = False
    feeds_fp8: bool = False  # a norm whose output goes straight to a cast
    proofs: dict[tuple[Any, ...], list[Proof]] = field(default_factory=dict)
    tracings: int = 0
    last: Choice | None = None

    @property
    def is_norm(self) -> bool:
        return self.candidates[0][0].is_norm

    def __getstate__(self) -> dict[str, Any]:
        # Guards know objects by their identity, which a copy does not keep.
        return self.__dict__ | {"proofs": {}, "tracings": 0, "last": None}


def _prove_now(module: Fused, index: int, *signature: Any) -> Proof:
    fusion, planned = module._fp8.candidates[index]
    proof = prove(fusion, module, Signature(*signature), settings_now(fusion, module, planned))
    if proof.match is None or (proof.match.layers, proof.match.stacked) == (planned.layers, planned.stacked):
        return proof
    return Proof(None, "its layers have changed places", proof.guards)


def _match_now(module: Fused, *key: Any) -> Match | None:
    return _prove_now(module, *key).match


@never_traced
def _remembered_proof(module: Fused, key: tuple[Any, ...]) -> Proof | None:
    state = module._fp8
    for proof in state.proofs.get(key, ()):
        if hold(proof.guards, module):
            return proof
    if state.tracings == MAX_TRACINGS:
        return None
    state.tracings += 1
    proof = _prove_now(module, *key)
    state.proofs[key] = [proof, *state.proofs.get(key, ())][:MAX_PROOFS]
    return proof


def _mark(value: object, x: object) -> object:
    if isinstance(value, (Tensor, Deferred)):
        return THE_INPUT if value is x else PLAIN_VALUE
    if value is None or isinstance(value, bool):
        return value
    return PLAIN_VALUE if isinstance(value, (int, float, tuple)) else ANY_OBJECT


def _signature(call: ModuleCall, width: int) -> tuple[Any, ...]:
    """The fields of a Signature."""
    x, given = call.x, call.x if call.deferred is None else call.deferred
    kwargs = tuple([(name, _mark(one, given)) for name, one in call.kwargs.items()]) if call.kwargs else ()
    args = (THE_INPUT,) if len(call.args) == 1 else tuple([_mark(one, given) for one in call.args])
    return args, kwargs, x.dtype, width, autocast_dtype(x)


def _proof_now(module: Fused, key: tuple[Any, ...], fusion: Fusion, call: ModuleCall) -> Proof | None:
    if not is_dynamo_compiling():
        return _remembered_proof(module, key)
    # One graph may serve many modules, so the guards must be Dynamo's own. It makes them for what it sees being read,
    # so it is shown the module's own forward, in which FP8 layers then do nothing. The compiler drops those ops.
    match = at_trace_time(_match_now, module, *key)
    if match is not None and fusion.replaces_forward:
        # Without the Deferred, which would compute its value here, with gradients off, and keep it.
        trace_for_guards(
            call.own_forward, call.args if call.deferred is None else (call.x, *call.args[1:]), call.kwargs
        )
    return Proof(match, None, [])


def _choose(module: Fused, call: ModuleCall, signature: tuple[Any, ...]) -> list[tuple[int, Match]]:
    """The candidates that serve this call, outermost first, each with its match."""
    state, chosen, could_run, proofs, layers_free = module._fp8, [], [], [], True
    allowed = None if is_dynamo_compiling() else fusions_of_first_pass(module)
    for index, (fusion, planned) in enumerate(state.candidates):
        if planned.layers and not layers_free:
            continue
        could_run.append((fusion, planned, fusion.can_run(module, planned, call.x)))
        if not could_run[-1][2]:
            layers_free = False
        elif allowed is None or index in allowed:
            proofs.append(proof := _proof_now(module, (index, *signature), fusion, call))
            if proof is not None and proof.match is not None:
                chosen.append((index, proof.match))
                layers_free = layers_free and not planned.layers
                if fusion.replaces_forward:
                    break
    if not is_dynamo_compiling() and proofs and allowed is None and None not in proofs:
        state.last = Choice(signature, could_run, merged(proof.guards for proof in proofs if proof), chosen)
    return chosen


def _fusions_for(module: Fused, call: ModuleCall) -> list[tuple[int, Match]]:
    state, x = module._fp8, call.x
    if x.is_nested or x.dim() == 0 or x.shape[-1] != state.width or has_global_hooks():
        return []
    signature = _signature(call, state.width)
    last = None if is_dynamo_compiling() else state.last
    if last is not None and last.signature == signature and _still_stands(last, module, x):
        return last.chosen
    return _choose(module, call, signature)


def _still_stands(choice: Choice, module: Fused, x: Tensor) -> bool:
    for fusion, planned, could_run in choice.could_run:
        if fusion.can_run(module, planned, x) != could_run:
            return False
    allowed = fusions_of_first_pass(module)
    return (allowed is None or all([index in allowed for index, _ in choice.chosen])) and hold(choice.guards, module)


def _run(module: Fused, chosen: Sequence[tuple[int, Match]], call: ModuleCall) -> Any:
    (index, match), outer = chosen[0], call
    if len(chosen) > 1:

        def inner(*args: Any, **kwargs: Any) -> Any:
            return _run(module, chosen[1:], ModuleCall(call.x, call.norm, args, kwargs, call.own_forward))

        outer = ModuleCall(call.x, call.norm, call.args, call.kwargs, inner)
    return module._fp8.candidates[index][0].forward(module, match, outer)


class Fused(Mixin):
    _fp8: FusedState

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x, deferred = args[0] if args else kwargs.get(self._fp8.input_name or ""), None
        own_forward: Callable[..., Any] = super().forward
        if isinstance(x, Deferred) and not x.can_join_reader():
            return with_values(Fused.forward, self, *args, **kwargs)
        if isinstance(x, Deferred):
            x, deferred, own_forward = x.like, x, functools.partial(with_values, own_forward)
        if not isinstance(x, Tensor):
            return own_forward(*args, **kwargs)
        call = ModuleCall(x, take_norm(x, self), args, kwargs, own_forward, deferred)
        chosen = _fusions_for(self, call)
        if not is_dynamo_compiling() and local.first_passes:
            note_fusions(self, [index for index, _ in chosen])
        return _run(self, chosen, call) if chosen else own_forward(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._apply(*args, **kwargs)
        join_stacks(self)
        return result


def join_stacks(module: Any, *_: object) -> None:
    """After frozen layers' tensors have moved or been loaded."""
    for _fusion, match in module._fp8.candidates:
        stack = layers_of(module, match)[: match.stacked]
        if stack and isinstance(stack[0], LinearLayer):
            stack[0]._fp8_join(stack)
