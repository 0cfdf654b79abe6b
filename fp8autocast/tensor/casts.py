"""What the cast ops do with a Float8Tensor: they take its bytes as they are, where those fit.

This happens in dispatch because a compiler traces backward before it knows that a gradient will arrive in FP8.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..formats import ENCODINGS
from ..kernels import cast
from ..kernels.enums import ProducerKind, Stat
from ..kernels.line_cast import cast_lines_op
from ..kernels.quantized import as_matrix
from .float8 import Float8Tensor, dense
from .table import implements
from .views import on_bytes


def padded(data: Tensor) -> Tensor:
    """An FP8 matrix as an operand: contiguous, with a multiple of 16 columns."""
    if extra := -data.shape[1] % 16:
        data = on_bytes(torch.constant_pad_nd, data, (0, extra))
    return data.contiguous()


def _usable(inputs: list[Tensor], producer: int, encoding: int) -> Float8Tensor | None:
    x = inputs[0]
    fits = len(inputs) == 1 and producer == ProducerKind.ROWS and isinstance(x, Float8Tensor) and x.axis is None
    return x if fits and isinstance(x, Float8Tensor) and x.fp8_data.dtype == ENCODINGS[encoding].dtype else None


@implements(cast_lines_op)
def _dequantized(op: Any, inputs: list[Tensor], *rest: Any) -> Any:
    return op([dense(tensor) for tensor in inputs], *rest)


@implements(cast.cast_op)
def _cast(op: Any, *args: Any) -> Any:
    call = cast.CastCall(*args)
    if (x := _usable(call.inputs, call.producer, call.encoding)) is None:
        return _dequantized(op, *args)
    # The amax is unknown, and the status of zero keeps it out of the history.
    unknown = torch.zeros_like(x.scale_inv)
    stats, data = torch.stack([x.scale_inv, x.scale_inv.reciprocal(), unknown, unknown]), padded(as_matrix(x.fp8_data))
    data_t = cast.transpose_op([data], x.shape[-1], None) if call.want_data_t else None
    sums = as_matrix(x.fp8_data).float().sum(0) * stats[Stat.SCALE_INV] if call.want_sums else None
    return data, data_t, stats, sums, None


@implements(cast.cast_fixed_op)
def _cast_fixed(op: Any, inputs: list[Tensor], producer: int, *rest: Any) -> Any:
    _variant, transposed, encoding, _stats, after = rest
    if (x := _usable(inputs, producer, encoding)) is None:
        return _dequantized(op, inputs, producer, *rest)
    return (
        cast.transpose_op([padded(as_matrix(x.fp8_data))], x.shape[-1], after)
        if transposed
        else padded(as_matrix(x.fp8_data))
    )
