"""Time and memory of a whole training step of a Hugging Face model: embedding, layers, head, loss, backward, AdamW.

    python benchmarks/whole_step.py --out whole_step.json
    python benchmarks/whole_step.py llama_1b:te,ours llama_8b --kernels
    python benchmarks/whole_step.py --render whole_step.json        (needs no GPU)

Each contender has a process. They compile side by side on one layer, and then have the GPU to themselves in turn.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterable
from typing import Any

import torch
from harness import Worker, WorkerError, command_line, header, share_cores
from tables import parser_for, read
from whole_step_plan import CONTENDERS, WORKLOADS
from whole_step_render import markdown
from whole_step_worker import Entrant

from fp8autocast import FP8Error
from fp8autocast.profiler import options
from fp8autocast.profiler.tracing import write_file

CPU_SHRINK, MOST_PROCESSES = 64, 15
Pair = tuple[str, str]  # a workload and a contender


def parse(argv: list[str]) -> argparse.Namespace:
    parser = parser_for(__doc__)
    among = f"among {', '.join(WORKLOADS)} (default: all), and {', '.join(CONTENDERS)}"
    parser.add_argument("runs", nargs="*", metavar="WORKLOAD[:CONTENDER,...]", help=among)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=0.5, help="of one round (default: 0.5)")
    parser.add_argument("--at-once", type=int, default=4, help="contenders that compile at a time (default: 4)")
    parser.add_argument("--patience", type=float, default=600, help="seconds allowed for compiling (default: 600)")
    parser.add_argument("--kernels", action="store_true", help="print the longest kernels, which the JSON always has")
    args = parser.parse_args(argv)
    options.require_timing(args.rounds, args.seconds)
    options.require_count("at-once", args.at_once, 64)
    args.pairs = []
    for name, _, chosen in (run.partition(":") for run in args.runs or WORKLOADS):
        options.require_choice("workload", name, WORKLOADS)
        for contender in chosen.split(",") if chosen else WORKLOADS[name].contenders:
            options.require_choice("contender", contender, CONTENDERS)
            args.pairs.append((name, contender))
    return args


def show(label: str, row: dict[str, Any], kernels: bool) -> None:
    figures = (f"{key}={value:.2f}" for key, value in row.items() if isinstance(value, float))
    print(f"{label:44}", row.get("error") or " ".join(figures), flush=True)
    for name, ms in row.get("kernels", {}).items() if kernels else ():
        print(f"{ms:12.2f}  {name}")


def batches(pairs: Iterable[Pair]) -> list[list[Pair]]:
    """Whole workloads, with few enough processes that the idle ones leave the GPU's memory to the one that runs."""
    found: list[list[Pair]] = []
    for _, group in itertools.groupby(pairs, key=lambda pair: pair[0]):
        own = list(group)
        if found and len(found[-1]) + len(own) <= MOST_PROCESSES:
            found[-1] += own
        else:
            found.append(own)
    return found


def measure(pairs: list[Pair], args: argparse.Namespace, report: dict[str, Any]) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    room, began = multiprocessing.get_context("spawn").Semaphore(args.at_once), time.monotonic()
    with contextlib.ExitStack() as stack:
        workers = {}
        for name, contender in pairs:
            case = WORKLOADS[name].shrunk(report["shrink"]), CONTENDERS[contender], device
            workers[name, contender] = stack.enter_context(Worker(Entrant, *case, room))
            workers[name, contender].send("prepare")
        for worker in workers.values():
            with contextlib.suppress(WorkerError):  # if it was only short of memory, it compiles in its turn
                worker.receive(began + args.patience - time.monotonic())
        for (name, contender), worker in workers.items():
            try:
                report["device"], row = worker.call("measure", args.rounds, args.seconds, seconds=args.patience)
            except WorkerError as error:
                row = {"error": str(error)}
            worker.stop()
            report["workloads"].setdefault(name, {})[contender] = row
            show(f"{time.monotonic() - began:4.0f} s  {name} {contender}", row, args.kernels)
            if args.out:
                write_file(args.out, json.dumps(report, indent=1).encode())


def benchmark(args: argparse.Namespace, command: str) -> None:
    if args.out:
        options.output_folder("out", args.out.parent)
    shrink = 1 if torch.cuda.is_available() else CPU_SHRINK
    report = header(command, "unknown") | {"shrink": shrink, "rounds": args.rounds, "workloads": {}}
    share_cores(compile_threads=3)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    for pairs in batches(dict.fromkeys(args.pairs)):
        measure(pairs, args, report)


def main(argv: list[str]) -> int:
    try:
        args = parse(argv)
        if args.render is None:
            benchmark(args, command_line("whole_step.py", argv, args.out))
        else:
            print(markdown(read(args.render, markdown)))
    except FP8Error as error:
        print(f"whole_step.py: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
