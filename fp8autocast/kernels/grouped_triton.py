"""grouped.py's product on Hopper: persistent programs that look up each tile's expert on the device."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .enums import TILE, Granularity, Stacking
from .triton_support import multiprocessors

# The tensor cores' own accumulator has about 14 bits, and drops the rest. Without `fast_accum`, a longer sum is
# computed in parts of so many terms, which are added in float32 and kept in the result.
TERMS_AT_ONCE = 4096
STEP = tl.constexpr(TILE)  # a tile's height, and the terms that are loaded at a time
NEIGHBOURS = tl.constexpr(8)  # rows of tiles that run together, and so share their loads of b


@triton.jit
def _place(tile, down, across):
    band = tile // (NEIGHBOURS * across)
    height = tl.minimum(down - band * NEIGHBOURS, NEIGHBOURS)
    within = tile - band * NEIGHBOURS * across
    return band * NEIGHBOURS + within % height, within // height


@triton.jit
def _scales(scale, layout, first, count: tl.constexpr, limit, step):
    """The inverse scales of `count` rows. See `_layout`."""
    rows = tl.minimum(first + tl.arange(0, count), limit - 1)
    return tl.load(scale + rows // layout[0] * layout[1] + step * layout[2])


@triton.jit
def _halves(x):
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _store(out, x, matrix, row, col, m, n, adds):
    rows, cols = row + tl.arange(0, x.shape[0]), col + tl.arange(0, x.shape[1])
    at = out + (matrix.to(tl.int64) * m + rows)[:, None] * n + cols[None, :]
    inside = (rows < m)[:, None] & (cols < n)[None, :]
    if adds:
        x += tl.load(at, inside).to(tl.float32)
    tl.store(at, x, inside)


@triton.jit
def _sum(a, b, a_scale, b_scale, a_layout, b_layout, a_row, b_row, b_step, m, b_rows, first, end,
         WIDTH: tl.constexpr, SCALING: tl.constexpr):  # fmt: skip
    total = tl.zeros((STEP, WIDTH), tl.float32)
    for step in range(first, end):
        left, right = a.load([a_row, step * STEP]), b.load([b_row, b_step + step * STEP])
        if SCALING == "blocks":
            by_row = _scales(a_scale, a_layout, a_row, STEP, m, step)
            by_col = _scales(b_scale, b_layout, b_row, WIDTH, b_rows, b_step // STEP + step)
            total += tl.dot(left, right.T) * by_row[:, None] * by_col[None, :]
        else:
            total = tl.dot(left, right.T, total)
    if SCALING == "rows":
        total *= _scales(a_scale, a_layout, a_row, STEP, m, 0)[:, None]
        total *= _scales(b_scale, b_layout, b_row, WIDTH, b_rows, 0)[None, :]
    elif SCALING != "blocks":
        # One factor after the other, since their product may underflow.
        total *= tl.load(a_scale) if SCALING == "tensors" else _scales(a_scale, a_layout, a_row, STEP, m, 0)[:, None]
        total *= tl.load(b_scale)
    return total


@triton.jit
def _write(out, total, matrix, row, col, m, n, adds):
    """In quarters, which leaves shared memory to the loads."""
    halves, quarter = _halves(total), total.shape[1] // 4
    for i in tl.static_range(2):
        left, right = _halves(halves[i])
        _store(out, left, matrix, row, col + 2 * i * quarter, m, n, adds)
        _store(out, right, matrix, row, col + (2 * i + 1) * quarter, m, n, adds)


@triton.jit(do_not_specialize=["count", "b_rows"])
def fp8_grouped_gemm(a, b, out, a_scale, b_scale, a_layout, b_layout, experts, starts, count, m, n, k, b_rows,
                     STACKING: tl.constexpr, WIDTH: tl.constexpr, SCALING: tl.constexpr, PART: tl.constexpr,
                     PROGRAMS: tl.constexpr, FLAT: tl.constexpr):  # fmt: skip
    """STACKING is a Stacking. PART is the steps in one part of a sum, or zero for all."""
    across, down = tl.cdiv(n, WIDTH), tl.cdiv(m, STEP)
    used = down if STACKING == 2 else tl.load(starts + count)
    tiles = used * across * (count if STACKING == 2 else 1)
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=FLAT):
        if STACKING == 2:
            matrix = tile // (down * across)
            row, col = _place(tile % (down * across), down, across)
            first, end, b_row, b_step = tl.load(starts + matrix), tl.load(starts + matrix + 1), col * WIDTH, 0
        else:
            row, col = _place(tile, used, across)
            matrix, first, end, expert = tile * 0, 0, tl.cdiv(k, STEP), tl.load(experts + row)
            # Past an expert's end lie its neighbour's values, which meet zeros in a or are not stored.
            b_row, b_step = col * WIDTH + (expert * n if STACKING == 0 else 0), expert * k if STACKING == 1 else 0
        if PART == 0:
            total = _sum(a, b, a_scale, b_scale, a_layout, b_layout, row * STEP, b_row, b_step, m, b_rows, first, end,
                         WIDTH, SCALING)  # fmt: skip
            _write(out, total, matrix, row * STEP, col * WIDTH, m, n, False)
        else:
            for part in range(first, tl.maximum(end, first + 1), PART):
                total = _sum(a, b, a_scale, b_scale, a_layout, b_layout, row * STEP, b_row, b_step, m, b_rows, part,
                             tl.minimum(part + PART, end), WIDTH, SCALING)  # fmt: skip
                if part > first:
                    tl.debug_barrier()  # the part before has been stored
                _write(out, total, matrix, row * STEP, col * WIDTH, m, n, part > first)
    if STACKING != 2:
        for tile in range(used * across + tl.program_id(0), down * across, PROGRAMS):
            zeros = tl.zeros((STEP, WIDTH), tl.float32)
            _write(out, zeros, tile * 0, tile // across * STEP, tile % across * WIDTH, m, n, False)


def _layout(data: Tensor, scale: Tensor, granularity: int) -> tuple[int, int, int]:
    """The rows that share a scale, and the distance to the next rows' scale and to the next step's."""
    if granularity == Granularity.BLOCK_128X128:
        return TILE, scale.shape[1], 1
    return 1, int(granularity != Granularity.TENSOR), len(data) if granularity == Granularity.BLOCK_1X128 else 0


def launch(call: Any) -> Tensor:
    """`call` is a GroupedProduct."""
    a, b, shape = call.a.contiguous(), call.b.contiguous(), call.result_shape()
    if not (a.numel() and b.numel()):
        return a.new_zeros(shape, dtype=call.dtype)
    out, (m, n), k = a.new_empty(shape, dtype=call.dtype), shape[-2:], a.shape[1]
    scaling = "blocks"
    if call.b_granularity == Granularity.TENSOR:
        scaling = "tensors" if call.a_granularity == Granularity.TENSOR else "rows of a"
    elif call.b_granularity == Granularity.ROW:
        scaling = "rows"
    in_parts = not call.fast_accum and k > TERMS_AT_ONCE and scaling != "blocks"
    width, programs = 128 if scaling == "blocks" or n <= 128 else 256, multiprocessors(a.device)
    # Where each tile is one loop of a known length, the next tile's loads can start during this one's stores.
    flat = not in_parts and call.stacking != Stacking.SUMMED_ROWS and scaling != "blocks"
    with torch.cuda.device(a.device):
        fp8_grouped_gemm[programs,](
            TensorDescriptor.from_tensor(a, [TILE, TILE]), TensorDescriptor.from_tensor(b, [width, TILE]), out,
            call.a_scale, call.b_scale, _layout(*call[:3]), _layout(*call[3:6]), call.experts, call.starts,
            len(call.starts) - 1, m, n, k, len(b), call.stacking, width, scaling, in_parts * TERMS_AT_ONCE // TILE,
            programs, flat, num_warps=8, num_stages=4,
        )  # fmt: skip
    return out
