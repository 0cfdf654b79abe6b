"""The driver of the benchmarks that compare contenders on workloads.

Worker processes prepare side by side, and then take the GPU in turn, one workload at a time.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from harness import Worker, WorkerError, command_line, header, share_cores
from tables import Report, Rows, parser_for, read

from fp8autocast import FP8Error
from fp8autocast.profiler import options, timing, tracing
from fp8autocast.profiler.breakdown import breakdown
from fp8autocast.profiler.results import kernel_table
from fp8autocast.profiler.tracing import write_file

MOST_PROCESSES, MOST_KERNELS = 19, 12
Pair = tuple[str, str]  # a workload and a contender
Crew = dict[Worker, list[str]]  # a workload's processes, each with the names of its contenders


def median_time(step: Any, device: torch.device, rounds: int, seconds: float) -> dict[str, Any]:
    """After two steps to warm up. `gib` is all allocated memory at its peak."""
    timer = functools.partial(timing.time_steps, step, device)
    timer(2)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    count = max(1, int(seconds * 1e3 / timer(1)))
    times = [timer(count) for _ in range(rounds)]
    row = {"ms": statistics.median(times), "spread": max(times) / min(times) - 1}
    return row | ({"gib": torch.cuda.max_memory_allocated() / 2**30} if device.type == "cuda" else {})


def kernel_times(step: Any, device: torch.device) -> dict[str, Any]:
    """The milliseconds of all kernels in one more step, and of the longest."""
    kernels: collections.Counter[str] = collections.Counter()
    trace = tracing.record(step, device, 1, of_device_only=True)
    for kernel in breakdown(trace, 1, device.type == "cuda", None)["kernels"]:
        kernels[kernel["name"][:80]] += kernel["us"] / 1e3
    return {"busy_ms": kernels.total(), "kernels": {name: round(ms, 2) for name, ms in kernels.most_common(24)}}


def one_by_one(
    crew: Crew, args: argparse.Namespace, report: Report, rows: Rows
) -> Iterator[tuple[str, dict[str, Any]]]:
    """For contenders that need the GPU's memory to themselves. `rows` has the workload's earlier results."""
    for worker, (name,) in crew.items():
        try:
            report["device"], row = worker.call("measure", args, rows, seconds=args.patience)
        except WorkerError as error:
            row = {"error": str(error)}
        worker.stop()
        yield name, row


class Benchmark(NamedTuple):
    script: str
    parse: Callable[[list[str]], argparse.Namespace]  # with the `pairs` to measure
    # From a workload, a team and the divisor of sizes: a worker's class, and its arguments before device and semaphore.
    case: Callable[[str, list[str], int], tuple[Any, ...]]
    markdown: Callable[[Report], str]
    teams: Callable[[str, list[str]], list[list[str]]] = lambda _, names: [[name] for name in names]
    measure: Callable[..., Iterable[tuple[str, dict[str, Any]]]] = one_by_one
    chart: Callable[[Report, Path], None] | None = None
    cpu_shrink: int = 64


def parser_of(
    description: str | None, workloads: Collection[str], contenders: Collection[str], charts: bool = False
) -> Any:
    parser = parser_for(description)
    if charts:
        parser.add_argument("--chart", type=Path, metavar="IMAGE", help="with --render, also draw the chart")
    among = f"among {', '.join(workloads)} (default: all), and {', '.join(contenders)}"
    parser.add_argument("runs", nargs="*", metavar="WORKLOAD[:CONTENDER,...]", help=among)
    parser.add_argument("--shrink", type=int, help="divides the sizes (default: 1 on a GPU, and more without)")
    parser.add_argument("--at-once", type=int, default=4, help="large models that compile at a time (default: 4)")
    parser.add_argument("--patience", type=float, default=600, help="seconds allowed for compiling (default: 600)")
    return parser


def add_timing_options(parser: argparse.ArgumentParser, rounds: int, seconds: float) -> None:
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--seconds", type=float, default=seconds, help=f"of one round (default: {seconds})")
    parser.add_argument("--kernels", action="store_true", help="print the longest kernels, which the JSON always has")


def chosen_pairs(runs: list[str], usual: Mapping[str, Sequence[str]], contenders: Collection[str]) -> list[Pair]:
    """`usual` has each workload's contenders, for a run that names none."""
    pairs = []
    for name, _, chosen in (run.partition(":") for run in runs or usual):
        options.require_choice("workload", name, usual)
        for contender in chosen.split(",") if chosen else usual[name]:
            options.require_choice("contender", contender, contenders)
            pairs.append((name, contender))
    return list(dict.fromkeys(pairs))


def _show(label: str, row: dict[str, Any], kernels: bool) -> None:
    figures = (f"{key}={value:.2f}" for key, value in row.items() if isinstance(value, float))
    print(f"{label:44}", row.get("error") or " ".join(figures), flush=True)
    if isinstance(found := row.get("kernels"), list):
        print(kernel_table(found, MOST_KERNELS))
    elif kernels and found:
        print(*(f"{ms:12.2f}  {name}" for name, ms in found.items()), sep="\n")


def _batches(pairs: Iterable[Pair], benchmark: Benchmark) -> list[list[tuple[str, list[list[str]]]]]:
    """Workloads with their teams, so few at a time that idle processes leave the GPU's memory to the one that runs."""
    found: list[list[tuple[str, list[list[str]]]]] = []
    for name, group in itertools.groupby(pairs, key=lambda pair: pair[0]):
        teams = benchmark.teams(name, [contender for _, contender in group])
        if not found or sum(len(earlier) for _, earlier in found[-1]) + len(teams) > MOST_PROCESSES:
            found.append([])
        found[-1].append((name, teams))
    return found


def _measure(batch: list[tuple[str, list[list[str]]]], benchmark: Benchmark, args: Any, report: Report) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    room, began = multiprocessing.get_context("spawn").Semaphore(args.at_once), time.monotonic()
    with contextlib.ExitStack() as stack:

        def start(name: str, team: list[str]) -> Worker:
            worker = stack.enter_context(Worker(*benchmark.case(name, team, report["shrink"]), device, room))
            worker.send("prepare")
            return worker

        crews = [(name, {start(name, team): team for team in teams}) for name, teams in batch]
        for worker in (worker for _, crew in crews for worker in crew):
            with contextlib.suppress(WorkerError):  # if it was only short of memory, it compiles in its turn
                worker.receive(began + args.patience - time.monotonic())
        for name, crew in crews:
            rows = report["workloads"].setdefault(name, {})
            for contender, row in benchmark.measure(crew, args, report, rows):
                rows[contender] = row
                _show(f"{time.monotonic() - began:4.0f} s  {name} {contender}", row, vars(args).get("kernels") is True)
                if args.out:
                    write_file(args.out, json.dumps(report, indent=1).encode())
            for worker in crew:
                worker.stop()


def main(benchmark: Benchmark, argv: list[str]) -> int:
    try:
        args = benchmark.parse(argv)
        options.require_count("at-once", args.at_once, 64)
        image = vars(args).get("chart")
        options.require(args.render or not image, "chart", str(image), "it needs --render")
        if args.render is not None:
            print(benchmark.markdown(report := read(args.render, benchmark.markdown)))
            if image and benchmark.chart:
                benchmark.chart(report, image)
            return 0
        if args.out:
            options.output_folder("out", args.out.parent)
        # A worker names the device, so that this process stays off the GPU.
        report = header(command_line(benchmark.script, argv, args.out), "unknown")
        shrink = args.shrink or (1 if torch.cuda.is_available() else benchmark.cpu_shrink)
        report |= {"rounds": vars(args).get("rounds", 1), "shrink": shrink, "workloads": {}}
        share_cores(compile_threads=3)
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        for batch in _batches(args.pairs, benchmark):
            _measure(batch, benchmark, args, report)
    except FP8Error as error:
        print(f"{benchmark.script}: {error}", file=sys.stderr)
        return 1
    return 0
