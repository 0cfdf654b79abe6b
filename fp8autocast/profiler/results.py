"""What the profiler found, as text and as JSON."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from ..files import PathLike
from ..text import printable, table
from .breakdown import CATEGORIES
from .tracing import write_file

Row = dict[str, Any]
SHOWN_KERNELS, _NAME_WIDTH = 15, 64
_TITLES = dict(zip(CATEGORIES, ("GEMM", "FP8 overhead", "other"), strict=True))


def _ratio(value: float, base: float | None) -> str:
    return f"{value / base:.2f}x" if base else ""


def _rate(kernel: Row) -> str:
    for key, unit in (("tflop_s", "TFLOP/s"), ("gb_s", "GB/s")):
        if value := kernel[key]:
            return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
    return ""


def kernel_table(kernels: list[Row], top: int) -> str:
    rows = [
        (
            f"{kernel['us']:,.1f}",
            f"{kernel['calls']:g}",
            _rate(kernel),
            _TITLES[kernel["category"]],
            kernel["name"][:_NAME_WIDTH],
            kernel["work"],
        )
        for kernel in kernels[:top]
    ]
    if rest := kernels[top:]:
        us, calls = (sum(kernel[key] for kernel in rest) for key in ("us", "calls"))
        rows.append((f"{us:,.1f}", f"{calls:g}", "", "", f"({len(rest)} more)", ""))
    return table(("us", "calls", "achieved", "category", "kernel", "work"), rows, right=(0, 1, 2))


def _category_table(measured: dict[str, Row]) -> str:
    totals = {
        name: row["categories_ms"] | {"all": sum(row["categories_ms"].values())} for name, row in measured.items()
    }
    base = totals.get("bf16", {})

    def cell(times: Row, category: str) -> str:
        # bf16 has no overhead of its own, so overhead is set against its whole time.
        ratio = _ratio(times[category], base.get("all" if category == "fp8_overhead" else category))
        return f"{times[category]:.3f}" + (f" ({ratio})" if ratio and times is not base else "")

    rows = [(name, *(cell(times, category) for category in times)) for name, times in totals.items()]
    return table(("kernel ms" + " (against bf16)" * bool(base), *_TITLES.values(), "all"), rows, right=range(1, 5))


def _step_table(measured: dict[str, Row]) -> str:
    base = measured.get("bf16", {})

    def cells(row: Row) -> tuple[str, ...]:
        speedup = _ratio(base["ms"], row["ms"]) if base else ""
        time = f"{row['ms']:.3f}", speedup, f"{row['spread']:.1%}", f"{row['host_ms']:.3f}"
        if "peak_mb" not in row:
            return *time, "", "", ""
        return *time, f"{row['peak_mb']:,.1f}", _ratio(row["peak_mb"], base.get("peak_mb")), f"{row['kept_mb']:,.1f}"

    header = "step", "ms", "speed-up", "spread", "host ms", "peak MiB", "of bf16", "kept MiB"
    return table(header, [(name, *cells(row)) for name, row in measured.items()], right=range(1, 8))


@dataclass(frozen=True, repr=False)
class Profile:
    """Print it, or read `results`: for each contender its figures, or `error` if it did not run."""

    settings: dict[str, Any]
    results: dict[str, Row]

    def to_dict(self) -> dict[str, Any]:
        return {"settings": self.settings, "results": self.results}

    def save_json(self, path: PathLike) -> None:
        write_file(path, json.dumps(self.to_dict(), indent=1).encode())

    def text(self, top: int = SHOWN_KERNELS) -> str:
        """The report, with each contender's `top` longest kernels."""
        settings = self.settings
        flags = [name for name in ("compile", "cuda_graph", "checkpoint") if settings[name]]
        flags += [f"{name}={value}" for name, value in settings["convert_options"].items()]
        how = ", ".join([settings["mode"], settings["recipe"], *flags])
        where = f"{settings['device']}, torch {settings['torch']}, back end {settings['backend']}"
        parts = ["\n".join(map(printable, (settings["workload"], how, where)))]
        measured = {name: row for name, row in self.results.items() if "error" not in row}
        parts += [f"{name}\n{kernel_table(row['kernels'], top)}" for name, row in measured.items() if top]
        parts += [_category_table(measured), _step_table(measured)]
        notes = [f"{name} did not run: {row['error']}" for name, row in self.results.items() if "error" in row]
        if settings["backend"] not in ("cuda", "unused"):
            notes.append("Our CUDA kernels did not run, so these times say nothing about FP8's speed on a GPU.")
        return "\n\n".join(parts + ["\n".join(map(printable, notes))] * bool(notes))

    def __repr__(self) -> str:
        return self.text()
