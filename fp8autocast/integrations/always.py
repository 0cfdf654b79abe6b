"""`always_fp8`: the block, opened by the model itself."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from ..autocast import fp8_autocast
from ..conversion.convert import ensure_converted, has_fp8_layers
from ..errors import ConversionError
from ..frames import local
from ..nn.layers import is_pretrained
from ..recipe import Recipe, recipe_or_default
from ..torch_private.dynamo import never_traced
from .keeping import WeightKeeping
from .references import require_alike_rounding

Model = TypeVar("Model", bound=nn.Module)


class _QuietBlock(fp8_autocast):
    """Does not warn if no FP8 layer runs: trainers also wrap losses, and pipeline stages that hold only the head."""

    @never_traced
    def __enter__(self) -> None:
        super().__enter__()
        if local.frame.update is not None:
            local.frame.update.expected_fp8 = False


def outermost_block(
    recipe: Recipe | None, group: Any, keeping: WeightKeeping
) -> contextlib.AbstractContextManager[None]:
    """A block, unless one is open already, which then decides."""
    if local.frame.depth:
        return contextlib.nullcontext()
    return _QuietBlock(recipe, group=group, is_first_microbatch=keeping.flag())


class _Forward:
    """Stands in for one module's `forward`. Not a closure, so that a copy of the model gets its own."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.inner = module.__dict__.get("forward")  # what another wrapper had put there
        self.recipe: Recipe | None = None
        self.group: Any = None
        self.keeping = WeightKeeping()
        vars(module)["_fp8_opens_blocks"] = True  # other wrappers of forward may come to hide this one

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        # Trainers read the signature through this.
        return type(self.module).forward.__get__(self.module) if self.inner is None else self.inner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Before 1.16, Accelerate's `unwrap_model` binds this object to the module, as if it were a function.
        if args and args[0] is self.module:
            args = args[1:]
        if local.frame.depth:
            return self.__wrapped__(*args, **kwargs)
        require_alike_rounding(self.recipe)
        with outermost_block(self.recipe, self.group, self.keeping):
            return self.__wrapped__(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        # A process group cannot be copied.
        return self.__dict__ | {"group": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"keeping": WeightKeeping()} | state)
        vars(self.module)["_fp8_opens_blocks"] = True


def _entry_points(model: nn.Module) -> list[nn.Module]:
    """The model, and the Hugging Face models within it, which trainers and PEFT call directly."""
    return [model, *(one for one in model.modules() if one is not model and is_pretrained(one) and has_fp8_layers(one))]


def always_fp8(model: Model, recipe: Any = None, *, group: Any = None, keep_weights: bool | None = None) -> Model:
    """Runs every call of the model in an `fp8_autocast(recipe, group=group)` block. In place; returns the model.

    So does every Hugging Face model within it. A model with no FP8 layer is converted first. A block that is already
    open decides instead, so `fp8_autocast(enabled=False)` still turns FP8 off. A second call replaces the settings.
    `keep_weights=True` caches FP8 weights across micro-batches.
    """
    recipe, keeping = recipe_or_default(recipe), WeightKeeping(keep_weights)
    fp8_autocast(recipe, group=group)  # checks the group before the model changes
    if not ensure_converted(model):
        raise ConversionError("No layer of the model can run in FP8; print(fp8autocast.summary(model)) says why.")
    for module in _entry_points(model):
        forward = inspect.unwrap(module.forward, stop=lambda one: isinstance(one, _Forward))
        if not (isinstance(forward, _Forward) and forward.module is module):
            forward = module.__dict__["forward"] = _Forward(module)
        forward.recipe, forward.group, forward.keeping = recipe, group, keeping
    return model
