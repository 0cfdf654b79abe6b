"""What the speed benchmarks' Markdown has in common."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fp8autocast.profiler import ProfileError

Report = dict[str, Any]
Rows = dict[str, dict[str, Any]]


def read(path: Path, markdown: Callable[[Report], str]) -> Report:
    """A report that `markdown` can render."""
    try:
        report = json.loads(path.read_bytes())
        markdown(report)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ProfileError(f"Cannot read {path} ({error!r}); pass a file that --out wrote.") from error
    return report


def table(header: Sequence[str], body: Sequence[Sequence[str]], labels: int = 1) -> str:
    rule = ["---"] * labels + ["---:"] * (len(header) - labels)
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *body))


def by_workload(workloads: dict[str, Rows], body: list[list[str]]) -> str:
    return table(["", *(f"`{name}`" for name in workloads)], [line for line in body if any(line[1:])])


def provenance(report: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    spreads = [row["spread"] for rows in report["workloads"].values() for row in rows.values() if "spread" in row]
    spreads = sorted(spreads) or [0]
    return (
        f"`{report['command']}` on {report['device']}; {versions}. Times are medians of {report['rounds']} rounds, "
        f"whose extremes differed by {spreads[len(spreads) // 2]:.0%} typically and {spreads[-1]:.0%} at most."
    ) + f" Sizes were divided by {report['shrink']}." * (report["shrink"] > 1)


def failures(report: Report) -> list[str]:
    """One paragraph, or none."""
    lines = [
        f"- `{name}` failed on `{workload}`: {row['error']}"
        for workload, rows in report["workloads"].items()
        for name, row in rows.items()
        if "error" in row
    ]
    return ["\n".join(lines)] if lines else []
