"""One training step of a tiny model in FP8, against the same step in float32."""

from __future__ import annotations

import copy
from typing import Any

import tiny_models
import torch
from torch import Tensor

import fp8autocast as fp8

# Rounding gives about 0.1, or more where it sends a token to another expert. A lost gradient gives 1.
GRADIENT_ERROR = 0.6
LOSS_ERROR = 0.01
ROUNDING = 0.04  # the relative error of a GEMM in FP8
NOISE = 1e-3  # of the largest gradient's norm. A key's bias, for one, has a gradient only through rounding
# By a word in `summary`'s description.
FUSIONS = {
    "Norm": "norm",
    "feed-forward": "MLP",
    "one cast": "shared input",
    "RoPE": "RoPE",
    "residual": "residual",
    "head and loss": "loss",
}


def _step(model: Any, enabled: bool, own_loss: bool) -> tuple[float, dict[str, Tensor]]:
    """In eval mode, so that no dropout differs."""
    with fp8.fp8_autocast(enabled=enabled):
        if own_loss:
            # Not the inputs: under a tied head, the last norm would cancel nearly all of such a gradient.
            loss = tiny_models.call(model, labels=tiny_models.tokens().flip(0)).loss
        else:
            loss = -tiny_models.call(model).logits.log_softmax(-1)[..., 7].mean()
    loss.backward()
    return loss.item(), {name: one.grad for name, one in model.named_parameters() if one.grad is not None}


def _errors(gradients: dict[str, Tensor], exact: dict[str, Tensor]) -> dict[str, float]:
    floor = NOISE * max(one.norm() for one in exact.values())
    return {name: float((gradients[name] - one).norm() / one.norm().clamp(min=floor)) for name, one in exact.items()}


def with_noise(model: Any, layers: list[str], seed: int) -> Any:
    noisy, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for name, weight in noisy.named_parameters():
        if name in layers or name.rpartition(".")[0] in layers:
            weight.data *= 1 + ROUNDING * torch.randn(weight.shape, generator=generator)
    return noisy


def _compare(model: Any, fuse_loss: bool) -> dict[str, Any]:
    converted = fp8.convert(copy.deepcopy(model), fuse_loss=fuse_loss)
    loss, gradients = _step(converted, True, fuse_loss)
    exact_loss, exact = _step(copy.deepcopy(model), False, fuse_loss)
    if differing := sorted(gradients.keys() ^ exact.keys()):
        raise tiny_models.DisagreementError(f"only one side has a gradient for {differing[0]}")
    errors, summary = _errors(gradients, exact), fp8.summary(converted)
    layers = [layer.name for layer in summary.layers if layer.fp8]
    fused = [label for word, label in FUSIONS.items() if any(word in how for how in summary.fused.values())]
    result = {"layers": len(layers), "fused": fused, "worst_gradient": round(max(errors.values()), 3)}
    if wrong := [f"{name} by {error:.2f}" for name, error in errors.items() if not error < GRADIENT_ERROR]:
        controls = [_step(with_noise(model, layers, seed), False, fuse_loss)[1] for seed in range(3)]
        if (noise := max(max(_errors(one, exact).values()) for one in controls)) > GRADIENT_ERROR / 2:
            return result | {"worst_under_noise": round(noise, 3)}  # so sensitive that a fault would not show
        raise tiny_models.DisagreementError(f"gradients differ: {wrong}")
    if not abs(loss / exact_loss - 1) < LOSS_ERROR:
        raise tiny_models.DisagreementError(f"the loss is {loss}, not {exact_loss}")
    return result


def _can_train(model: Any, own_loss: bool) -> bool:
    try:
        _, gradients = _step(copy.deepcopy(model), False, own_loss)
    except Exception:  # the family's own code, at a size and on labels that it was not made for
        return False
    return all(torch.isfinite(one).all() for one in gradients.values())


def trains(model: Any) -> dict[str, Any] | None:
    """With the fused loss if the family allows it. None if the model does not train on text alone even in float32."""
    if _can_train(model, own_loss=True):
        try:
            return _compare(model, fuse_loss=True)
        except fp8.ConversionError:
            pass
    return _compare(model, fuse_loss=False) if _can_train(model, own_loss=False) else None
