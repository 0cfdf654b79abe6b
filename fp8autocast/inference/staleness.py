"""Whether the recorded amaxes still describe the model, so that static scales may be made from them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.enums import Role
from ..nn.layers import fp8_layers, model_scales_of, named_modules
from ..nn.tensors import is_plain
from ..saving import meta_of
from ..scaling.optimizer_steps import steps_since
from .choice import Values

SAMPLE = 256  # values of each parameter
MOST_CHANGE = 0.01  # of a sample; a cast to bfloat16 makes 0.002
MOST_GROWTH = 1.5  # of a weight's amax, since a history is one optimizer step behind


def _samples(model: nn.Module, values: Values) -> Iterator[tuple[str, Tensor]]:
    for path, module in named_modules(model):
        for name, weight in module.named_parameters(recurse=False):
            if is_plain(weight) and weight.is_floating_point() and not weight.is_meta:
                flat = values(module, name).detach().flatten()
                sample = flat[:: len(flat) // SAMPLE | 1].to("cpu", torch.float64, copy=True)
                yield f"{path}.{name}".replace(".base_layer", ""), sample


def note_calibrated_weights(model: nn.Module) -> None:
    samples = dict(_samples(model, getattr))
    for scales in model_scales_of(model):
        scales.calibrated_on = samples


def is_calibrated(model: nn.Module) -> bool:
    return any(scales.calibrated_on for scales in model_scales_of(model))


def _changed_since_calibration(model: nn.Module, values: Values) -> Iterator[str]:
    before = {
        name: sample for scales in model_scales_of(model) for name, sample in (scales.calibrated_on or {}).items()
    }
    for name, now in _samples(model, values) if before else ():
        then = before.get(name, now)
        if then.shape == now.shape and (now - then).norm() > MOST_CHANGE * then.norm():
            yield name.lstrip(".")


def _grown(model: nn.Module, values: Values) -> Iterator[str]:
    """This one also shows in statistics that were loaded from a file."""
    layers: dict[str, Any] = dict(fp8_layers(model))
    for name, both in meta_of(model).items() if layers else ():
        state = both.get("scaling_fwd")
        if name in layers and state is not None and is_plain(weight := layers[name].weight) and not weight.is_meta:
            seen = max(state["calibration_amax"][Role.WEIGHT], state["amax_history"][:, Role.WEIGHT].max())
            if seen and max(map(abs, values(layers[name], "weight").detach().aminmax())) > MOST_GROWTH * seen:
                yield f"{name}.weight".lstrip(".")


def why_stale(model: nn.Module, values: Values = getattr, adapters: Iterable[Tensor] = ()) -> str | None:
    """Training records a step's amaxes before it changes the weights, so one optimizer step does no harm."""
    times = [scales.measured_at for scales in model_scales_of(model) if scales.measured_at]
    if times and any(steps_since(max(times), parameter) > 1 for parameter in (*model.parameters(), *adapters)):
        return "The model has trained on since its activations were last measured"
    changed = next(_changed_since_calibration(model, values), None) or next(_grown(model, values), None)
    return changed and f"{changed!r} has changed since the model's activations were last measured"
