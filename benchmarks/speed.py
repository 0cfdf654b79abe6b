"""Forward + backward time and memory of every contender on every workload, in one run on one GPU.

    python benchmarks/speed.py --out speed.json
    python benchmarks/speed.py llama_8b_x4 --only 'ours_*,te_fused_delayed' --kernels ours_compile
    python benchmarks/speed.py --render speed.json --chart speed.png        (needs no GPU)

Contenders compile side by side in several processes. Then one workload at a time takes the GPU, and its contenders
take turns in rounds. docs/results.md describes the method.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

import speed_render
import torch
from harness import Worker, WorkerError, command_line, header, share_cores
from speed_plan import CONTENDERS, deal, lineup, matches
from speed_worker import Team
from tables import parser_for, read

from fp8autocast import FP8Error
from fp8autocast.profiler import options, timing
from fp8autocast.profiler.results import kernel_table
from fp8autocast.profiler.tracing import write_file
from fp8autocast.profiler.workloads import CPU_SHRINK, WORKLOADS

Rows = dict[str, dict[str, Any]]
Crew = dict[Worker, list[str]]  # a workload's processes, each with the names of its contenders


def parse(argv: list[str]) -> argparse.Namespace:
    parser = parser_for(__doc__)
    patterns: Any = {"type": lambda text: text.split(","), "metavar": "GLOB,..."}
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--only", default=["*"], help=f"among {', '.join(CONTENDERS)}", **patterns)
    parser.add_argument("--skip", default=[], help="contenders to leave out", **patterns)
    parser.add_argument("--kernels", default=[], help="contenders to break down by kernel", **patterns)
    parser.add_argument("--top", type=int, default=12, help="kernels printed; the JSON has all (default: 12)")
    parser.add_argument("--rounds", type=int, default=options.ROUNDS)
    parser.add_argument("--seconds", type=float, default=0.18, help="of one turn (default: 0.18)")
    parser.add_argument("--patience", type=float, default=330, help="seconds allowed for compiling (default: 330)")
    parser.add_argument("--shrink", type=int, help=f"divides the sizes (default: 1, or {CPU_SHRINK} without a GPU)")
    parser.add_argument("--chart", type=Path, metavar="IMAGE", help="with --render, also draw the chart")
    args = parser.parse_args(argv)
    for name in args.workloads:
        options.require_choice("workload", name, WORKLOADS)
    for pattern in (*args.only, *args.skip, *args.kernels):
        known = any(matches(name, [pattern]) for name in CONTENDERS)
        options.require(known, "pattern", pattern, f"it matches none of {', '.join(CONTENDERS)}")
    options.require_timing(args.rounds, args.seconds)
    options.require(args.render or not args.chart, "chart", str(args.chart), "it needs --render")
    return args


def measure(crew: Crew, args: argparse.Namespace, report: dict[str, Any]) -> Rows:
    errors: dict[str, str] = {}
    for worker, names in crew.items():
        try:
            report["device"], failed = worker.call("take_device")
        except WorkerError as error:
            failed = dict.fromkeys(names, str(error))
        errors |= failed
    homes = {name: worker for name in CONTENDERS for worker in crew if name in crew[worker] and name not in errors}

    def turn(name: str, count: int) -> float:
        try:
            return math.inf if name in errors else homes[name].call("time", name, count)
        except WorkerError as error:
            errors[name] = str(error)
            return math.inf

    rows: Rows = timing.race({name: functools.partial(turn, name) for name in homes}, args.rounds, args.seconds)
    # Tracing comes last, because launches stay slower after it.
    for method, patterns in (("resources", ["*"]), ("kernels", args.kernels)):
        for name in (name for name in homes if name not in errors and matches(name, patterns)):
            try:
                rows[name] |= homes[name].call(method, name)
            except WorkerError as error:
                rows[name][f"{method}_error"] = str(error)
    rows |= {name: {"error": text} for name, text in errors.items()}
    return {name: rows[name] for name in CONTENDERS if name in rows}


def show(rows: Rows, top: int) -> None:
    for name, row in rows.items():
        figures = {key: value for key, value in row.items() if key not in ("kernels", "categories_ms")}
        figures |= row.get("categories_ms", {})
        cells = (f"{key}={value}" if isinstance(value, str) else f"{key}={value:.{0 if '_mb' in key else 3}f}"
                 for key, value in figures.items())  # fmt: skip
        print(f"  {name:24}", *cells)
    for name, row in rows.items():
        if top and "kernels" in row:
            print(f"\n{name}\n{kernel_table(row['kernels'], top)}\n")
    sys.stdout.flush()


def benchmark(args: argparse.Namespace, command: str) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    shrink = args.shrink or (1 if device.type == "cuda" else CPU_SHRINK)
    lineups = {name: names for name in args.workloads or WORKLOADS if (names := lineup(name, args.only, args.skip))}
    options.require(lineups, "only", ",".join(args.only), "it leaves these workloads no contender")
    sizes = {name: WORKLOADS[name].shrunk(shrink) for name in lineups}
    if args.out:
        options.output_folder("out", args.out.parent)
    report = header(command, "unknown")  # a worker names the device, so that this process stays off the GPU
    report |= {"shrink": shrink, "rounds": args.rounds, "seconds": args.seconds, "workloads": {}}
    share_cores(compile_threads=3)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")

    began = time.monotonic()
    crews: dict[str, Crew] = {name: {} for name in lineups}
    with contextlib.ExitStack() as stack:
        for name, names in lineups.items():
            for team in deal(name, names):
                worker = stack.enter_context(Worker(Team, sizes[name], team, device))
                worker.send("prepare")
                crews[name][worker] = team
        for name, crew in crews.items():
            for worker in crew:
                with contextlib.suppress(WorkerError):  # it is raised again at the workload's turn
                    worker.receive(began + args.patience - time.monotonic())
            print(f"{name} is ready after {time.monotonic() - began:.0f} s", flush=True)
        # The largest comes last, when the others have given their memory back.
        for name in sorted(crews, key=lambda name: sizes[name].layers * sizes[name].width * sizes[name].hidden):
            rows = measure(crews[name], args, report)
            done = report["workloads"] | {name: rows}
            report["workloads"] = {one: done[one] for one in crews if one in done}
            for worker in crews[name]:
                worker.stop()
            print(f"{name}: {sizes[name]} (at {time.monotonic() - began:.0f} s)")
            show(rows, args.top)
            if args.out:
                write_file(args.out, json.dumps(report, indent=1).encode())


def main(argv: list[str]) -> int:
    try:
        args = parse(argv)
        if args.render is None:
            benchmark(args, command_line("speed.py", argv, args.out))
            return 0
        report = read(args.render, speed_render.markdown)
        print(speed_render.markdown(report))
        if args.chart:
            speed_render.chart(report, args.chart)
    except FP8Error as error:
        print(f"speed.py: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
