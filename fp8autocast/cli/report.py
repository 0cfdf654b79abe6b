"""`fp8autocast report META.npz`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from ..diagnostics.report import SHOWN_ROWS, ReportError, health, write_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("meta", type=Path, metavar="META.npz", help="a file from save_meta")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as one self-contained page")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write a row for each layer and tensor")
    rows = parser.add_mutually_exclusive_group()
    rows.add_argument("--top", type=int, default=SHOWN_ROWS, metavar="N", help="rows printed (default: %(default)s)")
    rows.add_argument("--all", action="store_true", help="print every row")


def run(args: argparse.Namespace) -> int:
    paths = [path.resolve() for path in (args.meta, args.html, args.json) if path is not None]
    if len(set(paths)) < len(paths):
        raise ReportError(f"{max(paths, key=paths.count)} is named twice, and would be overwritten; pass another name.")
    report = health(args.meta)
    text = report.text(None if args.all else args.top)
    if args.html is not None:
        report.save_html(args.html)
    if args.json is not None:
        write_text(args.json, json.dumps(report.rows(), indent=1) + "\n")
    print(text)
    return 0
