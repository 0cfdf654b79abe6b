"""What other libraries would get wrong about a frozen model, in silence."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from ..errors import StateError
from ..nn.class_swap import Mixin, mix_in
from ..nn.forwards import calling_trainer, is_ours
from ..nn.layers import is_pretrained, scaled_weights
from ..nn.lora_params import is_tuner
from .frozen import PREPARATIONS, FrozenModule

_SAVERS = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
    "huggingface_hub.hub_mixin": "ModelHubMixin",
}


def has_frozen(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(isinstance(module, FrozenModule) for module in model.modules())


def _refusing_frozen(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        saves_adapters = getattr(model, "_hf_peft_config_loaded", False) and is_pretrained(model)
        if has_frozen(model) and not saves_adapters:
            raise StateError(
                "save_pretrained would write FP8 weights that load without their scales; "
                "use fp8autocast.export(model, folder)."
            )
        return save(model, *args, **kwargs)

    return save_pretrained


def _guard_save_pretrained() -> None:
    """On the classes, since a part may be frozen without our ever seeing the model that holds it."""
    for module, name in _SAVERS.items():
        if (kind := getattr(sys.modules.get(module), name, None)) is not None and not is_ours(kind.save_pretrained):
            kind.save_pretrained = _refusing_frozen(kind.save_pretrained)


PREPARATIONS.append(_guard_save_pretrained)


def require_something_to_tune(model: nn.Module) -> None:
    """For trainers. Without adapters only norms, embeddings and the head would train, unless someone chose so."""
    modules = model.named_modules()
    if any(is_tuner(module) or "lora" in name or "adapter" in name for name, module in modules) or not has_frozen(
        model
    ):
        return
    others = [module for module in model.modules() if not isinstance(module, FrozenModule)]
    trains = [weight.requires_grad for module in others for weight in module.parameters(recurse=False)]
    if 2 * sum(trains) > len(trains) and not any(
        layer.weight.requires_grad for layer in scaled_weights(model).values()
    ):
        raise StateError(
            "The model is frozen in FP8 and has no adapter, so none of its frozen layers would train. Add LoRA, or "
            "open the checkpoint with fp8autocast.load(..., trainable=True). To train only a head, set "
            "requires_grad=False on the rest."
        )


class RefusesFullTuning(Mixin):
    """Hugging Face's Trainer calls `train` before each step, with or without FP8Callback."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    def train(self, mode: bool = True) -> Any:
        if mode and (trainer := calling_trainer()) is not None and trainer.is_in_train:
            require_something_to_tune(trainer.model)
        return super().train(mode)


def watch_trainers(model: nn.Module) -> None:
    if outermost := next((module for module in model.modules() if is_pretrained(module) and has_frozen(module)), None):
        mix_in(outermost, RefusesFullTuning)
