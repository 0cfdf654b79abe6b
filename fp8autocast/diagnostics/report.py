"""`health`, and the report that it returns."""

from __future__ import annotations

import os
import textwrap
from typing import Any

from torch import nn

from ..errors import FP8Error, MetaError, StateError
from ..files import PathLike, writing
from ..hardware import is_capturing
from ..saving import meta_of
from ..scaling.archive import read_archive
from ..scaling.meta import COUNTERS
from ..text import table
from . import advice
from .page import page
from .records import Record, records_of, repair_rate, totals, worst_first

SHOWN_ROWS, _LINE = 15, 110
_FIGURES = "amax", "scale", *COUNTERS


class ReportError(FP8Error, ValueError):
    """A report cannot be shown or written as asked."""


def write_text(path: PathLike, text: str) -> None:
    if not isinstance(path, (str, os.PathLike)):
        raise ReportError(f"path={path!r} is not valid; pass a file name.")
    with writing(path, ReportError) as file:
        file.write(text.encode())


class Health:
    """The counters and amax histories at one moment. Print it, or use its methods."""

    def __init__(self, records: list[Record]) -> None:
        self._records = records

    def rows(self) -> list[dict[str, Any]]:
        """A dict for each layer and tensor, in the model's order. `amax` is the newest; counters never reset."""
        return [
            {"layer": record.layer, "tensor": record.tensor} | {name: getattr(record, name) for name in _FIGURES}
            for record in self._records
        ]

    def scalars(self, prefix: str = "fp8", *, per_layer: bool = False) -> dict[str, float]:
        """Flat numbers for a logger: totals, totals by tensor, and with `per_layer` every figure of `rows`."""
        flat: dict[str, float] = {**totals(self._records), "repair_rate": repair_rate(self._records)}
        for tensor in dict.fromkeys(record.tensor for record in self._records):
            group = [record for record in self._records if record.tensor == tensor]
            figures = {**totals(group), "repair_rate": repair_rate(group), "amax": max(record.amax for record in group)}
            flat |= {f"{tensor}/{name}": value for name, value in figures.items()}
        for record in self._records if per_layer else ():
            flat |= {f"layers/{record.name}/{record.tensor}/{name}": getattr(record, name) for name in _FIGURES}
        return {f"{prefix}/{name}" if prefix else name: float(value) for name, value in flat.items()}

    def text(self, top: int | None = SHOWN_ROWS) -> str:
        """The table of the `top` worst tensors (None for all), and advice."""
        if top is not None and (not isinstance(top, int) or isinstance(top, bool) or top < 0):
            raise ReportError(f"top={top!r} is not valid; pass a number of rows, or None for all.")
        shown = worst_first(self._records)[:top]
        parts = [advice.headline(self._records)]
        if shown:
            rest = len(self._records) - len(shown)
            more = f"\n({advice.counted(rest, 'more tensor')}, none worse)" if rest else ""
            parts.append(table(advice.HEADER, map(advice.cells, shown), right=range(2, len(advice.HEADER))) + more)
        wrapper = textwrap.TextWrapper(_LINE, "- ", "  ", break_long_words=False, break_on_hyphens=False)
        parts.append(
            "\n".join(wrapper.fill(f"{finding.fact} {finding.remedy}") for finding in advice.findings(self._records))
        )
        return "\n\n".join(filter(None, parts))

    def save_html(self, path: PathLike) -> None:
        """Writes one page that needs no other file, no network and no script."""
        write_text(path, page(self._records))

    def __repr__(self) -> str:
        return self.text()


def health(model: nn.Module | PathLike) -> Health:
    """What the guard has met in a converted model, or in a file from `save_meta`. Waits for the device."""
    if isinstance(model, (str, os.PathLike)):
        if not (contents := read_archive(model)):
            raise MetaError(f"{model} holds no layer; pass a file that save_meta wrote.")
        return Health(records_of(contents))
    if is_capturing():
        raise StateError("health() reads the device, which a CUDA graph cannot capture; call it between replays.")
    return Health(records_of(meta_of(model)))
