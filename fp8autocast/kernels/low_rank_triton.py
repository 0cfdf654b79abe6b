"""low_rank.py's thin product. Its time is that of reading the FP8 matrix, so long sums are split among programs."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .enums import TILE, Granularity
from .quantized import ceil_div
from .triton_support import multiprocessors

ROWS, COLS = tl.constexpr(64), tl.constexpr(TILE)  # that a program loads at a time
MAX_RANK = 64  # that one program serves
PROGRAMS_PER_MULTIPROCESSOR = 8


@triton.jit(do_not_specialize=["steps"])
def fp8_thin_gemm(data, scale, mask, thin, out, rows, cols, rank, start, steps, factor, data_stride, scale_strides,
                  mask_strides, thin_strides, TRANSPOSED: tl.constexpr, RANK: tl.constexpr):  # fmt: skip
    """A program writes one tile of the result, for `steps` steps of the sum."""
    tile, part, ranks = tl.program_id(0), tl.program_id(1), tl.program_id(2) * RANK + tl.arange(0, RANK)
    total = tl.zeros((COLS if TRANSPOSED else ROWS, RANK), tl.float32)
    for step in range(part * steps, part * steps + steps):
        top, left = (step if TRANSPOSED else tile) * ROWS, (tile if TRANSPOSED else step) * COLS
        row, col = (top + tl.arange(0, ROWS)).to(tl.int64), (left + tl.arange(0, COLS)).to(tl.int64)
        inside = (row < rows)[:, None] & (col < cols)[None, :]
        values = tl.load(data + row[:, None] * data_stride + start + col[None, :], inside, 0.0).to(tl.bfloat16)
        if mask is not None:
            kept = tl.load(mask + row[:, None] * mask_strides[0] + col[None, :] * mask_strides[1], inside, 0)
            values *= kept.to(tl.bfloat16)
        at = row * scale_strides[0] + (start + left) // COLS * scale_strides[1]
        scales = tl.load(scale + at, (row < rows) & (left < cols), 0.0)[:, None]
        summed, count = (row, rows) if TRANSPOSED else (col, cols)
        at_thin = thin + summed[:, None] * thin_strides[0] + ranks[None, :] * thin_strides[1]
        other = tl.load(at_thin, (summed < count)[:, None] & (ranks < rank)[None, :], 0.0)
        if TRANSPOSED:
            total = tl.dot(values.T, (other.to(tl.float32) * scales).to(tl.bfloat16), total)
        else:
            total += tl.dot(values, other.to(tl.bfloat16)) * scales
    lines, count = tile * total.shape[0] + tl.arange(0, total.shape[0]), cols if TRANSPOSED else rows
    at_out = out + (part.to(tl.int64) * count + lines)[:, None] * rank + ranks[None, :]
    tl.store(at_out, total * factor, (lines < count)[:, None] & (ranks < rank)[None, :])


def launch(call: Any) -> Tensor:
    """`call` is a ThinProduct. With block scales, its columns begin at a whole block."""
    data, thin, mask, (count, rank) = call.data.contiguous(), call.thin, call.mask, call.result_shape()
    rows, cols = data.shape[0], call.stop - call.start
    if not (rows and cols and rank):
        return data.new_zeros(count, rank, dtype=call.dtype)
    down, across = ceil_div(rows, ROWS.value), ceil_div(cols, COLS.value)
    tiles, all_steps = (across, down) if call.transposed else (down, across)
    steps = ceil_div(all_steps, ceil_div(PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(data.device), tiles))
    parts, width = ceil_div(all_steps, steps), min(max(1 << (rank - 1).bit_length(), 16), MAX_RANK)
    out = data.new_empty(parts * count, rank, dtype=call.dtype if parts == 1 else torch.float32)
    scale_strides = int(call.granularity != Granularity.TENSOR), rows * (call.granularity == Granularity.BLOCK_1X128)
    with torch.cuda.device(data.device.index):
        fp8_thin_gemm[tiles, parts, ceil_div(rank, width)](
            data, call.scale, mask, thin, out, rows, cols, rank, call.start, steps, call.factor, data.stride(0),
            scale_strides, (0, 0) if mask is None else mask.stride(), thin.stride(), call.transposed, width,
            num_warps=4, num_stages=3,
        )  # fmt: skip
    return out if parts == 1 else out.view(parts, count, rank).sum(0).to(call.dtype)
