"""A run's JSON as the docs' Markdown tables and chart."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from charts import Bar, Series, bar_chart
from tables import Report, Rows, by_workload, failures, provenance, table

TITLES = {
    "bf16_eager": "bf16, eager",
    "bf16_compile": "bf16, compiled",
    "bf16_graph": "bf16, compiled + CUDA graph",
    "torchao_compile": "torchao, compiled",
    "te_swap_delayed": "Transformer Engine, Linear swap",
    "te_fused_delayed": "Transformer Engine, rebuilt fused",
    "te_fused_current": "Transformer Engine, rebuilt fused, current scaling",
    "ours_eager": "fp8autocast, eager",
    "ours_compile": "fp8autocast, compiled",
    "ours_low_memory": "fp8autocast, compiled, `low_memory`",
    "ours_skip_small": "fp8autocast, compiled, `skip_small`",
    "ours_graph": "fp8autocast, compiled + CUDA graph",
    "gemm_floor": "FP8 GEMMs alone",
}
# Each of our recipes, with the peers that have its like.
RECIPE_TITLES = {
    "bf16_compile": ("bf16", "torch"),
    "ours_compile": ("`delayed`", "fp8autocast"),
    "te_fused_delayed": ("", "Transformer Engine, rebuilt fused"),
    "ours_tensorwise": ("`tensorwise`", "fp8autocast"),
    "torchao_compile": ("", "torchao"),
    "te_fused_current": ("", "Transformer Engine, rebuilt fused"),
    "ours_rowwise": ("`rowwise`", "fp8autocast"),
    "torchao_rowwise": ("", "torchao"),
    "ours_rowwise_with_gw_hp": ("`rowwise_with_gw_hp`", "fp8autocast"),
    "ours_blockwise": ("`blockwise`", "fp8autocast"),
    "te_fused_blockwise": ("", "Transformer Engine, rebuilt fused"),
    "ours_mxfp8": ("`mxfp8` (emulated before Blackwell)", "fp8autocast"),
}
# No peer is run under a CUDA graph, so comparisons leave graphs out.
OURS, BF16 = ("ours_eager", "ours_compile"), ("bf16_eager", "bf16_compile")
TE, TORCHAO = ("te_swap_delayed", "te_fused_delayed", "te_fused_current"), ("torchao_compile",)
SERIES = (
    Series("torchao, compiled", TORCHAO, "#b8bec6"),
    Series("Transformer Engine, Linear swap", TE[:1], "#e8c186"),
    Series("Transformer Engine, model rebuilt", TE[1:], "#c98a2b"),
    Series("fp8autocast", OURS, "#1f63b5"),
    GRAPHED := Series("fp8autocast against bf16, both as CUDA graphs", ("ours_graph",), "#6fb1e8"),
)
LABELS = {
    "linear": "Linear,\n2,048 tokens",
    "ln_linear": "LayerNorm + Linear,\n16,384 tokens",
    "norm_ffn_norm": "wide SwiGLU MLP,\n8,192 tokens",
    "norm_ffn_norm_small": "narrow SwiGLU MLP,\n2,048 tokens",
    "llama_8b_x4": "4 layers of Llama 8B,\n8,192 tokens",
    "llama_1b_x8": "8 layers of Llama 1B,\n8,192 tokens",
    "llama_135m_x8": "8 layers of Llama 135M,\n16,384 tokens",
}


def _fastest(rows: Rows, names: Sequence[str]) -> dict[str, Any]:
    return min((rows[name] for name in names if "ms" in rows.get(name, {})), key=lambda row: row["ms"], default={})


def _speedup(rows: Rows, of: Sequence[str], over: Sequence[str]) -> float | None:
    ours, theirs = _fastest(rows, of), _fastest(rows, over)
    return theirs["ms"] / ours["ms"] if ours and theirs else None


def _cell(rows: Rows, name: str, key: str) -> str:
    row = rows.get(name, {})
    if key not in row:
        return "failed" if "error" in row else ""
    return f"{row[key]:.2f}" if key == "ms" else f"{row[key]:,.0f}"


def _figures(workloads: dict[str, Rows], key: str) -> str:
    body = [[title, *(_cell(rows, name, key) for rows in workloads.values())] for name, title in TITLES.items()]
    return by_workload(workloads, body)


def _speedups(workloads: dict[str, Rows]) -> str:
    pairs = {
        "over the faster bf16": (OURS, BF16),
        "over torchao": (OURS, TORCHAO),
        "over Transformer Engine's fastest": (OURS, TE),
        "in eager mode, over its Linear swap": (OURS[:1], TE[:1]),
        "over bf16, both under a CUDA graph": (["ours_graph"], ["bf16_graph"]),
    }
    found = {title: [_speedup(rows, *pair) for rows in workloads.values()] for title, pair in pairs.items()}
    return by_workload(workloads, [[title, *(f"{x:.2f}x" if x else "" for x in line)] for title, line in found.items()])


def _recipes(workloads: dict[str, Rows]) -> str | None:
    extra = RECIPE_TITLES.keys() - TITLES.keys()
    chosen = {name: rows for name, rows in workloads.items() if extra & rows.keys()}
    header = ["Recipe", "Library", *(f"`{name}`, {unit}" for name in chosen for unit in ("ms", "MiB"))]
    body = [
        [*titles, *(_cell(rows, name, key) for rows in chosen.values() for key in ("ms", "peak_mb"))]
        for name, titles in RECIPE_TITLES.items()
    ]
    return table(header, [line for line in body if line[0] or any(line[2:])], labels=2) if chosen else None


def markdown(report: Report) -> str:
    workloads = report["workloads"]
    parts = [
        provenance(report),
        "### Speed-up of fp8autocast (the faster of eager and compiled)",
        _speedups(workloads),
        "### Milliseconds per forward + backward",
        _figures(workloads, "ms"),
        "### Peak MiB above the resting model",
        _figures(workloads, "peak_mb"),
    ]
    if recipes := _recipes(workloads):
        parts += ["### Recipes", "All are compiled, except Transformer Engine.", recipes]
    return "\n\n".join(parts + failures(report))


def _speed_bar(rows: Rows, series: Series) -> Bar | None:
    ratio = _speedup(rows, series.contenders, ["bf16_graph"] if series is GRAPHED else BF16)
    return Bar(ratio, f"{ratio:.2f}x") if ratio else None


def _memory_bar(rows: Rows, series: Series) -> Bar | None:
    peak, base = _fastest(rows, series.contenders).get("peak_mb"), rows.get("bf16_compile", {}).get("peak_mb")
    return Bar(peak / base, f"{peak / base:.2f}x") if peak and base else None


def chart(report: Report, path: Path) -> None:
    """Speed and memory against bf16, each library in its fastest form."""
    panels = {
        "Speed against the faster bf16 (longer is better)": _speed_bar,
        "Peak memory against compiled bf16 (shorter is better)": _memory_bar,
    }
    bar_chart(report, path, "Forward + backward", LABELS, SERIES, panels)
