"""What a fusion is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor, nn

from ..kernels.producers import Producer
from ..nn.lora_params import base_of
from .tracing.graph import NotFusable, Path, Trace
from .tracing.guards import Guards
from .tracing.tracer import ANY_OBJECT, Settings, Signature, trace_forward


class Match(Protocol):
    """What a fusion found in a module: a NamedTuple of literals, so that compiled code can take it as a constant."""

    @property
    def layers(self) -> tuple[Path, ...]:
        """The linear layers that it claims."""

    @property
    def stacked(self) -> int:
        """The first so many of them share their casts."""


class Proof(NamedTuple):
    match: Match | None
    reason: str | None  # why there is no match
    guards: Guards


class Candidate(NamedTuple):
    """A fusion that a module may use, and the layers that it claimed when the module was fused."""

    fusion: Fusion
    layers: tuple[Path, ...] = ()
    stacked: int = 0


class ModuleCall(NamedTuple):
    x: Tensor  # the first argument
    norm: Producer | None  # computes x
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    own_forward: Callable[..., Any]
    found: Any = None  # what the fusion's `can_run` returned

    def unfused(self) -> Any:
        return self.own_forward(*self.args, **self.kwargs)

    def with_input(self, other: object) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with `other` in the input's place."""
        args = [other if isinstance(argument, Tensor) and argument is self.x else argument for argument in self.args]
        return args, {
            name: other if isinstance(argument, Tensor) and argument is self.x else argument
            for name, argument in self.kwargs.items()
        }


class Fusion:
    name = ""
    named: ClassVar[dict[str, Fusion]] = {}  # pickles hold only the name
    replaces_forward = True  # as opposed to preparing something, and then calling it
    generates_code = False  # its match holds a function, and says whether that `helps_compiler`
    is_norm = False

    def __init_subclass__(cls) -> None:
        Fusion.named[cls.name] = cls()

    def input_width(self, module: nn.Module, layers: Mapping[Path, nn.Module]) -> int | None:
        """The last dimension of the input, if the module looks worth tracing. `layers` are those below it."""
        raise NotImplementedError

    def match(self, module: nn.Module, trace: Trace) -> Match:
        """Raises NotFusable, with the reason."""
        raise NotImplementedError

    def match_all(self, module: nn.Module, traces: Sequence[Trace]) -> Match:
        first, *others = {self.match(module, trace) for trace in traces}
        if others:
            raise NotFusable("its forward takes a branch that depends on the input")
        return first

    def prove(self, module: nn.Module, signature: Signature, settings: Settings, mixin: type) -> Proof:
        settings = settings._replace(only_layers=not self.replaces_forward)
        traces, guards = trace_forward(module, signature, settings, mixin)
        try:
            if self.replaces_forward and ANY_OBJECT in (*signature.args, *dict(signature.kwargs).values()):
                raise NotFusable("it is given an object, which its forward might tell from others with `is`")
            match = self.match_all(module, traces)
        except NotFusable as reason:
            return Proof(None, str(reason), guards)
        needed = [len(guards.all) if trace.guards_needed is None else trace.guards_needed for trace in traces]
        return Proof(match, None, Guards(guards.all[: max(needed)]))

    def can_run(self, module: nn.Module, match: Any, x: Tensor) -> Any:
        """What a trace does not see: the open block, the recipe, and the tensors' kinds. `match` may be a Candidate.

        A true result reaches `forward` as `call.found`, so that nothing is looked up twice.
        """
        raise NotImplementedError

    def forward(self, module: nn.Module, match: Any, call: ModuleCall) -> Any:
        raise NotImplementedError

    def describe(self, module: nn.Module, match: Any) -> str:
        """For `summary`."""
        raise NotImplementedError


def child_at(module: Any, path: Path) -> Any:
    """None if there is none."""
    for name in path:
        module = None if module is None else module._modules.get(name)
    return module


def holders_of(module: nn.Module, match: Match) -> list[Any]:
    """What the module calls: each layer, or the adapters' wrapper around it."""
    holders = []
    for path in match.layers:
        holders.append(module._modules.get(path[0]) if len(path) == 1 else child_at(module, path))
    return holders


def layers_of(module: nn.Module, match: Match) -> list[Any]:
    return [base_of(child_at(module, path)) for path in match.layers]


def dotted(paths: Sequence[Path]) -> str:
    return ", ".join(".".join(path) for path in paths)
