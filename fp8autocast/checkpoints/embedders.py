"""A model of sentence-transformers: a model of transformers, and modules around it that have their own folders."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

from torch import nn

from ..inference.choice import unwrapped
from ..inference.frozen import FrozenModule
from ..inference.thawing import thaw
from ..nn.layers import is_pretrained
from .layout import CheckpointError


def _is_embedder(model: nn.Module) -> bool:
    return any(kind.__module__.startswith("sentence_transformers.") for kind in type(model).__mro__)


def body_of(model: nn.Module) -> nn.Module:
    """The module whose tensors a checkpoint's shards hold."""
    if not _is_embedder(model := unwrapped(model)):
        return model
    first = next(model.children(), model)
    bodies = [child for child in first.children() if is_pretrained(child) or hasattr(child, "peft_config")]
    if len(bodies) != 1 or not getattr(first, "save_in_root", False):
        raise CheckpointError(
            f"The first module of this {type(model).__name__} is a {type(first).__name__}, and not one model of "
            "transformers; export each such model by itself."
        )
    return bodies[0]


class _Unsaved(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config

    def save_pretrained(self, *_: Any, **__: Any) -> None:
        pass


def write_around(model: nn.Module, folder: Path) -> None:
    """All that its `save_pretrained` writes but the body. These modules stay in high precision."""
    if (body := body_of(model)) is unwrapped(model):
        return
    rest: Any = copy.deepcopy(unwrapped(model), {id(body): _Unsaved(body.config)})
    for module in [module for module in rest.modules() if isinstance(module, FrozenModule)]:
        thaw(module, "sentence-transformers cannot read it in FP8")
    rest.save(str(folder), create_model_card=False)
