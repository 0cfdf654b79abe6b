"""`round_weights`: chooses each weight's FP8 value so that the errors cancel in the layer's output.

This is the method of GPTQ (Frantar et al., 2022). A layer's inputs are correlated, so the columns that are not yet
rounded can make up for much of the error of one that is. How much each takes follows from the inputs' second moments.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..autocast import fp8_autocast
from ..formats import E4M3, encode
from ..inference.choice import unwrapped
from ..inference.plan import CalibrationError, Plan, plan_for_linear_layers
from ..inference.staleness import is_calibrated, note_calibrated_weights, why_stale
from ..kernels import stored
from ..kernels.enums import TILE
from ..kernels.quantized import as_matrix
from ..nn.base import weight_of
from ..tensor.encoding import ROWWISE
from ..text import some
from .batches import NO_BATCHES, Forward, call, check_arguments, evaluating, input_of, with_progress
from .padding import Padding

MOMENT_BYTES = 4 << 30  # held at once; a larger model takes more passes over the batches
# Added to the moments' diagonal, as shares of each entry and of the median one. This keeps few tokens from being
# overfitted. The usual share of the mean would be set by a language model's few huge activations.
OWN_DAMPING, COMMON_DAMPING = 0.01, 0.1
# How far a weight may move before it is rounded, as a share of its run's amax: about one FP8 step of that amax.
# Without a bound, the weights of inputs that the batches leave near zero would be sacrificed for the others.
REACH = 1 / 16


def _in_passes(layers: dict[str, nn.Module]) -> Iterator[dict[str, nn.Module]]:
    part, used = dict[str, nn.Module](), 0
    for name, layer in layers.items():
        size = 4 * weight_of(layer).shape[1] ** 2
        if part and used + size > MOMENT_BYTES:
            yield part
            part, used = {}, 0
        part[name], used = layer, used + size
    yield part


def _second_moments(
    model: nn.Module, layers: dict[str, nn.Module], batches: Sequence[Any], forward: Forward
) -> dict[str, Tensor]:
    """The sum of x^T x over the tokens, [in, in], for each layer that ran."""
    moments: dict[str, Tensor] = {}
    with evaluating(model) as hooks, fp8_autocast(enabled=False):
        padding = Padding(model, hooks)
        for name, layer in layers.items():

            def add(_: Any, args: Any, kwargs: Any, name: str = name) -> None:
                x = as_matrix(padding.removed(name, input_of(args, kwargs))).float()
                with torch.autocast(x.device.type, enabled=False):
                    moments[name] = (x.t() @ x).add_(moments.get(name, 0))

            hooks.enter_context(layer.register_forward_pre_hook(add, with_kwargs=True))
        for batch in batches:
            forward(model, batch)
    if broken := [name for name, moment in moments.items() if not moment.isfinite().all()]:
        raise CalibrationError(f"The input of {some(broken)} is not finite, or too large to square; check the batches.")
    return moments


def _feedback(moments: Tensor) -> tuple[Tensor, Tensor]:
    """The order of the columns, strongest input first, and in row i how column i's error moves the later ones."""
    power, order = moments.diagonal().double().sort(descending=True, stable=True)
    damped = moments[order][:, order].double()
    damped.diagonal().add_(torch.where(power > 0, OWN_DAMPING * power + COMMON_DAMPING * power.median(), 1))
    factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True)
    return order, (factor / factor.diagonal()[:, None]).float()


def _limits(weight: Tensor) -> Tensor:
    """For each value, the amax of its run of 128. While those stay, every scheme's scales do."""
    amaxes = F.max_pool1d(weight.abs().float(), TILE, ceil_mode=True)
    return amaxes.repeat_interleave(TILE, 1)[:, : weight.shape[1]]


def _rounded(weight: Tensor, scale_inv: Tensor, moments: Tensor) -> Tensor:
    """E4M3 [out, in]. Each run's largest value is rounded to the nearest, and none is taken beyond it."""
    order, feedback = _feedback(moments.to(weight.device))
    scale = stored.scale_of_each(weight, scale_inv).reciprocal().expand_as(weight)
    # [in, out], so that a column is contiguous.
    values, limits, scale = (matrix.t()[order] for matrix in (weight.float(), _limits(weight), scale))
    reach = REACH * limits * (values.abs() < limits)
    low, high = (values - reach).maximum(-limits), (values + reach).minimum(limits)
    data = torch.empty_like(values, dtype=E4M3.dtype)
    # Columns of later runs get a whole run's errors in one GEMM.
    for start in range(0, len(values), TILE):
        stop = min(start + TILE, len(values))
        for at in range(start, stop):
            data[at] = encode(values[at].clamp(low[at], high[at]), scale[at], E4M3)
            values[at] -= data[at].float() / scale[at]  # from here on, its error
            values[at + 1 : stop].addr_(feedback[at, at + 1 : stop], values[at], alpha=-1)
        values[stop:].addmm_(feedback[start:stop, stop:].t(), values[start:stop], alpha=-1)
    return data.view(torch.uint8)[order.argsort()].t().view(E4M3.dtype)


def _round_all(
    model: nn.Module, plan: Plan, batches: Sequence[Any], forward: Forward, progress: bool
) -> dict[str, tuple[Tensor, Tensor]]:
    """Each layer's FP8 values and their scales, on the CPU."""
    results = {}
    for layers in _in_passes(plan.modules):
        moments = _second_moments(model, layers, batches, forward)
        for name in with_progress(list(moments), "rounding", progress, "layer"):
            weight, scale_inv = weight_of(layers[name]), plan.encode(name).weight_scale
            results[name] = _rounded(weight, scale_inv, moments.pop(name)).cpu(), scale_inv.cpu()
    return results


def round_weights(
    model: nn.Module,
    batches: Iterable[Any],
    scheme: str = ROWWISE,
    *,
    skip: str | Iterable[str] = (),
    forward: Forward | None = None,
    progress: bool = True,
) -> int:
    """Moves the linear layers' weights, in place, to the FP8 values that change their outputs least on the batches.

    Freezing or exporting with the same `scheme` and `skip` then stores those values, with less error than the nearest
    ones give. "static" needs `calibrate` first. Batches and `forward` are as for `calibrate`. Returns the number of
    layers changed; those that never ran are not. On any error, none is.
    """
    check_arguments(batches, forward)
    plan = plan_for_linear_layers(model, scheme, skip, "round")
    if not (batches := list(batches)):
        raise CalibrationError(NO_BATCHES)
    stays_calibrated = is_calibrated(model) and not why_stale(model)
    with torch.no_grad():
        results = _round_all(unwrapped(model), plan, batches, forward or call, progress)
        if not results:
            raise CalibrationError("No layer that can go to FP8 ran on these batches; check them, forward and skip.")
        for name, (data, scale_inv) in results.items():
            weight = weight_of(plan.modules[name])
            values, limits = stored.decode(data.to(weight.device), scale_inv.to(weight.device)), _limits(weight)
            weight.copy_(torch.where(weight.abs() == limits, weight, values.clamp(-limits, limits)))
    if stays_calibrated:
        note_calibrated_weights(model)
    return len(results)
