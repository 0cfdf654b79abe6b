"""Constants and shapes that the ops share. They mirror csrc/kernels/api.h.

An FP8 operand of a [rows, cols] matrix is [rows, cols padded with zeros to a multiple of 16].
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

# Producers: how a cast computes its matrix from its inputs.
ROWS = 0  # the inputs, stacked by rows
COLUMNS = 1  # the inputs, side by side
NORM = 2  # inputs: x, statistics, [weight], [bias]
ACTIVATION = 3  # input: the pre-activation, with gate and up side by side if gated
ACTIVATION_GRAD = 4  # inputs: pre-activation, output gradient, [the pre-activation's info], [the output's info]
MAX_PARTS = 4
MAX_OUTPUTS = 3  # of linear_forward
MAX_NORM_WIDTH = 8192

# Variants of NORM (flags), and of the activations (a kind, plus GATED).
HAS_WEIGHT, HAS_BIAS, ONE_PLUS_WEIGHT = 1, 2, 4
SILU, GELU, GELU_TANH, GATED = 0, 1, 2, 4

# What a cast should write: the matrix, its transpose, its column sums, the activation's transposed output.
WANT_ROW, WANT_COL, WANT_SUMS, WANT_HIDDEN = 1, 2, 4, 8

# Where a per-tensor scale comes from.
GUARDED, UNGUARDED, CURRENT, CURRENT_POW2 = 0, 1, 2, 3

# Granularities: how many values share a scale.
TENSOR, ROW, BLOCK_1X128, BLOCK_128X128, MX = 0, 1, 2, 3, 4
TILE, MX_BLOCK = 128, 32

# A per-tensor cast's info is float32 [scale_inv, scale, amax, status].
INFO_SCALE_INV, INFO_SCALE, INFO_AMAX, INFO_STATUS = 0, 1, 2, 3
SKIPPED, CLEAN, FIRST, OVERFLOW, UNDERFLOW, NONFINITE = 0, 1, 2, 3, 4, 5

# A table is float32 [layers, slots, SLOT_WIDTH]. TARGET is fp8_max / 2**margin at the last update: zero while
# the scale is unset, negative if the scale came from elsewhere. AMAX gathers the casts since then. PEAK is the
# maximum over a calibration. The four counters from CASTS on hold int32 bits.
SCALE, SCALE_INV, TARGET, AMAX, PEAK, CASTS, OVERFLOWS, UNDERFLOWS, NONFINITES = range(9)
SLOT_WIDTH = 9
INPUT, WEIGHT, OUTPUT = 0, 1, 2
GRAD_OUTPUT = 0
FORWARD_SLOTS, BACKWARD_SLOTS = 3, 2


def ceil_div(value: int, step: int) -> int:
    return (value + step - 1) // step


def round_up(value: int, step: int = 16) -> int:
    return ceil_div(value, step) * step


def produced_shape(inputs: Sequence[Tensor], producer: int, variant: int) -> tuple[int, int]:
    rows, cols = inputs[0].shape
    if producer == ROWS:
        return sum(part.shape[0] for part in inputs), cols
    if producer == COLUMNS:
        return rows, sum(part.shape[1] for part in inputs)
    return rows, cols // 2 if producer == ACTIVATION and variant & GATED else cols


def scale_shape(granularity: int, rows: int, cols: int) -> tuple[int, ...]:
    """The inverse scales of a [rows, cols] operand, laid out as cuBLASLt reads them."""
    if granularity == ROW:
        return (rows,)
    if granularity == BLOCK_1X128:
        return ceil_div(cols, TILE), rows
    if granularity == BLOCK_128X128:
        return ceil_div(rows, TILE), round_up(ceil_div(cols, TILE), 4)
    return (ceil_div(rows, TILE) * ceil_div(cols, TILE) * 512,)


def scale_dtype(granularity: int) -> torch.dtype:
    return torch.uint8 if granularity == MX else torch.float32


def nothing(like: Tensor) -> Tensor:
    """Stands for an output that was not asked for; an op cannot return None."""
    return like.new_empty(0, dtype=torch.float32)
