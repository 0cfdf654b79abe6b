"""Fine-tuning jobs under Hugging Face's Trainer: chats of uneven length, a few at a time, beside bf16 set up well.

python benchmarks/jobs.py --out jobs.json
python benchmarks/jobs.py llama_1b:packed,ours
python benchmarks/jobs.py --render jobs.json --chart jobs.png        (needs no GPU)
"""

from __future__ import annotations

import argparse
import functools
import sys
from pathlib import Path
from typing import Any

import turns
from charts import Bar, Series, bar_chart
from jobs_plan import CONTENDERS, WORKLOADS
from jobs_worker import Entrant
from tables import Report, Rows, by_workload, failures, origin

SERIES = (
    Series("bf16, packed, FlashAttention-2", ["packed"], "#b8bec6"),
    Series("the same with Liger's kernels and loss", ["packed_liger"], "#e8c186"),
    Series("the same with Liger, and checkpointing turned off", ["packed_liger_saved"], "#c98a2b"),
    Series("the stock padded script with FP8Callback()", ["ours"], "#1f63b5"),
)
LABELS = {
    "qwen3_0.6b": "Qwen3 0.6B",
    "llama_1b": "Llama 1B",
    "qwen3_4b": "Qwen3 4B,\ncheckpointed",
    "llama_8b_lora": "Llama 8B with LoRA,\ncheckpointed, batch 2",
    "llama_8b_lora_wide": "Llama 8B with LoRA,\ncheckpointed, batch 16",
}


def parse(argv: list[str]) -> argparse.Namespace:
    args = turns.parser_of(__doc__, WORKLOADS, CONTENDERS, charts=True).parse_args(argv)
    args.pairs = turns.chosen_pairs(args.runs, {name: one.contenders for name, one in WORKLOADS.items()}, CONTENDERS)
    return args


def case(name: str, team: list[str], shrink: int) -> tuple[Any, ...]:
    return Entrant, WORKLOADS[name].shrunk(shrink), CONTENDERS[team[0]]


def _cell(row: dict[str, Any]) -> str:
    if "busy_ms" not in row:
        return f"{row['ms']:.0f}" if "ms" in row else "failed" if row else ""
    return f"{row['ms']:.0f} [{row['busy_ms']:.0f}]; {row['gib']:.1f} [{row['held_gib']:.1f}]"


def _speed_up(rows: Rows, figure: str, among: list[str]) -> str:
    times = [rows[name][figure] for name in among if figure in rows.get(name, {})]
    return f"{min(times) / rows['ours']['ms']:.2f}x" if times and "ms" in rows.get("ours", {}) else ""


def _warm_up(row: dict[str, Any]) -> str:
    return f"{row['first_s'] - row['second_s']:.1f} s" if "first_s" in row else ""


def markdown(report: Report) -> str:
    runs, peers = report["workloads"].values(), [name for name, who in CONTENDERS.items() if who.callback is None]
    body = [[who.title, *(_cell(rows.get(name, {})) for rows in runs)] for name, who in CONTENDERS.items()]
    body += [
        ["**`FP8Callback()` over the stock script**", *(_speed_up(rows, "ms", ["stock"]) for rows in runs)],
        ["**over the fastest peer**", *(_speed_up(rows, "ms", peers) for rows in runs)],
        ["**over the shortest kernel time of a peer**", *(_speed_up(rows, "busy_ms", peers) for rows in runs)],
        ["its first epoch's extra time", *(_warm_up(rows.get("ours", {})) for rows in runs)],
    ]
    return "\n\n".join([origin(report), by_workload(report["workloads"], body), *failures(report)])


def _bar(key: str, alike: list[str], rows: Rows, series: Series) -> Bar | None:
    """Its length is a share of the job's largest figure under any of the keys that are `alike`."""
    shown = [rows.get(one.contenders[0], {}) for one in SERIES]
    value = rows.get(series.contenders[0], {}).get(key)
    return value and Bar(value / max(row.get(one, 0) for row in shown for one in alike), f"{value:,.0f}")


def chart(report: Report, path: Path) -> None:
    panels = {
        "Milliseconds a step, by the clock": functools.partial(_bar, "ms", ["ms", "busy_ms"]),
        "The GPU's kernels alone": functools.partial(_bar, "busy_ms", ["ms", "busy_ms"]),
        "Peak GiB allocated": functools.partial(_bar, "gib", ["gib"]),
    }
    bar_chart(report, path, "Fine-tuning under Hugging Face's Trainer", LABELS, SERIES, panels)


def main(argv: list[str]) -> int:
    return turns.main(turns.Benchmark("jobs.py", parse, case, markdown, chart=chart), argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
