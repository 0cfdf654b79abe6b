"""The mixin that runs any fusion, on training and on frozen layers.

A call is fused only under a proof for the module as it is now. Otherwise the module's own forward runs, and its layers
compute in FP8 one by one.
"""

from __future__ import annotations

import copy
import inspect
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..frames import local
from ..functional.plan import autocast_dtype
from ..kernels.producers import Producer
from ..nn.base import LinearLayer
from ..nn.class_swap import Mixin, mix_in, original_class
from ..nn.forwards import is_ours
from ..nn.handover import take_norm
from ..nn.linear import FP8Layer
from ..nn.lora_params import base_of
from ..runtime.checkpointing import as_in_first_pass, matches_of_first_pass
from ..torch_private import has_global_hooks
from ..torch_private.dynamo import at_trace_time, never_traced, trace_for_guards
from .base import Candidate, Fusion, Match, ModuleCall, Proof, layers_of
from .tracing.tracer import THE_INPUT, Settings, Signature, mark_of

MAX_TRACINGS = 100  # for a module that keeps changing; after that, only the proofs at hand serve
MAX_PROOFS = 4  # for one kind of call, as in training and in evaluation
Chosen = Sequence[tuple[Fusion, Match, Any]]  # and what its `can_run` found


def has_stock_forward(layer: nn.Module) -> bool:
    """False for a user's subclass of our Linear that does something of its own, or if our class was patched."""
    return is_ours(type(layer).forward)


def forward_parameters(module: nn.Module) -> list[inspect.Parameter]:
    """Those that have a name of their own."""
    try:
        _self, *parameters = inspect.signature(original_class(module).forward).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        parameter
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]


def input_name(module: nn.Module) -> str | None:
    return next((parameter.name for parameter in forward_parameters(module)), None)


class LiveMatches:
    """For compiled code: `match_N` is the module's match for the Nth kind of call, as the module is now.

    A match with a generated function is no literal, so Dynamo has to read it. Its guards read it again before each
    call, which checks ours. See runtime/compiling.py for how Dynamo is kept from tracing the read.
    """

    keys: ClassVar[list[tuple[Any, ...]]] = []

    def __init__(self, module: Fused) -> None:
        self.module = weakref.ref(module)

    @never_traced
    def __getattr__(self, name: str) -> Match | None:
        if not name.startswith("match_") or (module := self.module()) is None:
            raise AttributeError(name)
        proof = remembered_proof(module, self.keys[int(name.removeprefix("match_"))])
        return None if proof is None else proof.match


def _show_match(module: Fused, *key: Any) -> str | None:
    """The name of the attribute, if the match is worth compiling."""
    live, keys = module._fp8.live, LiveMatches.keys
    keys += [key] * (key not in keys)
    match = getattr(live, name := f"match_{keys.index(key)}")
    if match is None or not match.helps_compiler:
        return None
    vars(live)[name] = match
    return name


def _hide_match(module: Fused, name: str) -> None:
    del vars(module._fp8.live)[name]


@dataclass
class FusedState:
    candidates: tuple[Candidate, ...]
    width: int
    input_name: str | None = None  # under which the input may come as a keyword
    low_memory: bool = False
    feeds_fp8: bool = False  # a norm whose output goes straight to a cast
    proofs: dict[tuple[Any, ...], list[Proof]] = field(default_factory=dict)  # by candidate and signature
    tracings: int = 0
    among_frozen: bool = False  # frozen layers need no block, and nor do the norms and the RoPE around them
    live: Any = None  # LiveMatches

    def is_on(self) -> bool:
        """For a fusion without layers of its own. Outside a block, a compiler folds norms into the casts by itself."""
        frame = local.frame
        return not frame.calibrating and (frame.enabled or (self.among_frozen and not is_dynamo_compiling()))

    @property
    def is_norm(self) -> bool:
        return self.candidates[0].fusion.is_norm

    def __getstate__(self) -> dict[str, Any]:
        # Guards know objects by their identity, which a copy does not keep. So a copy proves its fusions again.
        plain = tuple((fusion.name, layers, stacked) for fusion, layers, stacked in self.candidates)
        return self.__dict__ | {"candidates": plain, "proofs": {}, "tracings": 0, "live": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # 0.2.0 stored each fusion with its match. Several of its fusions may be one of today's.
        plain = [
            entry if len(entry) == 3 else (entry[0].name, entry[1].layers, entry[1].stacked)
            for entry in state["candidates"]
        ]
        candidates = dict.fromkeys(Candidate(Fusion.named[name], *claim) for name, *claim in plain)
        self.__dict__.update(state, candidates=tuple(candidates))
        self.__dict__.pop("last", None)


def prove_candidate(module: Fused, index: int, *signature: Any) -> Proof:
    """For a module that is fused already. Its layers train, or are frozen."""
    planned = module._fp8.candidates[index]
    trains = not planned.layers or isinstance(layers_of(module, planned)[0], FP8Layer)

    def is_layer(child: nn.Module) -> bool:
        layer = base_of(child)
        is_ours_alone = has_stock_forward(layer) and has_stock_forward(child)
        return isinstance(layer, LinearLayer) and isinstance(layer, FP8Layer) == trains and is_ours_alone

    proof = planned.fusion.prove(module, Signature(*signature), Settings(is_layer), Fused)
    if proof.match is None or (proof.match.layers, proof.match.stacked) == (planned.layers, planned.stacked):
        return proof
    return Proof(None, "its layers have changed places", proof.guards)


@never_traced
def remembered_proof(module: Fused, key: tuple[Any, ...]) -> Proof | None:
    state = module._fp8
    for proof in state.proofs.get(key, ()):
        if proof.guards.hold(module):
            return proof
    if state.tracings == MAX_TRACINGS:
        return None
    state.tracings += 1
    proof = prove_candidate(module, *key)
    state.proofs[key] = [proof, *state.proofs.get(key, ())][:MAX_PROOFS]
    return proof


def _match_now(module: Fused, *key: Any) -> Match | None:
    return prove_candidate(module, *key).match


def _match_for(module: Fused, index: int, call: ModuleCall, earlier: Any) -> Match | None:
    x, count, marks, ranks = call.x, len(call.args), [], []
    for argument in (*call.args, *call.kwargs.values()):
        marks.append(THE_INPUT if argument is x else None if argument is None else mark_of(argument))
        ranks.append(argument.dim() if isinstance(argument, Tensor) else None)
    args, kwargs = tuple(marks[:count]), tuple(zip(call.kwargs, marks[count:], strict=True))
    key = index, args, kwargs, x.dtype, module._fp8.width, autocast_dtype(x), tuple(ranks)
    if not is_dynamo_compiling():
        proof = remembered_proof(module, key)
        match = None if proof is None else proof.match
        return match if earlier is None else as_in_first_pass(earlier, key, match)
    if module._fp8.candidates[index].fusion.generates_code:
        if (name := at_trace_time(_show_match, module, *key)) is None:
            return None
        match = getattr(module._fp8.live, name)
        at_trace_time(_hide_match, module, name)
        return match
    # One graph may serve many modules, so the guards must be Dynamo's own. It makes them for what it sees being read,
    # so it is shown the module's own forward, in which FP8 layers then do nothing. The compiler drops those ops.
    match = at_trace_time(_match_now, module, *key)
    if match is not None and module._fp8.candidates[index].fusion.replaces_forward:
        trace_for_guards(call.own_forward, call.args, call.kwargs)
    return match


def choose(module: Fused, can_run: Callable[[Candidate], Any], match_for: Callable[[int], Match | None]) -> Chosen:
    """The candidates that serve a call, outermost first, each with its match. `summary` asks the same way."""
    chosen, layers_free = [], True
    for index, candidate in enumerate(module._fp8.candidates):
        if candidate.layers and not layers_free:
            continue
        if not (found := can_run(candidate)):
            layers_free = False
        elif (match := match_for(index)) is not None:
            chosen.append((candidate.fusion, match, found))
            layers_free = layers_free and not candidate.layers
            if candidate.fusion.replaces_forward:
                break
    return chosen


def fusions_for(module: Fused, call: ModuleCall) -> Chosen:
    x, earlier = call.x, None
    if not is_dynamo_compiling() and local.checkpointed:
        earlier = matches_of_first_pass(module)
    if (
        not isinstance(x, Tensor)
        or x.is_nested
        or x.dim() == 0
        or x.shape[-1] != module._fp8.width
        or has_global_hooks()
    ):
        return ()
    return choose(
        module, lambda match: match.fusion.can_run(module, match, x), lambda at: _match_for(module, at, call, earlier)
    )


def _run(module: Fused, chosen: Chosen, call: ModuleCall) -> Any:
    (fusion, match, found), own_forward = chosen[0], call.own_forward
    if len(chosen) > 1:

        def own_forward(*args: Any, **kwargs: Any) -> Any:
            return _run(module, chosen[1:], ModuleCall(call.x, call.norm, args, kwargs, call.own_forward))

    return fusion.forward(module, match, ModuleCall(call.x, call.norm, call.args, call.kwargs, own_forward, found))


class Fused(Mixin):
    _fp8: FusedState

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get(self._fp8.input_name or "")
        return self._fp8_forward(x, take_norm(x, self) if is_dynamo_compiling() else None, args, kwargs)

    def _fp8_forward(self, x: Any, norm: Producer | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """x is the first argument, and `norm` computes it."""
        call = ModuleCall(x, norm, args, kwargs, super().forward)
        chosen = fusions_for(self, call)
        return _run(self, chosen, call) if chosen else call.unfused()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._apply(*args, **kwargs)
        join_stacks(self)
        return result

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        attach(self, self._fp8 if self._fp8.live is None else copy.copy(self._fp8))  # a shallow copy needs its own
        if all("_modules" in vars(child) for child in self._modules.values() if child is not None):  # or in a cycle
            join_stacks(self)


def attach(module: Any, state: FusedState) -> None:
    vars(module)["_fp8"], state.live = state, LiveMatches(module)
    mix_in(module, Fused)


def join_stacks(module: Any, *_: object) -> None:
    """After frozen layers' tensors have moved or been loaded."""
    for candidate in module._fp8.candidates:
        stack = layers_of(module, candidate)[: candidate.stacked]
        if stack and isinstance(stack[0], LinearLayer):
            stack[0]._fp8_join(stack)
