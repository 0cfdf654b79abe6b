"""What a fusion is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from ..kernels.producers import Producer
from ..nn.lora_params import base_of
from .tracing.graph import NotFusable, Path, Trace


class Match(Protocol):
    """What a fusion found in a module: a NamedTuple of literals, so that compiled code can take it as a constant."""

    @property
    def layers(self) -> tuple[Path, ...]:
        """The linear layers that it claims."""

    @property
    def stacked(self) -> int:
        """The first so many of them share their casts."""


class ModuleCall(NamedTuple):
    x: Tensor  # the first argument
    norm: Producer | None  # computes x
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    own_forward: Callable[..., Any]
    deferred: Any = None  # the Deferred that came as the first argument; x is then only like it

    def with_input(self, other: object) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with `other` in the input's place."""
        args = [other if isinstance(one, Tensor) and one is self.x else one for one in self.args]
        return args, {
            name: other if isinstance(one, Tensor) and one is self.x else one for name, one in self.kwargs.items()
        }


class Fusion:
    name = ""
    inlines = True  # the trace follows calls of children
    replaces_forward = True  # as opposed to preparing something, and then calling it
    serves_frozen = True
    is_norm = False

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

    def can_run(self, module: nn.Module, match: Any, x: Tensor) -> bool:
        """What a trace does not see: the open block, the recipe, and the tensors' kinds."""
        raise NotImplementedError

    def forward(self, module: nn.Module, match: Any, call: ModuleCall) -> Any:
        raise NotImplementedError

    def describe(self, module: nn.Module, match: Any) -> str | None:
        """For `summary`."""
        raise NotImplementedError


def child_at(module: Any, path: Path) -> Any:
    """None if there is none."""
    for name in path:
        module = None if module is None else module._modules.get(name)
    return module


def holders_of(module: nn.Module, match: Match) -> list[Any]:
    """What the module calls: each layer, or the adapters' wrapper around it."""
    return [child_at(module, path) for path in match.layers]


def layers_of(module: nn.Module, match: Match) -> list[Any]:
    return [base_of(child_at(module, path)) for path in match.layers]


def dotted(paths: Sequence[Path]) -> str:
    return ", ".join(".".join(path) for path in paths)
