"""`calibrate`."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..autocast import as_process_group, fp8_autocast
from ..conversion.convert import ensure_converted
from ..errors import RecipeError, StateError
from ..formats import E4M3, scale_for
from ..frames import local
from ..inference.choice import unwrapped
from ..inference.frozen import FrozenModule
from ..inference.plan import CalibrationError
from ..inference.staleness import note_calibrated_weights
from ..kernels.enums import Role
from ..nn.layers import fp8_layers, model_scales_of
from ..recipe import DelayedScaling
from ..saving import install_meta, meta_of
from ..scaling import reduction
from ..scaling.archive import Contents
from ..text import some
from .batches import NO_BATCHES, Forward, call, check_arguments, evaluating, input_of, with_progress
from .kv_cache import attention_layers, watch_caches
from .observers import BINS, MAX, OBSERVERS, choose_amax, histogram
from .padding import Padding
from .uses import NEVER_CALLED, WeightUses

Model = TypeVar("Model", bound=nn.Module)
FORWARD = "scaling_fwd"


class Seen(NamedTuple):
    """By layer. All three combine across ranks."""

    amaxes: Tensor  # [layers, slots]
    nonfinite: Tensor  # [layers]
    histograms: Tensor  # [layers, BINS] of the inputs; no columns for the max observer


def _check_options(model: nn.Module, observer: object, percentile: object) -> None:
    if not isinstance(observer, str) or observer not in OBSERVERS:
        raise RecipeError(f"observer={observer!r} is not valid; pass one of {', '.join(OBSERVERS)}.")
    if isinstance(percentile, bool) or not isinstance(percentile, numbers.Real) or not 50 <= float(percentile) <= 100:
        raise RecipeError(f"percentile={percentile!r} is not valid; pass a number from 50 to 100, such as 99.999.")
    if local.frame.depth:
        raise StateError("calibrate opens its own block; call it outside fp8_autocast.")
    if any(isinstance(module, FrozenModule) for module in unwrapped(model).modules()):
        raise CalibrationError("The model is already frozen in FP8; calibrate the original.")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise CalibrationError("The model has weights on the meta device; load them before calibrating.")


def _afresh(contents: Contents) -> Contents:
    """No forward statistics. Gradient statistics and counters stay."""
    values = {"scale": 1, "scale_inv": 1, "scale_target": 0, "calibration_amax": 0, "amax_history": 0}
    return {
        name: both | {FORWARD: both[FORWARD] | {key: np.full_like(both[FORWARD][key], v) for key, v in values.items()}}
        for name, both in contents.items()
    }


def _recipe_in_use(model: nn.Module) -> DelayedScaling:
    """So that the block leaves a trained model's history length and gradient format alone."""
    scales = next(iter(fp8_layers(model).values()))._fp8.scales
    return dataclasses.replace(scales.model.recipe or DelayedScaling(), amax_history_len=scales.tables.forward.length)


def _watch_inputs(
    model: nn.Module, hooks: contextlib.ExitStack, padding: Padding, histograms: bool
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Each layer's amax and histogram, without the padding that its own record includes. They fill as it runs."""
    amaxes: dict[str, Tensor] = {}
    counts: dict[str, Tensor] = {}
    for name, layer in fp8_layers(model).items():

        def watch(_: Any, args: Any, kwargs: Any, name: str = name) -> None:
            x = padding.removed(name, input_of(args, kwargs))
            if x.numel():
                amax = x.abs().max().float()
                amaxes[name] = torch.maximum(amaxes.get(name, amax), amax)
            if histograms:
                counts[name] = histogram(x) + counts.get(name, 0)

        hooks.enter_context(layer.register_forward_pre_hook(watch, with_kwargs=True))
    return amaxes, counts


def _observe(
    model: nn.Module, batches: Iterable[Any], forward: Forward, histograms: bool, attention: dict[str, nn.Module]
) -> Seen:
    before, recipe = meta_of(model), _recipe_in_use(model)
    uses = WeightUses(fp8_layers(model))
    with evaluating(model) as hooks, torch.no_grad():
        padding = Padding(model, hooks)
        inputs, counts = _watch_inputs(model, hooks, padding, histograms)
        cached = watch_caches(attention, hooks, padding)
        for batch in batches:
            # No group: ranks may have different numbers of batches, and are combined once at the end.
            with fp8_autocast(recipe, calibrating=True), uses:
                forward(model, batch)
    for name, layer in fp8_layers(model).items():
        if name in uses.names and name not in inputs:
            vars(layer)["_fp8_reason"] = NEVER_CALLED
        elif vars(layer).get("_fp8_reason") == NEVER_CALLED:
            del vars(layer)["_fp8_reason"]
    after = {name: both[FORWARD] for name, both in meta_of(model).items()}
    amaxes = torch.from_numpy(np.stack([state["calibration_amax"] for state in after.values()]))
    for row, name in zip(amaxes, after, strict=True):
        row[Role.INPUT] = float(inputs.get(name, row[Role.INPUT]))
    amaxes[:, Role.OUTPUT] = amaxes.new_tensor([float(cached.get(name, 0)) for name in after])
    nonfinite = [(state["nonfinite"] != before[name][FORWARD]["nonfinite"]).any() for name, state in after.items()]
    nothing = amaxes.new_zeros(BINS if histograms else 0, dtype=torch.int64)
    return Seen(
        amaxes,
        amaxes.new_tensor(np.array(nonfinite)) + ~amaxes.isfinite().all(1),
        torch.stack([counts.get(name, nothing).cpu() for name in after]),
    )


def _combine(seen: Seen, group: Any) -> None:
    operations = torch.distributed.ReduceOp
    for tensor, operation in zip(seen, (operations.MAX, operations.MAX, operations.SUM), strict=True):
        if tensor.numel():
            on_wire = tensor.to(reduction.wire_device(group))
            torch.distributed.all_reduce(on_wire, operation, group=group)
            tensor.copy_(on_wire)


def _settle(model: nn.Module, seen: Seen, observer: str, percentile: float) -> None:
    """Writes the chosen amaxes and their scales into the model's state."""
    contents, target = meta_of(model), E4M3.max / 2 ** _recipe_in_use(model).margin
    if broken := [name for name, count in zip(contents, seen.nonfinite, strict=True) if count]:
        raise CalibrationError(f"Calibration met inf or NaN in the input or weight of {some(broken)}; check both.")
    if not seen.amaxes[:, Role.WEIGHT].any():
        raise CalibrationError(f"No FP8 layer ran: either forward calls none, or {NO_BATCHES}")
    for both, amaxes, counts in zip(contents.values(), seen.amaxes, seen.histograms, strict=True):
        if observer != MAX:
            amaxes[Role.INPUT] = choose_amax(counts, float(amaxes[Role.INPUT]), observer, percentile)
        scale, targets = scale_for(amaxes, target), (amaxes > 0).float() * target
        fields = {"calibration_amax": amaxes, "scale": scale, "scale_inv": scale.reciprocal(), "scale_target": targets}
        both[FORWARD] |= {name: values.numpy() for name, values in fields.items()}
    install_meta(model, contents)


def calibrate(
    model: Model,
    batches: Iterable[Any],
    *,
    observer: str = MAX,
    percentile: float = 99.999,
    kv_cache: bool = False,
    group: Any = None,
    forward: Forward | None = None,
    progress: bool = True,
) -> Model:
    """Runs the model in high precision and eval mode, and sets each layer's scales from what it saw. Returns the model.

    It converts a model that has no FP8 layer, and forgets earlier forward statistics; on any error they are kept.
    A batch is a tensor, a tuple of arguments, a mapping of keyword arguments, a row of a tokenised dataset, or whatever
    `forward(model, batch)` takes. Positions where `attention_mask` is zero do not count.
    `observer` is "max", "percentile" or "mse" (least squared error). `kv_cache` also measures keys and values.
    With a `group`, every rank ends with the statistics of all ranks' batches.
    """
    check_arguments(batches, forward)
    _check_options(model, observer, percentile)
    root, group = unwrapped(model), None if group is None else as_process_group(group)
    attention = attention_layers(root) if kv_cache else {}
    remaining = iter(with_progress(batches, "calibrating", progress))
    first = list(itertools.islice(remaining, 1))
    if not first and group is None:
        raise CalibrationError(NO_BATCHES)
    if not (ensure_converted(root) and fp8_layers(root)):
        raise CalibrationError("The model has no linear layer that can run in FP8; fp8autocast.summary says why.")
    if group is not None:
        reduction.require_same_layout(model_scales_of(root), group)
    earlier = meta_of(root)
    measured = {scales: (scales.measured_at, scales.calibrated_on) for scales in model_scales_of(root)}
    try:
        install_meta(root, _afresh(earlier))
        seen = _observe(root, itertools.chain(first, remaining), forward or call, observer != MAX, attention)
        if group is not None:
            _combine(seen, group)
        _settle(root, seen, observer, float(percentile))
    except BaseException:
        install_meta(root, earlier)
        for scales, marks in measured.items():
            scales.measured_at, scales.calibrated_on = marks
        raise
    note_calibrated_weights(root)
    return model
