"""`always_fp8`: the block, opened by the model itself."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from ..autocast import fp8_autocast
from ..conversion.convert import ensure_converted
from ..conversion.unsharded import unsharded_shapes
from ..errors import ConversionError
from ..frames import local
from ..fusions.loss import plan_fused_loss
from ..nn.layers import has_fp8_layers, is_pretrained
from ..recipe import Recipe, recipe_or_default
from ..runner.decoder import NotesLabels, noting_labels
from ..runner.runner import IF_NEEDED
from ..torch_private.dynamo import never_traced
from .features import Features
from .references import require_alike_rounding
from .weight_caching import WeightCaching

Model = TypeVar("Model", bound=nn.Module)


class _QuietBlock(fp8_autocast):
    """Does not warn if no FP8 layer runs: trainers also wrap losses, and pipeline stages that hold only the head."""

    @never_traced
    def __enter__(self) -> None:
        super().__enter__()
        if local.frame.update is not None:
            local.frame.update.expected_fp8 = False


def outermost_block(
    recipe: Recipe | None, group: Any, caching: WeightCaching
) -> contextlib.AbstractContextManager[None]:
    """A block, unless one is open already, which then decides."""
    if local.frame.depth:
        return contextlib.nullcontext()
    return _QuietBlock(recipe, group=group, is_first_microbatch=caching.flag())


class _Forward:
    """Stands in for one module's `forward`. Not a closure, so that a copy of the model gets its own."""

    evaluates_in_fp8 = True

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.inner = module.__dict__.get("forward")  # what another wrapper had put there
        self.recipe: Recipe | None = None
        self.group: Any = None
        self.caching = WeightCaching()
        vars(module)["_fp8_opens_blocks"] = True  # other wrappers of forward may come to hide this one

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        # Trainers read the signature through this.
        return type(self.module).forward.__get__(self.module) if self.inner is None else self.inner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Before 1.16, Accelerate's `unwrap_model` binds this object to the module, as if it were a function.
        if args and args[0] is self.module:
            args = args[1:]
        is_evaluating = not (self.module.training or torch.is_grad_enabled())
        if local.frame.depth or (is_evaluating and not self.evaluates_in_fp8):
            return self._noting_labels(args, kwargs)
        require_alike_rounding(self.recipe)
        with outermost_block(self.recipe, self.group, self.caching):
            return self._noting_labels(args, kwargs)

    def _noting_labels(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """TRL and Liger replace the language model's forward, and so pass by the class that would note them."""
        if self.inner is None or not isinstance(self.module, NotesLabels) or torch.compiler.is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        with noting_labels(self.module, args, kwargs):
            return self.inner(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        # A process group cannot be copied.
        return self.__dict__ | {"group": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Earlier releases called it `keeping`, or had none.
        self.__dict__.update({"caching": state.pop("keeping", WeightCaching())} | state)
        vars(self.module)["_fp8_opens_blocks"] = True


def _entry_points(model: nn.Module) -> list[nn.Module]:
    """The model, and the Hugging Face models within it, which trainers and PEFT call directly."""
    return [
        model,
        *(
            module
            for module in model.modules()
            if module is not model and is_pretrained(module) and has_fp8_layers(module)
        ),
    ]


def always_fp8(
    model: Model,
    recipe: Any = None,
    *,
    group: Any = None,
    keep_weights: bool | None = None,
    fuse_loss: bool | None = None,
    unpad: bool | None = None,
    cuda_graphs: bool | None = None,
    recompute: str = IF_NEEDED,
) -> Model:
    """Runs every call of the model in an `fp8_autocast(recipe, group=group)` block. In place; returns the model.

    So does every Hugging Face model within it. A model with no FP8 layer is converted first. A block that is already
    open decides instead, so `fp8_autocast(enabled=False)` still turns FP8 off. A second call replaces the settings.
    `keep_weights=True` caches FP8 weights across micro-batches. The other options are `convert`'s, and are on wherever
    they are safe.
    """
    features = Features(fuse_loss, unpad, cuda_graphs, recompute)
    return open_blocks(model, recipe_or_default(recipe), group, WeightCaching(keep_weights), features)


def open_blocks(
    model: Model, recipe: Recipe, group: Any, caching: WeightCaching, features: Features, evaluates_in_fp8: bool = True
) -> Model:
    fp8_autocast(recipe, group=group)  # checks the group before the model changes
    if features.fuse_loss:
        with unsharded_shapes(model):
            plan_fused_loss(model, True)  # and so does this the loss
    if not ensure_converted(model):
        raise ConversionError("No layer of the model can run in FP8; print(fp8autocast.summary(model)) says why.")
    features.apply(model)
    for module in _entry_points(model):
        forward = inspect.unwrap(module.forward, stop=lambda function: isinstance(function, _Forward))
        if not (isinstance(forward, _Forward) and forward.module is module):
            forward = module.__dict__["forward"] = _Forward(module)
        forward.recipe, forward.group, forward.caching, forward.evaluates_in_fp8 = (
            recipe,
            group,
            caching,
            evaluates_in_fp8,
        )
    return model
