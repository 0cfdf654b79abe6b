"""Carries FP8 matrices and their scales through a link that only regroups their rows, as stacking and splitting do.

transformers' conversions know nothing of scales. So they run once on a narrow stand-in whose values name their rows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ..formats import E4M3
from ..kernels.enums import TILE
from ..kernels.stored import scales_by_row
from ..tensor.encoding import BLOCKWISE, STATIC, Encoded, scheme_of
from .links import Link, Tensors

_COLUMNS = 4  # enough to show that they keep their order


def _upright(tensors: Tensors, transposed: Collection[str]) -> Tensors:
    return {name: tensor.mT if name in transposed else tensor for name, tensor in tensors.items()}


def trace_rows(link: Link, transposed_sources: Collection[str], transposed_targets: Collection[str]) -> Tensors | None:
    """For each row of each target, its number among all the sources' rows. None if the link does more than regroup."""
    if any(tensor.dim() < 2 + (name in transposed_targets) for name, tensor in (link.sources | link.targets).items()):
        return None
    sources, targets = _upright(link.sources, transposed_sources), _upright(link.targets, transposed_targets)
    if len({tensor.shape[-1] for tensor in (*sources.values(), *targets.values())}) > 1:
        return None
    sizes = [math.prod(tensor.shape[:-1]) for tensor in sources.values()]
    values = torch.arange(sum(sizes) * _COLUMNS, dtype=torch.int32, device="cpu").view(-1, _COLUMNS).split(sizes)
    stand_ins = {
        name: part.view(*tensor.shape[:-1], -1) for (name, tensor), part in zip(sources.items(), values, strict=True)
    }
    try:
        results = _upright(link.convert(_upright(stand_ins, transposed_sources)), transposed_targets)
    except Exception:  # an operation that depends on the columns
        return None
    rows = {name: tensor[..., 0] // _COLUMNS for name, tensor in results.items()}
    for name, tensor in targets.items():
        expected = rows[name][..., None] * _COLUMNS + torch.arange(_COLUMNS, dtype=torch.int32, device="cpu")
        if rows[name].shape != tensor.shape[:-1] or not torch.equal(results[name], expected):
            return None
    return rows


def keeps_blocks(shapes: Sequence[Sequence[int]], rows: Tensors) -> bool:
    """Whether each block of 128 rows comes from one block of the sources, which have these shapes of [..., out, in]."""
    heights = [shape[-2] for shape in shapes for _ in range(math.prod(shape[:-2]))]
    starts = itertools.accumulate(heights, initial=0)
    blocks = torch.cat(
        [start + torch.arange(height, device="cpu") // TILE for start, height in zip(starts, heights, strict=False)]
    )
    taken = [blocks[indices][..., None] for indices in rows.values()]
    return all(torch.equal(scale, scales_by_row(scale, scale[..., ::TILE, :])) for scale in taken)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0].flatten(0, -2) if len(parts) == 1 else torch.cat([part.flatten(0, -2) for part in parts])


class Rows:
    """The rows of FP8 matrices of one scheme, each with its scales."""

    def __init__(self, parts: Sequence[Encoded]) -> None:
        self._scheme, self._only = scheme_of(parts[0]), parts[0] if len(parts) == 1 else None
        self._data = _joined([part.weight.view(torch.uint8) for part in parts])
        self._scales = _joined([scales_by_row(weight, scale) for weight, scale, _ in parts])

    def take(self, rows: Tensor) -> Encoded:
        """No value is rounded again. Static matrices that are joined become row-wise, since their scales differ."""
        rows = rows.to(self._data.device)
        data = self._data[rows].view(E4M3.dtype)
        if self._scheme == STATIC and self._only is not None and rows.dim() == 1:
            return Encoded(data, *(tensor.clone() for tensor in self._only[1:]))  # type: ignore[union-attr]
        return Encoded(data, self._scales[rows[..., ::TILE] if self._scheme == BLOCKWISE else rows], None)
