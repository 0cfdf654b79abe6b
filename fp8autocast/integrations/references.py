"""The reference model of TRL's preference and RL trainers, which must round as the policy does. Imports no trainer."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from ..conversion.convert import convert
from ..conversion.selection import is_linear, select_layers
from ..conversion.unsharded import unsharded_shapes
from ..errors import ConversionError, RecipeError, StateError
from ..nn.forwards import calling_trainer, written_at
from ..nn.layers import has_fp8_layers, scaled_weights
from ..recipe import Recipe, recipe_or_default
from ..runner.setup import configure, runners_in
from ..torch_private.dynamo import never_traced


def compares_log_probs(args: object) -> bool:
    """Whether these are the arguments of DPO, GRPO or one of their kin, all of which have a `beta`."""
    return hasattr(args, "beta") and any(kind.__module__.startswith("trl.") for kind in type(args).__mro__)


def has_stock_loss_code(trainer: Any) -> bool:
    """Whether the trainer's step is the Trainer's own, or that of TRL's SFT, DPO or GRPO. Those ignore the padding."""
    known = "transformers.", *(f"trl.trainer.{name}_trainer." for name in ("sft", "dpo", "grpo"))
    methods = [getattr(trainer, name, None) for name in ("training_step", "compute_loss", "_compute_loss")]
    is_stock = all(written_at(inspect.unwrap(method)).startswith(known) for method in methods if method is not None)
    return trainer is not None and is_stock and trainer.compute_loss_func is None


def pack_alike(reference: nn.Module, policy: nn.Module) -> None:
    """Attention over a packed row rounds otherwise, and FP8 magnifies that. So both drop their padding, or neither."""
    for decoder, runner in runners_in(policy).items():
        configure(reference, unpad=runner.options.unpad, own_loss=runner.options.own_loss, compares_log_probs=True)
        for other, its_runner in runners_in(reference).items():
            runner.pair_with(other)
            its_runner.pair_with(decoder)


def require_batch_invariant(recipe: Recipe) -> None:
    if recipe.quantizers.input.per_tensor:
        raise RecipeError(
            f"Under {type(recipe).__name__} a token's log-probability depends on the rest of its batch, so this "
            'trainer would learn from rounding error. Use "rowwise", or leave the recipe to FP8Callback.'
        )


@never_traced
def require_alike_rounding(recipe: Recipe | None) -> None:
    """Within a model's call. Without the callback, nothing has prepared the reference model or chosen the recipe."""
    trainer = calling_trainer() if "trl" in sys.modules else None
    if trainer is None or not compares_log_probs(getattr(trainer, "args", None)):
        return
    models = [held for name in ("model", "ref_model") if isinstance(held := getattr(trainer, name, None), nn.Module)]
    if not all(any("_fp8_opens_blocks" in vars(part) for part in model.modules()) for model in models):
        raise StateError(
            "Only one of the policy and the trainer's reference model runs in FP8, so their log-probabilities would "
            "differ by rounding. Pass callbacks=[FP8Callback()], which prepares both."
        )
    if (recipe := recipe_or_default(recipe)).quantizers.input.per_tensor and scaled_weights(models[0]):
        require_batch_invariant(recipe)  # frozen layers follow no recipe


def _without_adapters(name: str) -> str:
    return name.removeprefix("base_model.model.").replace(".base_layer", "")


def convert_like(reference: nn.Module, policy: nn.Module) -> None:
    """Repeats the policy's choice of layers, fusion and recipes, unless the user has prepared the reference."""
    if has_fp8_layers(reference):
        return
    converted = {_without_adapters(name): weight for name, weight in scaled_weights(policy).items()}
    if not converted:
        raise ConversionError(
            "The policy is frozen in FP8 and its reference model is not, so the two would round differently. "
            "Freeze ref_model the same way, or leave it out, so that TRL uses the policy without its adapters."
        )
    with unsharded_shapes(policy), unsharded_shapes(reference):
        originals, candidates = (select_layers(model, experts=True) for model in (policy, reference))
    left = {_without_adapters(candidate.name) for candidate in originals if not has_fp8_layers(candidate.module)}
    chosen = {
        candidate.name
        for candidate in candidates
        if candidate.name in converted or (candidate.reason is None and candidate.name not in left)
    }
    convert(
        reference,
        skip=[candidate.name for candidate in candidates if not is_linear(candidate.module) and candidate.name in left],
        filter_fn=lambda _, name: name in chosen,
        fuse=any(weight._fp8.fuse for weight in converted.values()),
    )
    for name, weight in scaled_weights(reference).items():
        if name in converted:
            weight._fp8.scales.quantizers = converted[name]._fp8.scales.quantizers


def on_new_reference(trainer: Any, prepare: Callable[[nn.Module], None], precision: str) -> None:
    """Calls `prepare` on the reference model as soon as the trainer, which is still being built, has made it.

    TRL makes it after the callbacks' `on_init_end`, and shards it and may run it before their next event.
    """
    base: Any = type(trainer)

    def set_attribute(self: Any, name: str, value: Any) -> None:
        if name == "ref_model" and value is not None and vars(self).get(name) is None:
            prepare(value)
        # TRL caches precomputed log-probabilities on disk by this key, which knows only the weights.
        if name == "_precompute_model_hash" and value is not None:
            value = f"{value} {precision}"
        base.__setattr__(self, name, value)

    trainer.__class__ = type(base.__name__, (base,), {"__setattr__": set_attribute, "__module__": base.__module__})
