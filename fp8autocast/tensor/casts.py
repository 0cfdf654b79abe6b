"""What this package's cast ops do with a matrix that is in FP8 already: they hand it over as it is.

A layer therefore runs the same three products whether its input, weight or gradient arrives in FP8 or not.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats import ENCODINGS
from ..kernels import layout as L
from ..kernels import ops
from .float8 import Float8Tensor, dense
from .table import implements
from .views import on_bytes

PER_TENSOR_CASTS = ops.cast_tensor, ops.cast_and_record, ops.cast_gradient, ops.cast_fixed


def padded(data: Tensor) -> Tensor:
    """An FP8 matrix as an operand: contiguous, with a multiple of 16 columns."""
    if extra := -data.shape[1] % 16:
        data = on_bytes(torch.constant_pad_nd, data, (0, extra))
    return data.contiguous()


def can_hand_over(data: Tensor, args: Sequence[Any]) -> bool:
    inputs, producer, _, _, encoding, *_ = args
    return len(inputs) == 1 and producer == L.ROWS and data.dtype == ENCODINGS[encoding].dtype


def hand_over(op: Any, data: Tensor, info: Tensor, args: Sequence[Any]) -> tuple[Tensor, ...]:
    """The results of one of PER_TENSOR_CASTS for `args`, whose matrix is `data` with the scale in `info`."""
    wants, row = args[3], padded(data)
    after = args[-1] if op is ops.cast_fixed else None
    col = ops.transpose(row, data.shape[1], after) if wants & L.WANT_COL else L.nothing(info)
    if op is ops.cast_fixed:
        return row, col
    if op is ops.cast_and_record:
        ops.record(args[-3], [args[-2]], [args[-1]], [info])
    elif op is ops.cast_gradient:
        info = ops.record_gradient(*args[-3:], info)
    sums = data.float().sum(0) * info[L.INFO_SCALE_INV] if wants & L.WANT_SUMS else L.nothing(info)
    return row, col, info, sums, L.nothing(info)


@implements(*PER_TENSOR_CASTS, ops.cast_lines)
def _cast(op: Any, *args: Any) -> Any:
    x = args[0][0]
    if op is not ops.cast_lines and isinstance(x, Float8Tensor) and x.axis is None and can_hand_over(x.fp8_data, args):
        # The amax is unknown, and the status of zero keeps it out of the history.
        unknown = torch.zeros_like(x.scale_inv)
        return hand_over(op, x.fp8_data, torch.stack([x.scale_inv, x.scale_inv.reciprocal(), unknown, unknown]), args)
    return op([dense(one) for one in args[0]], *args[1:])
