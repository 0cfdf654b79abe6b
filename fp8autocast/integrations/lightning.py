"""Precision plugins for Lightning's Trainer and for Fabric."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric import plugins as fabric_plugins
from lightning.pytorch import plugins as trainer_plugins
from torch import nn

from ..conversion.convert import ensure_converted
from ..errors import FP8Warning, MetaError, RecipeError
from ..inference.refusals import require_something_to_tune
from ..recipe import recipe_or_default
from ..runner.runner import IF_NEEDED
from ..runner.setup import release_graphs
from ..saving import as_tensors, install_meta, meta_of
from .always import outermost_block
from .features import Features
from .resuming import from_tensors, has_state, log_fresh_state, synchronize, world_size
from .weight_caching import WeightCaching

__all__ = ["FP8FabricPrecision", "FP8Precision"]

_PRECISIONS = ("bf16-mixed", "bf16-true", "32-true")


class _FP8Plugin:
    """What the two share. Everything outside the FP8 layers is left to Lightning's own plugin for `precision`."""

    _plugins: Any

    def __init__(
        self,
        recipe: Any = None,
        precision: str = "bf16-mixed",
        *,
        keep_weights: bool | None = None,
        fuse_loss: bool | None = None,
        unpad: bool | None = None,
        cuda_graphs: bool | None = None,
        recompute: str = IF_NEEDED,
    ) -> None:
        super().__init__()
        if precision not in _PRECISIONS:
            raise RecipeError(f"precision={precision!r} is not valid; pass one of {', '.join(_PRECISIONS)}.")
        self.recipe, self.precision = recipe_or_default(recipe), precision
        self._caching, self._features = WeightCaching(keep_weights), Features(fuse_loss, unpad, cuda_graphs, recompute)
        self._modules: list[nn.Module] = []  # those with FP8 layers, in the order they were set up

    def _plain(self) -> Any:
        if self.precision == "32-true":
            return self._plugins.Precision()
        if self.precision == "bf16-true":
            return self._plugins.HalfPrecision("bf16-true")
        # Modules reach their device after `convert_module`.
        devices = (weight.device.type for module in self._modules for weight in module.parameters())
        return self._plugins.MixedPrecision("bf16-mixed", next(devices, "cuda" if torch.cuda.is_available() else "cpu"))

    @property
    def _group(self) -> Any:
        # Lightning keeps only the first rank's checkpoint, so all ranks need the same scales.
        return dist.group.WORLD if world_size() > 1 else None

    def convert_module(self, module: nn.Module) -> nn.Module:
        module = self._plain().convert_module(module)
        if not ensure_converted(module):
            message = f"No layer of {type(module).__name__} can run in FP8; print(fp8autocast.summary(model)) says why."
            warnings.warn(message, FP8Warning, stacklevel=2)
        elif module not in self._modules:
            self._features.apply(module)
            self._modules.append(module)
        return module

    def tensor_init_context(self) -> Any:
        return self._plain().tensor_init_context()

    def module_init_context(self) -> Any:
        return self._plain().module_init_context()

    def convert_input(self, data: Any) -> Any:
        return self._plain().convert_input(data)

    def convert_output(self, data: Any) -> Any:
        return self._plain().convert_output(data)

    @contextlib.contextmanager
    def forward_context(self) -> Iterator[None]:
        with self._plain().forward_context(), outermost_block(self.recipe, self._group, self._caching):
            yield

    def teardown(self) -> None:
        for module in self._modules:
            release_graphs(module)

    def _with_state(self) -> list[nn.Module]:
        return [module for module in self._modules if has_state(module, self.recipe)]

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call it, as Lightning's own saving does."""
        modules = self._with_state()
        for module in modules:
            synchronize(module, self.recipe, self._group)
        return {str(index): as_tensors(meta_of(module)) for index, module in enumerate(modules)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        modules = self._with_state()
        if self.recipe.delayed is None or not (modules or state_dict):
            return
        if not state_dict:
            return log_fresh_state("The checkpoint has no FP8 scaling state.")
        if len(state_dict) != len(modules):
            raise MetaError(
                f"The checkpoint has scaling state for {len(state_dict)} models, and {len(modules)} are set up; "
                "set up the same models in the same order before loading."
            )
        checked = [from_tensors(module, state_dict.get(str(index))) for index, module in enumerate(modules)]
        for module, contents in zip(modules, checked, strict=True):
            install_meta(module, contents)


class FP8Precision(_FP8Plugin, trainer_plugins.Precision):
    """`Trainer(plugins=FP8Precision())` runs every step in FP8, and keeps the scaling state in its checkpoints."""

    _plugins = trainer_plugins.precision

    def convert_module(self, module: nn.Module) -> nn.Module:
        self._modules.clear()  # a Trainer runs one model at a time
        return super().convert_module(module)

    def connect(self, model: nn.Module, optimizers: list[Any], schedulers: list[Any]) -> Any:
        if optimizers:
            require_something_to_tune(model)
        return super().connect(model, optimizers, schedulers)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if type(self).__qualname__ not in checkpoint:
            self.load_state_dict({})


class FP8FabricPrecision(_FP8Plugin, fabric_plugins.Precision):
    """`Fabric(plugins=FP8FabricPrecision())`. To save the scaling state, put the plugin in the state that you save."""

    _plugins = fabric_plugins.precision
