"""Runs pairs of a workload and a contender, each in its own process. They prepare side by side, and then take turns."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from harness import Worker, WorkerError, command_line, header, share_cores
from tables import Report, parser_for, read

from fp8autocast import FP8Error
from fp8autocast.profiler import options
from fp8autocast.profiler.tracing import write_file

CPU_SHRINK, MOST_PROCESSES = 64, 19
Pair = tuple[str, str]  # a workload and a contender
# From a pair: a class whose `prepare` and `measure` a process runs, and its arguments before the device and semaphore.
Case = Callable[[str, str, int], tuple[Any, ...]]


def parser_of(description: str | None, workloads: Collection[str], contenders: Collection[str]) -> Any:
    parser = parser_for(description)
    among = f"among {', '.join(workloads)} (default: all), and {', '.join(contenders)}"
    parser.add_argument("runs", nargs="*", metavar="WORKLOAD[:CONTENDER,...]", help=among)
    parser.add_argument("--at-once", type=int, default=4, help="contenders that compile at a time (default: 4)")
    parser.add_argument("--patience", type=float, default=600, help="seconds allowed for compiling (default: 600)")
    return parser


def chosen_pairs(runs: list[str], workloads: Mapping[str, Any], contenders: Collection[str]) -> list[Pair]:
    pairs = []
    for name, _, chosen in (run.partition(":") for run in runs or workloads):
        options.require_choice("workload", name, workloads)
        for contender in chosen.split(",") if chosen else workloads[name].contenders:
            options.require_choice("contender", contender, contenders)
            pairs.append((name, contender))
    return list(dict.fromkeys(pairs))


def _show(label: str, row: dict[str, Any], kernels: bool) -> None:
    figures = (f"{key}={value:.2f}" for key, value in row.items() if isinstance(value, float))
    print(f"{label:44}", row.get("error") or " ".join(figures), flush=True)
    for name, ms in row.get("kernels", {}).items() if kernels else ():
        print(f"{ms:12.2f}  {name}")


def _batches(pairs: Iterable[Pair]) -> list[list[Pair]]:
    """Whole workloads, with few enough processes that the idle ones leave the GPU's memory to the one that runs."""
    found: list[list[Pair]] = []
    for _, group in itertools.groupby(pairs, key=lambda pair: pair[0]):
        own = list(group)
        if found and len(found[-1]) + len(own) <= MOST_PROCESSES:
            found[-1] += own
        else:
            found.append(own)
    return found


def _measure(pairs: list[Pair], case: Case, args: argparse.Namespace, report: Report) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    room, began = multiprocessing.get_context("spawn").Semaphore(args.at_once), time.monotonic()
    with contextlib.ExitStack() as stack:
        workers = {pair: stack.enter_context(Worker(*case(*pair, report["shrink"]), device, room)) for pair in pairs}
        for worker in workers.values():
            worker.send("prepare")
        for worker in workers.values():
            with contextlib.suppress(WorkerError):  # if it was only short of memory, it compiles in its turn
                worker.receive(began + args.patience - time.monotonic())
        for (name, contender), worker in workers.items():
            earlier = report["workloads"].setdefault(name, {})
            try:
                report["device"], earlier[contender] = worker.call("measure", args, earlier, seconds=args.patience)
            except WorkerError as error:
                earlier[contender] = {"error": str(error)}
            worker.stop()
            label = f"{time.monotonic() - began:4.0f} s  {name} {contender}"
            _show(label, earlier[contender], vars(args).get("kernels", False))
            if args.out:
                write_file(args.out, json.dumps(report, indent=1).encode())


def main(script: str, argv: list[str], parse: Any, case: Case, markdown: Callable[[Report], str]) -> int:
    """`parse(argv)` gives the arguments, with their `pairs`."""
    try:
        args = parse(argv)
        options.require_count("at-once", args.at_once, 64)
        if args.render is not None:
            print(markdown(read(args.render, markdown)))
            return 0
        if args.out:
            options.output_folder("out", args.out.parent)
        report = header(command_line(script, argv, args.out), "unknown") | {"rounds": vars(args).get("rounds", 1)}
        report |= {"shrink": 1 if torch.cuda.is_available() else CPU_SHRINK, "workloads": {}}
        share_cores(compile_threads=3)
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        for pairs in _batches(args.pairs):
            _measure(pairs, case, args, report)
    except FP8Error as error:
        print(f"{script}: {error}", file=sys.stderr)
        return 1
    return 0
