"""Gives a converted model its runners and its fused loss, and reports what they do."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import nn

from ..errors import ConversionError
from ..fusions.loss import language_model_in, why_loss_is_not_fused
from ..nn.class_swap import hides_forward, mix_in
from ..nn.layers import has_fp8_layers, is_pretrained, named_modules, scaled_weights
from .decoder import DecoderRunner, NotesLabels
from .generation import Generates, why_decodes_eagerly
from .runner import ALWAYS, CUDA_GRAPHS, IF_NEEDED, RECOMPUTE, UNPAD, Options, Runner, RunsThroughRunner, device_of
from .survey import take_survey

ON, DECODING_GRAPHS = "on", "graphs in generate"


def check_options(**options: Any) -> None:
    for name, value in options.items():
        if name == RECOMPUTE and value not in (ALWAYS, IF_NEEDED):
            raise ConversionError(f"recompute={value!r} is not valid; pass {ALWAYS!r} or {IF_NEEDED!r}.")
        if name != RECOMPUTE and value is not None and not isinstance(value, bool):
            raise ConversionError(f"{name}={value!r} is not valid; pass True, False or None.")


def _regions(model: nn.Module) -> list[nn.Module]:
    """The base model of each model of transformers within it, or else the whole, without its wrappers."""
    modules, found = named_modules(model), list[Any]()
    for _, module in modules:
        if (
            is_pretrained(module)
            and has_fp8_layers(module)
            and not any(module in pretrained.modules() for pretrained in found)
        ):
            found.append(module)
    regions = [pretrained.base_model if has_fp8_layers(pretrained.base_model) else pretrained for pretrained in found]
    return regions or [[module for name, module in modules if not name][-1]]


def runners_in(model: nn.Module) -> dict[Any, Runner]:
    return {module: module._fp8_runner for module in model.modules() if isinstance(module, RunsThroughRunner)}


def release_graphs(model: nn.Module) -> None:
    """When training ends, since what comes next may need their memory."""
    for runner in runners_in(model).values():
        if runner.graphs is not None:
            runner.graphs.release()


def add_runner(module: Any, options: Options) -> Runner:
    if not isinstance(module, RunsThroughRunner):
        vars(module)["_fp8_runner"] = (DecoderRunner if is_pretrained(module) else Runner)(options)
        mix_in(module, RunsThroughRunner)
    module._fp8_runner.options = options
    return module._fp8_runner


def configure(model: nn.Module, **changes: Any) -> None:
    """Sets fields of Options. None does not take back an earlier True."""
    for region in _regions(model):
        before = region._fp8_runner.options if isinstance(region, RunsThroughRunner) else Options()
        given = {
            name: value for name, value in changes.items() if not (value is None and getattr(before, name) is True)
        }
        if (options := dataclasses.replace(before, **given)) != before:
            runner = add_runner(region, options)
            if not isinstance(runner, DecoderRunner):
                runner.note(UNPAD, runner.why_padded(region))
            if hides_forward(region) and getattr(region.forward, "inner", region) is not None:
                runner.note(CUDA_GRAPHS, "something has replaced the model's forward; convert it first")
    if changes.get(UNPAD, False) is not False and (language_model := language_model_in(model)) is not None:
        mix_in(language_model, NotesLabels)


def _recomputation(runner: Runner) -> str:
    if RECOMPUTE in runner.off and not runner.checkpoints:
        return "nothing is checkpointed"
    if reason := runner.off.get(RECOMPUTE) or (runner.options.recompute == ALWAYS and f"recompute={ALWAYS!r}"):
        return f"every checkpointed layer: {reason}"
    recomputed = (
        f"{max(runner.checkpoints - runner.kept, 0)} of {runner.checkpoints} checkpointed layers in the latest call"
    )
    return recomputed if RECOMPUTE in runner.off else "only the checkpointed layers that do not fit"


def features(model: nn.Module) -> dict[str, str]:
    """What the latest training call did; before the first, what it is expected to."""
    language_model = language_model_in(model)
    reasons = {
        "fuse_loss": why_loss_is_not_fused(language_model),
        UNPAD: "unpad=False",
        CUDA_GRAPHS: "cuda_graphs=False",
    }
    recomputed = f"every checkpointed layer: recompute={ALWAYS!r}"
    for module, runner in list(runners_in(model).items())[:1]:
        runner.survey = take_survey(module, runner.outside(module))
        reasons[UNPAD] = runner.why_padded(module) or runner.off.get(UNPAD)
        reasons[CUDA_GRAPHS] = runner.why_no_graphs(device_of(module)) or runner.off.get(CUDA_GRAPHS)
        recomputed = _recomputation(runner)
    for module in [
        module for module in model.modules() if isinstance(module, Generates) and not scaled_weights(module)
    ][:1]:
        reasons[DECODING_GRAPHS] = why_decodes_eagerly(module)
    return {name: ON if why is None else f"off: {why}" for name, why in reasons.items()} | {RECOMPUTE: recomputed}
