"""What follows a norm in a diffusion transformer, `norm(x) * (1 + scale) + shift`, as the norm's weight and bias."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..formats import HIGH_PRECISION
from ..kernels.enums import MAX_NORM_GROUPS
from ..nn.tensors import is_plain
from .norm import NormParameters

MUL, ADD, TO = "mul", "add", "to"
Tail = tuple[tuple[str, Any], ...]  # each op on the norm's output, with its operand. None stands for the norm's input.


def with_tail(y: Any, x: Any, tail: Tail) -> Any:
    """As the model wrote it."""
    for op, operand in tail:
        operand = x if operand is None else operand
        y = y * operand if op == MUL else y + operand if op == ADD else y.to(operand)
    return y


def _is_per_sample(operand: Any, x: Tensor) -> bool:
    """Whether it is one row for all tokens, or one for each sample."""
    if not (isinstance(operand, Tensor) and is_plain(operand) and not operand.is_nested and operand.dim()):
        return False
    if operand.dtype not in HIGH_PRECISION or operand.device != x.device or operand.shape[-1] != x.shape[-1]:
        return False
    has_samples = operand.dim() == x.dim() > 2 and 0 < operand.shape[0] == x.shape[0] <= MAX_NORM_GROUPS
    return operand.dim() <= x.dim() and operand.numel() == (x.shape[0] if has_samples else 1) * x.shape[-1]


def folded(parameters: NormParameters, x: Tensor, dtype: Any, tail: Tail) -> NormParameters | None:
    """The parameters of one norm that does it all, in x's type. The norm itself would have given `dtype`."""
    weight, bias, kind = parameters
    if not all(
        [parameter is None or (is_plain(parameter) and parameter.device == x.device) for parameter in (weight, bias)]
    ):
        return None
    weight = weight.float() + 1 if kind.one_plus and weight is not None else weight
    for op, operand in tail:
        if op == TO:
            dtype = x.dtype if operand is None else operand.dtype if isinstance(operand, Tensor) else operand
            if dtype not in (x.dtype, torch.float32) or (isinstance(operand, Tensor) and operand.device != x.device):
                return None
        elif not _is_per_sample(operand, x):
            return None
        else:
            dtype, rows = torch.promote_types(dtype, operand.dtype), operand.reshape(-1, x.shape[-1]).squeeze(0)
            if op == MUL:
                weight, bias = rows if weight is None else weight * rows, None if bias is None else bias * rows
            else:
                bias = rows if bias is None else bias + rows
    if dtype != x.dtype or (weight is None and bias is not None):
        return None
    if bias is not None and weight.shape != bias.shape:
        weight, bias = torch.broadcast_tensors(weight, bias)
    weight, bias = (None if parameter is None else parameter.to(dtype) for parameter in (weight, bias))
    return weight, bias, kind._replace(one_plus=False)
