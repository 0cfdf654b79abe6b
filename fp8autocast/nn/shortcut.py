"""An eager training call that is just like the layer's last one skips the checks and choices, to save host time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..functional import direct
from ..functional.gradients import needs_of
from ..functional.stage import Stage
from ..state import local
from ..torch_private import apply_function


def signature(layer: Any, x: Tensor) -> tuple[Any, ...] | None:
    """All that those checks and choices depend on, or None for a call that must go the long way."""
    level, site, parameters = local.level, layer._fp8_site, layer._parameters
    if not level.plain_training or local.regions or local.replay is not None or not torch.is_grad_enabled():
        return None
    weight, bias = parameters.get("weight"), parameters.get("bias", False)
    if type(x) is not Tensor or "_fp8_origin" in x.__dict__ or type(weight) is not torch.nn.Parameter or bias is False:
        return None
    kind = "cuda" if x.is_cuda else "cpu"
    return (
        level.scheme, site.scheme, site.recompute, site.bank,
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        x.dtype, x.device, x.dim() and x.size(-1), x.requires_grad,
        weight.dtype, weight.device, weight.shape, weight.requires_grad,
        bias is None or (bias.dtype, bias.requires_grad),
    )  # fmt: skip


def remember(layer: Any, key: tuple[Any, ...], x: Tensor, stage: Stage, dtype: torch.dtype) -> None:
    site, weights, biases = layer._fp8_site, (layer.weight,), (layer.bias,)
    needs = needs_of(x, weights, biases)
    if isinstance(layer, torch.nn.Linear) and needs.wants() and direct.fits(stage, weights, biases, dtype):
        site.own.last_call = key, (stage, needs, dtype, None)


def repeat(layer: Any, x: Tensor, call: Any) -> Tensor:
    level, site, parameters = local.level, layer._fp8_site, layer._parameters
    block: Any = level.block
    block.saw_fp8 = True
    level.note_use(block, site.store, site.bank, site.own.layers)
    return apply_function(direct.Projection, call, x, parameters["weight"], parameters["bias"])[0]
