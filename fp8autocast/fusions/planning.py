"""Finds a model's fusions without changing it, applies them, and says why a likely module has none."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..formats import HIGH_PRECISION
from ..nn.base import LinearLayer, weight_of
from ..nn.class_swap import hides_forward, original_class
from ..nn.linear import is_frozen
from ..nn.lora_layer import adopt
from ..nn.lora_params import adapters_of, base_of
from ..torch_private import has_hooks
from . import FUSIONS
from .base import Candidate, Fusion, Match, Proof, child_at, holders_of, layers_of
from .decoder_layer import DecoderLayer, holds_blocks
from .fused import Fused, FusedState, attach, choose, forward_parameters, has_stock_forward, input_name, prove_candidate
from .norm_links import adds_around_norms, handed_over, overwritten_inputs
from .rotary import rotary_functions
from .tracing.graph import Path
from .tracing.tracer import PLAIN_VALUE, THE_INPUT, USUAL_RANK, Settings, Signature, trace_forward

MAX_DEPTH = 3  # of a fusion's layers below its module
_ALSO_THE_INPUT = ("key", "value", "k", "v")


def _likely_calls(module: nn.Module, width: int) -> Iterator[Signature]:
    """Guesses, the simplest first. A wrong one costs nothing, since each real call is proved again."""
    dtypes = [parameter.dtype for parameter in module.parameters() if parameter.dtype in HIGH_PRECISION]
    others = forward_parameters(module)[1:]
    usual = ("position_embeddings",) if rotary_functions(module) else ()  # optional in name, for layers without RoPE
    required = [
        (parameter.name, THE_INPUT if parameter.name in _ALSO_THE_INPUT else PLAIN_VALUE)
        for parameter in others
        if parameter.default is parameter.empty or parameter.name in usual
    ]
    optional = [
        (parameter.name, PLAIN_VALUE)
        for parameter in others
        if parameter.default is None and parameter.name not in usual
    ]
    for more in ([], *([argument] for argument in optional), *([optional] if len(optional) > 1 else [])):
        dtype, named = dtypes[0] if dtypes else torch.float32, (*required, *more)
        yield Signature((THE_INPUT,), named, dtype, width, None, (USUAL_RANK,) * (1 + len(named)))


def _first_proof(module: nn.Module, width: int, prove: Callable[[Signature], Proof]) -> Proof:
    failures = []
    for signature in _likely_calls(module, width):
        if (proof := prove(signature)).match is not None:
            return proof
        failures.append(proof)
    # The fullest call is the likeliest to get as far as the real obstacle.
    return failures[-1] if "(TypeError)" in str(failures[0].reason) else failures[0]


def _proof_before_fusing(fusion: Fusion, module: nn.Module, width: int, settings: Settings) -> Proof:
    return _first_proof(module, width, lambda signature: fusion.prove(module, signature, settings, Fused))


def layers_below(module: nn.Module, layers: Collection[nn.Module], path: Path = ()) -> dict[Path, nn.Module]:
    found: dict[Path, nn.Module] = {}
    for name, child in module.named_children() if len(path) < MAX_DEPTH else ():
        layer = base_of(child)
        found |= {(*path, name): layer} if layer in layers else layers_below(child, layers, (*path, name))
    return found


def _among(layers: Collection[nn.Module]) -> Callable[[nn.Module], bool]:
    return lambda child: base_of(child) in layers


def can_be_traced(module: nn.Module) -> bool:
    forward = inspect.getattr_static(original_class(module), "forward")
    return not hides_forward(module) and inspect.isfunction(forward) and forward is not nn.Module.forward


@dataclass
class FusionPlan:
    states: dict[nn.Module, FusedState] = field(default_factory=dict)
    parents: dict[nn.Module, FusedState] = field(default_factory=dict)  # with residual additions around their norms
    feeders: dict[nn.Module, FusedState] = field(default_factory=dict)  # that only pass a norm's output to a layer
    wrappers: list[nn.Module] = field(default_factory=list)  # of adapters
    others: list[nn.Module] = field(default_factory=list)  # that may turn out to be blocks; the outermost first

    def stacks(self) -> list[list[Any]]:
        firsts = [(module, state.candidates[0]) for module, state in self.states.items()]
        return [layers_of(module, match)[: match.stacked] for module, match in firsts if match.stacked > 1]

    def apply(self, low_memory: bool = False, recasts: bool = False) -> None:
        for wrapper in self.wrappers:
            adopt(wrapper)
        # A cast gains from reading a norm's input only where backward casts again.
        for module, state in (self.states | self.parents | (self.feeders if recasts else {})).items():
            state.low_memory = low_memory
            attach(module, state)
        _fuse_other_blocks(self.others, low_memory)


def _fuse_other_blocks(modules: list[nn.Module], low_memory: bool) -> None:
    """Those whose transcript has a form that they spell out. That needs their layers and norms as they will run."""
    covered, verdicts = set[nn.Module](), dict[tuple[type, ...], bool]()
    for module in modules:
        layers = [child for child in module.modules() if isinstance(child, LinearLayer)]
        if module in covered or not layers or holds_blocks(module):
            continue
        if not isinstance(module, Fused):
            widths = [weight_of(layer).shape[-1] for layer in layers]
            width, kind = max(widths, key=widths.count), tuple(map(type, module.modules()))
            if kind not in verdicts:
                match: Any = _proof_before_fusing(DecoderLayer(), module, width, Settings(_among(layers))).match
                verdicts[kind] = match is not None and bool(match.description)
            if verdicts[kind]:
                attach(module, FusedState((Candidate(DecoderLayer()),), width, input_name(module), low_memory))
        covered.update(module.modules() if isinstance(module, Fused) else ())


def _plan_module(module: nn.Module, layers: set[nn.Module]) -> FusedState | None:
    candidates: list[Candidate] = []
    below, width = layers_below(module, layers), None
    for fusion in FUSIONS:
        if (wanted := fusion.input_width(module, below)) is None or width not in (None, wanted):
            continue
        # Dropout can stand in the way in training and not in evaluation.
        for evaluating in (False, True) if module.training else (False,):
            match = _proof_before_fusing(fusion, module, wanted, Settings(_among(layers), True, evaluating)).match
            if match is None:
                continue
            # A module's candidates share one stack, in the order of the first.
            first = candidates[0] if candidates and match.layers else match
            if set(first.layers[: first.stacked]) == set(match.layers[: match.stacked]):
                order = first.layers[: first.stacked] + match.layers[match.stacked :]
                candidates, width = [*candidates, Candidate(fusion, order, match.stacked)], wanted
            break
    return None if width is None else FusedState(tuple(candidates), width, input_name(module))


def _state_of(module: nn.Module | None, plan: FusionPlan) -> FusedState | None:
    return plan.states.get(module) or (module._fp8 if isinstance(module, Fused) else None)  # type: ignore[arg-type]


def _is_norm(state: FusedState | None) -> bool:
    return state is not None and state.is_norm


def _link_norms(module: nn.Module, layers: Collection[nn.Module], plan: FusionPlan) -> None:
    """Follows the outputs and the inputs of the fused norms below the module."""
    fused = {child for child in module.modules() if _is_norm(_state_of(child, plan))} - {module}
    norms = {path: state for path, child in layers_below(module, fused).items() if (state := _state_of(child, plan))}
    if not norms:
        return

    def takes_norms(child: nn.Module) -> bool:
        state = _state_of(child, plan)
        return base_of(child) in layers or (state is not None and bool(state.candidates[0].layers))

    # Also as if evaluating: in training a layer may call itself through a checkpoint, which a trace cannot follow.
    width, traces = norms[min(norms, key=len)].width, []  # not that of a head, which a deeper norm may have
    for evaluating in (False, True) if module.training else (True,):
        settings = Settings(takes_norms, False, evaluating)
        traces += trace_forward(module, next(_likely_calls(module, width)), settings, Fused)[0]
    fed = [path for path in norms if any(handed_over(trace).get(path) for trace in traces)]
    for path in fed:
        if child_at(module, path) in plan.states:
            norms[path].feeds_fp8 = True
    # A fused norm keeps its input for backward, where the module's own forward may keep a copy.
    for child in set().union(*map(overwritten_inputs, traces)):
        for path in [path for path in norms if path[: len(child)] == child]:
            plan.states.pop(child_at(module, path), None)
    if _state_of(module, plan) is None:
        kept = [path for path in norms if _is_norm(_state_of(child_at(module, path), plan))]
        state = FusedState((Candidate(DecoderLayer()),), width, input_name(module))
        if any(adds_around_norms(trace, kept) for trace in traces):
            plan.parents[module] = state
        elif fed:
            plan.feeders[module] = state


def plan_fusions(model: nn.Module, layers: Collection[nn.Module], frozen: bool = False) -> FusionPlan:
    """The fusions around `layers`, which are about to be converted or frozen, or are frozen and about to train."""
    plan = FusionPlan()
    free = {layer for layer in layers if not hasattr(type(layer), "_fp8_call") or has_stock_forward(layer)}
    every = set(free)
    modules = [child for child in model.modules() if can_be_traced(child) and base_of(child) not in layers]
    plan.wrappers = [child for child in model.modules() if child not in layers and base_of(child) in free]
    for module in reversed(modules) if layers else ():  # the innermost first
        claimed = layers_of(module, module._fp8.candidates[0]) if isinstance(module, Fused) else None
        is_open = frozen or claimed is None or any(layer in layers and is_frozen(layer) for layer in claimed)
        if is_open and (state := _plan_module(module, free)):
            plan.states[module] = state
            free -= {layer for candidate in state.candidates for layer in layers_of(module, candidate)}
    for module in modules if layers else ():
        _link_norms(module, every, plan)
        plan.others += [module] * (not every.isdisjoint(module.modules()))
    return plan


def fuse_outside_blocks(model: nn.Module) -> None:
    """Where the parent of a norm or of a decoder layer has frozen layers anywhere below it."""
    for parent in [child for child in model.modules() if any(map(is_frozen, child.modules()))]:
        for module in [child for child in (parent, *parent.children()) if isinstance(child, Fused)]:
            module._fp8.among_frozen = True


def fuse_around_frozen(model: nn.Module, low_memory: bool = False) -> None:
    """Plans again, for training adapters on a frozen base."""
    layers: set[Any] = {child for child in model.modules() if is_frozen(child) and child.fuse}
    plan_fusions(model, layers).apply(low_memory, recasts=True)
    fuse_outside_blocks(model)


def fusion_now(module: Fused) -> tuple[str | None, str | None]:
    """How a fused module would run as it is now, or else why its own forward would."""
    state, reasons = module._fp8, []

    def can_run(candidate: Candidate) -> bool:
        wrappers = [holder for holder in holders_of(module, candidate) if base_of(holder) is not holder]
        if unfit := any(adapters_of(wrapper) is None or has_hooks(wrapper) for wrapper in wrappers):
            reasons.append(f"{candidate.fusion.name}: its adapters are not plain LoRA, or have hooks")
        return not unfit

    def match_for(index: int) -> Match | None:
        proof = _first_proof(module, state.width, lambda signature: prove_candidate(module, index, *signature))
        if proof.match is None:
            reasons.append(f"{state.candidates[index].fusion.name}: {proof.reason}")
        return proof.match

    chosen = choose(module, can_run, match_for)
    ways = "; ".join(filter(None, [fusion.describe(module, match) for fusion, match, _ in chosen]))
    return ways or None, reasons[0] if reasons and not any(match.layers for _, match, _ in chosen) else None


def why_not_fused(module: nn.Module, layers: set[nn.Module], otherwise: str) -> str | None:
    """For a module that looks like a fusable one. `otherwise` is the reason if it could be fused."""
    below = layers_below(module, layers)
    holders = [module._modules[name] for name in {path[0] for path in below}]
    if not can_be_traced(module) or (len(holders) == 1 and holders[0] is not None and can_be_traced(holders[0])):
        return None  # a child that holds all the layers answers for them
    reasons = []
    for fusion in FUSIONS:
        if (width := fusion.input_width(module, below)) is not None:
            proof = _proof_before_fusing(fusion, module, width, Settings(_among(layers)))
            if proof.match is not None:
                return otherwise
            reasons.append(f"{fusion.name}: {proof.reason}")
    return "; ".join(reasons) or None
