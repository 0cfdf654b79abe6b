"""Calibration: records the amaxes of a layer whose own GEMM did not."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..kernels.cast import ScaleAccess, measure, record, record_gradient_op
from ..kernels.enums import Role, Stat
from .autograd import run


class _MeasureGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, scales: ScaleAccess) -> Tensor:
        ctx.scales = scales
        return y.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        stats = measure(dy.detach().reshape(-1, dy.shape[-1]))
        stats = record_gradient_op(ctx.scales.amax_out, ctx.scales.rows, Role.GRAD_OUTPUT, stats)
        # The product with one keeps a compiler from dropping the record.
        return dy * stats[Stat.SCALE] if torch.compiler.is_dynamo_compiling() else dy, None


def observe(
    x: Tensor, weight: Tensor, y: Tensor, scales: ScaleAccess | None, grad_scales: ScaleAccess | None
) -> Tensor:
    """Returns y."""
    record(scales, Role.INPUT, measure(x.detach()))
    record(scales, Role.WEIGHT, measure(weight.detach()))
    return run(_MeasureGradient, True, y, grad_scales) if y.requires_grad else y
