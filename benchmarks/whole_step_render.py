"""A run of whole_step.py as the docs' Markdown tables."""

from __future__ import annotations

from typing import Any

from tables import Report, by_workload, failures, provenance
from whole_step_plan import CONTENDERS

# Each is the first contender's speed against the second's.
SPEED_UPS = {
    "compiled, over compiled bf16": ("ours", "bf16"),
    "compiled, over torchao": ("ours", "torchao"),
    "compiled, over Transformer Engine": ("ours", "te"),
    "compiled on an FP8 base, over compiled bf16": ("ours_fp8_base", "bf16"),
    "eager on an FP8 base, over compiled bf16": ("ours_fp8_base_eager", "bf16"),
    "eager on an FP8 base, over eager bf16": ("ours_fp8_base_eager", "bf16_eager"),
    "`cuda_graphs`, over compiled bf16": ("ours_graphed", "bf16"),
    "eager, over compiled bf16": ("ours_eager", "bf16"),
    "eager, over eager bf16": ("ours_eager", "bf16_eager"),
    "eager, over our compiled": ("ours_eager", "ours"),
}


def _cell(row: dict[str, Any]) -> str:
    if "ms" not in row:
        return "failed" if row else ""
    return f"{row['ms']:.0f}" + (f" ({row['gib']:.1f})" if "gib" in row else "")


def _speed_up(rows: dict[str, Any], ours: str, theirs: str) -> str:
    first, second = (rows.get(name, {}).get("ms") for name in (ours, theirs))
    return f"{second / first:.2f}x" if first and second else ""


def markdown(report: Report) -> str:
    workloads, runs = report["workloads"], report["workloads"].values()
    speed_ups = [[title, *(_speed_up(rows, *pair) for rows in runs)] for title, pair in SPEED_UPS.items()]
    figures = [[who.title, *(_cell(rows.get(name, {})) for rows in runs)] for name, who in CONTENDERS.items()]
    parts = [
        provenance(report),
        "### Speed-up of fp8autocast",
        by_workload(workloads, speed_ups),
        "### Milliseconds per step (peak GiB, with weights and optimizer)",
        by_workload(workloads, figures),
    ]
    return "\n\n".join(parts + failures(report))
