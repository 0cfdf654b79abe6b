"""A frozen layer's tensors, as the compressed-tensors layout stores them, and the cast of its input."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import E4M3, encode, inverse_for, scale_for
from ..functional.quantize import Source
from ..kernels import layout as L
from ..kernels import ops
from ..kernels.operand import Operand, multiply

STATIC, ROWWISE = SCHEMES = "static", "rowwise"
FEW_TOKENS = 64
# The eight largest E4M3 numbers. On any of them a row's amax stays exact, while its other values round differently.
# They span an octave, and smaller ones would repeat the same roundings.
ROW_TARGETS = 448.0, 416.0, 384.0, 352.0, 320.0, 288.0, 256.0, 240.0
VALUES_AT_ONCE = 1 << 22


class Encoded(NamedTuple):
    """Scales are float32, and multiply to dequantise."""

    weight: Tensor  # E4M3 [out, in]
    weight_scale: Tensor  # static: [1]; row-wise: [out, 1]
    input_scale: Tensor | None  # static: [1]


def tensor_scale(amax: float, device: torch.device) -> Tensor:
    return scale_for(torch.tensor([amax], dtype=torch.float32, device=device), E4M3.max)


def stored_scale(amax: float, device: torch.device) -> Tensor:
    return tensor_scale(amax, device).reciprocal()


def _best_scales(rows: Tensor) -> Tensor:
    amax, scales, errors = rows.abs().amax(1, keepdim=True), [], []
    for target in ROW_TARGETS:
        scales.append(scale_for(amax, target))
        scaled = rows * scales[-1]
        # In units of the row's amax, so that no square overflows or vanishes.
        errors.append(scaled.to(E4M3.dtype).float().sub_(scaled).square_().sum(1) / target**2)
    return torch.cat(scales, 1).gather(1, torch.stack(errors, 1).argmin(1, keepdim=True))


def row_scales(weight: Tensor) -> Tensor:
    """[out, 1]: for each row, the one of ROW_TARGETS' scales that rounds it with the least squared error."""
    chunks = weight.detach().split(max(1, VALUES_AT_ONCE // weight.shape[1]))
    return torch.cat([_best_scales(chunk.float()) for chunk in chunks])


def encode_weight(weight: Tensor, scale: Tensor, input_scale: Tensor | None) -> Encoded:
    """In plain torch, so that any device can export."""
    return Encoded(encode(weight.detach().contiguous().float(), scale, E4M3), scale.reciprocal(), input_scale)


def weight_operand(weight: Tensor, weight_scale: Tensor) -> Operand:
    return Operand(weight, weight_scale.flatten(), L.ROW if weight_scale.dim() == 2 else L.TENSOR)


def info_for(input_scale: Tensor | None) -> Tensor | None:
    """A static scale in the form that the cast reads."""
    if input_scale is None:
        return None
    return torch.cat([input_scale, input_scale.reciprocal(), input_scale.new_zeros(2)])


def cast(source: Source, info: Tensor | None) -> Operand:
    """One launch: with the static scale in `info`, or with a scale for each row."""
    if info is not None:
        return Operand(ops.cast_fixed(*source, L.WANT_ROW, E4M3.code, info, None)[0], info, L.TENSOR)
    data, scale, *_ = ops.cast_lines(*source, L.WANT_ROW, E4M3.code, L.ROW, False, None)
    return Operand(data, scale, L.ROW)


def forward_product(x: Operand, weight: Operand, dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    if not (torch.compiler.is_dynamo_compiling() and x.granularity == L.ROW and x.data.shape[0] <= FEW_TOKENS):
        return multiply(x, weight, dtype, True, bias)
    # cuBLASLt has narrow tiles only for per-tensor scales, and Inductor folds the row scales into what follows.
    one = x.scale.new_ones(1)
    y = multiply(Operand(x.data, one, L.TENSOR), Operand(weight.data, one, L.TENSOR), torch.float32, True)
    y = y * weight.scale * x.scale[:, None]
    return (y if bias is None else y + bias).to(dtype)


def traced_cast(x: Tensor, info: Tensor | None) -> Operand:
    """The same in plain torch, which Inductor folds into the kernel that makes x: no launch and no pass at all."""
    values = x.float()
    if info is not None:
        # Inductor simplifies away the arithmetic by which `encode` turns an infinity into NaN.
        values = torch.where(values.isinf(), torch.nan, values)
        return Operand(encode(values, info[L.INFO_SCALE], E4M3), info, L.TENSOR)
    amax = values.abs().amax(1)
    scale = scale_for(amax, E4M3.max)
    return Operand(encode(values, scale[:, None], E4M3), inverse_for(amax, scale), L.ROW)
