"""`total += sparse @ dense`, where the sparse matrix has `values` at `rows` and `cols`.

Entries of one row must be neighbours. They are summed in float32 and rounded once, which torch's `index_add_` does not
do for a 16-bit total. An entry outside the matrix adds nothing.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .library import define, in_place


def _add_sparse_gemm(total: Tensor, rows: Tensor, cols: Tensor, values: Tensor, dense: Tensor) -> None:
    to, read = rows.clamp(0, len(total) - 1), cols.clamp(0, len(dense) - 1)
    terms = (dense[read].float() * values[:, None]).where(((to == rows) & (read == cols))[:, None], 0)
    # Sums for the touched rows only, since a float32 copy of the total could be gigabytes.
    same_row = torch.searchsorted(to.sort().values, to)
    sums = torch.zeros_like(terms).index_add_(0, same_row, terms)
    total[to] = (total[to] + sums[same_row]).to(total.dtype)


add_sparse_gemm_op = define(
    "add_sparse_gemm(Tensor(a!) total, Tensor rows, Tensor cols, Tensor values, Tensor dense) -> ()",
    _add_sparse_gemm,
    in_place,
)
