"""FP8 in a loop written with Accelerate."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn

from ..errors import InputError, StateError
from ..recipe import recipe_or_default
from ..runner.runner import IF_NEEDED
from .always import Model, always_fp8
from .resuming import StateFiles

__all__ = ["attach"]

_attached: weakref.WeakKeyDictionary[Any, list[weakref.ref[nn.Module]]] = weakref.WeakKeyDictionary()


class _Hooks:
    """Saves and loads one model's state. Holds the model weakly, so that `accelerator.free_memory()` frees it."""

    def __init__(self, model: nn.Module, files: StateFiles, writes_shared: bool) -> None:
        self.model, self.files, self.writes_shared = weakref.ref(model), files, writes_shared

    def save(self, _models: Any, _weights: Any, folder: str) -> None:
        if (model := self.model()) is not None:
            self.files.save(model, folder, writes_shared=self.writes_shared)

    def load(self, _models: Any, folder: str) -> None:
        if (model := self.model()) is not None:
            self.files.load(model, folder)


def attach(
    accelerator: Any,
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
    """`always_fp8`, with the scaling state in `save_state` and `load_state`. Call it before `prepare`."""
    if not hasattr(accelerator, "register_save_state_pre_hook"):
        raise InputError(f"accelerator is a {type(accelerator).__name__}; call attach(accelerator, model).")
    if accelerator.mixed_precision == "fp8":
        raise StateError('mixed_precision="fp8" turns on another FP8 library; use Accelerator(mixed_precision="bf16").')
    models = _attached.setdefault(accelerator, [])
    if any(known() is model for known in models):
        raise StateError("This model is already attached to this accelerator; call attach once for each model.")
    files = StateFiles(recipe_or_default(recipe), group, f"fp8_meta_{len(models)}" if models else "fp8_meta")
    always_fp8(
        model, files.recipe, group=group, keep_weights=keep_weights,
        fuse_loss=fuse_loss, unpad=unpad, cuda_graphs=cuda_graphs, recompute=recompute,
    )  # fmt: skip
    on_each_node = accelerator.project_configuration.save_on_each_node
    hooks = _Hooks(model, files, accelerator.is_local_main_process if on_each_node else accelerator.is_main_process)
    accelerator.register_save_state_pre_hook(hooks.save)
    accelerator.register_load_state_pre_hook(hooks.load)
    models.append(weakref.ref(model))
    return model
