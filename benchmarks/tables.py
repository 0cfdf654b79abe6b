"""A benchmark's report as JSON and as Markdown."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from harness import command_line, header

from fp8autocast import is_fp8_available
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


def parser_for(description: str | None, required: bool = False) -> argparse.ArgumentParser:
    """With the options that `publish` reads."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    mode = parser.add_mutually_exclusive_group(required=required)
    mode.add_argument("--out", type=Path, help="write the results here")
    mode.add_argument("--render", type=Path, metavar="JSON", help="measure nothing; print this run's Markdown tables")
    return parser


def parse_for_gpu(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """For a benchmark that can only render without an FP8 GPU."""
    args, (available, reason) = parser.parse_args(argv), is_fp8_available()
    if not (available or args.render):
        parser.error(f"this benchmark needs an FP8 GPU: {reason}")
    return args


def publish(
    script: str, argv: Sequence[str], args: Any, measure: Callable[[], Report], markdown: Callable[[Report], str]
) -> None:
    """Prints the tables of a saved run, or of a new one. `measure` gives the figures, and the name of the `device`."""
    if args.render:
        return print(markdown(read(args.render, markdown)))
    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
    report = header(command_line(Path(script).name, argv, args.out), "unknown") | measure()
    if args.out:
        args.out.write_text(json.dumps(report) + "\n", encoding="utf-8")
    print(markdown(report))


def table(titles: Sequence[str], body: Sequence[Sequence[str]], labels: int = 1) -> str:
    rule = ["---"] * labels + ["---:"] * (len(titles) - labels)
    return "\n".join(f"| {' | '.join(line)} |" for line in (titles, rule, *body))


def by_workload(workloads: dict[str, Rows], body: list[list[str]]) -> str:
    return table(["", *(f"`{name}`" for name in workloads)], [line for line in body if any(line[1:])])


def origin(report: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    return f"`{report['command']}` on {report['device']}; {versions}."


def provenance(report: Report) -> str:
    spreads = [row["spread"] for rows in report["workloads"].values() for row in rows.values() if "spread" in row]
    spreads = sorted(spreads) or [0]
    return (
        f"{origin(report)} Times are medians of {report['rounds']} rounds, "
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
