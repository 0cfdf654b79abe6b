"""A quantised matrix, and the product of two on any device."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..torch_private import run_while_tracing
from . import extension, ops
from . import layout as L


class Operand(NamedTuple):
    data: Tensor  # FP8 [rows, padded columns]
    scale: Tensor  # inverse scales in the granularity's layout; for TENSOR only the first element counts
    granularity: int


def row_range(operand: Operand, start: int, stop: int) -> Operand:
    """Rows start:stop. With block scales, both must be multiples of 128."""
    data, scale, granularity = operand
    if granularity == L.ROW:
        scale = scale[start:stop]
    elif granularity == L.BLOCK_128X128:
        scale = scale[start // L.TILE : stop // L.TILE]
    elif granularity == L.BLOCK_1X128:
        scale = scale[:, start:stop]
    elif granularity == L.MX:
        scale = scale.view(data.shape[0] // L.TILE, -1)[start // L.TILE : stop // L.TILE].flatten()
    return Operand(data[start:stop], scale, granularity)


@run_while_tracing
def _cublas_has(granularity: int, device: torch.device) -> bool:
    if extension.backend(device).name != extension.CUDA:
        return False
    major, _ = torch.cuda.get_device_capability(device)
    return major >= 10 if granularity == L.MX else major == 9


def _pad_rows(operand: Operand, extra: int) -> Operand:
    data, scale, granularity = operand
    if granularity in (L.ROW, L.BLOCK_1X128):
        scale = F.pad(scale, (0, extra), value=1.0)
    return Operand(F.pad(data.view(torch.uint8), (0, 0, 0, extra)).view(data.dtype), scale, granularity)


def _per_row(operand: Operand) -> Operand:
    if operand.granularity != L.TENSOR:
        return operand
    return Operand(operand.data, operand.scale.flatten()[:1].repeat(operand.data.shape[0]), L.ROW)


def multiply(
    a: Operand, b: Operand, dtype: torch.dtype, fast_accum: bool = False, bias: Tensor | None = None
) -> Tensor:
    """`a @ b.T + bias`, padded and cut back where the hardware needs it."""
    m, n = a.data.shape[0], b.data.shape[0]
    if a.granularity == L.ROW or b.granularity == L.ROW:
        a, b = _per_row(a), _per_row(b)
    in_blocks = a.granularity > L.ROW
    ragged = n % 16 != 0 or (in_blocks and m % 16 != 0)
    if ragged:
        a, b = _pad_rows(a, -m % 16) if in_blocks else a, _pad_rows(b, -n % 16)
    inside = None
    if bias is not None and not ragged and not in_blocks and dtype != torch.float32:
        inside, bias = bias.to(dtype), None
    native = a.granularity == L.TENSOR or _cublas_has(a.granularity, a.data.device)
    out = (ops.product if native else ops.portable_product)(*a, *b, inside, dtype, fast_accum and not in_blocks)
    if ragged:
        out = out[:m, :n].clone(memory_format=torch.contiguous_format)
    # Not in place: Dynamo 2.11 gives zero gradients to an autograd function whose output aliases an intermediate.
    return out if bias is None else out + bias.to(dtype)
