"""Tells a layer that the data never reached from one whose weight a module above uses without calling it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

NEVER_CALLED = "its weight is used without calling it"


class WeightUses(TorchFunctionMode):
    """While it is on, `names` gathers the layers whose weights any torch function is given."""

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._owners = {id(layer.weight): name for name, layer in layers.items()}
        self.names: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in () if _only_describes(function) else (*args, *(kwargs or {}).values()):
            for tensor in value if isinstance(value, (list, tuple)) else [value]:
                if id(tensor) in self._owners:
                    self.names.add(self._owners[id(tensor)])
        return function(*args, **(kwargs or {}))


def _only_describes(function: Any) -> bool:
    """As the getters of `device` and `shape` do."""
    return getattr(function, "__name__", "") == "__get__" and function.__self__.__name__ not in ("T", "mT", "data")
