"""A layer's forward when its input or weight is a tensor subclass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..errors import InputError
from ..functional.gradients import needs_of, run
from ..functional.linear import _Projection, observe
from ..functional.stage import is_delayed
from ..state import local
from ..tensor import Float8Tensor
from ..tensor.weights import GatheredWeight, ShardedWeight
from ..torch_private import has_pre_hooks, run_while_tracing
from . import linear
from .origin import norm_source


@run_while_tracing  # Dynamo's own hasattr is wrong for a subclass's instance, and in torch 2.11 refuses its type
def _has(kind: type, name: str) -> bool:
    return hasattr(kind, name)


def is_plain(tensor: Tensor) -> bool:
    """A collective's pending result counts, since it waits for itself in the first op that reads it."""
    kind = type(tensor)
    if kind is Tensor or kind is torch.nn.Parameter:
        return True
    return not _has(kind, "__tensor_flatten__") or _has(kind, "trigger_wait")


def _is_distributed(tensor: Tensor) -> bool:
    return not is_plain(tensor) and _has(type(tensor), "redistribute")


def forward_on_rank(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The layer's product of this rank's tensors. The casts hand over whichever of them are in FP8 already."""
    for tensor in (x, weight):
        if not is_plain(tensor) and not isinstance(tensor, (Float8Tensor, GatheredWeight, ShardedWeight)):
            raise InputError(
                f"An FP8 layer cannot multiply a {type(tensor).__name__}; pass a plain tensor, or skip it."
            )
    level, dtype, matrix = local.level, linear.output_dtype(x, weight), linear.as_matrix(x)
    # is_first_microbatch's buffers hold a whole weight, which is what sharding is there to avoid.
    stage = linear.stage_of((layer,), x.device, may_keep=False)
    if isinstance(weight, GatheredWeight) and weight.in_fp8:
        stage = stage._replace(recompute=weight.recompute)
    if not level.enabled:
        return observe(matrix, weight, F.linear(x, weight, bias), stage)
    norm = norm_source(x) if is_plain(x) and stage.scheme.symmetric and not has_pre_hooks(layer) else None
    # Not `project`, whose shortcut hides the casts inside one op, where a subclass cannot take them over.
    needs = needs_of(matrix, (weight,), (bias,))
    (y,) = run(_Projection, needs.wants() != 0, stage, needs, dtype, norm, matrix, weight, bias)
    y = linear.shaped_like(y, x)
    return observe(matrix, weight, y, stage) if level.calibrating and not is_delayed(stage.scheme) else y


def forward(layer: Any, x: Tensor, weight: Tensor) -> Tensor:
    if _is_distributed(x) or _is_distributed(weight):
        from . import sharded  # imports DTensor

        return sharded.forward(layer, x, weight)
    return forward_on_rank(layer, x, weight, layer.bias)
