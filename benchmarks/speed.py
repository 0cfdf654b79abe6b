"""Forward + backward time and memory of every contender on every workload, in one run on one GPU.

    python benchmarks/speed.py --out speed.json
    python benchmarks/speed.py llama_8b_x4:ours_compile,te_fused_delayed --kernels ours_compile
    python benchmarks/speed.py --render speed.json --chart speed.png        (needs no GPU)

Contenders compile side by side in several processes. Then one workload at a time takes the GPU, and its contenders
take turns in rounds. docs/results.md describes the method.
"""

from __future__ import annotations

import argparse
import functools
import math
import sys
from typing import Any

import speed_render
import turns
from harness import WorkerError
from speed_plan import CONTENDERS, deal, lineup
from speed_worker import Team
from tables import Report, Rows

from fp8autocast.profiler import options, timing
from fp8autocast.profiler.workloads import CPU_SHRINK, WORKLOADS


def parse(argv: list[str]) -> argparse.Namespace:
    parser = turns.parser_of(__doc__, WORKLOADS, CONTENDERS, charts=True)
    parser.add_argument("--kernels", nargs="+", default=[], choices=CONTENDERS, metavar="CONTENDER", help="break down")
    parser.add_argument("--rounds", type=int, default=options.ROUNDS)
    parser.add_argument("--seconds", type=float, default=0.18, help="of one turn (default: 0.18)")
    args = parser.parse_args(argv)
    options.require_timing(args.rounds, args.seconds)
    # The largest comes last, when the others have given their memory back.
    by_size = sorted(
        WORKLOADS, key=lambda name: WORKLOADS[name].layers * WORKLOADS[name].width * WORKLOADS[name].hidden
    )
    args.pairs = turns.chosen_pairs(args.runs, {name: lineup(name) for name in by_size}, CONTENDERS)
    return args


def case(name: str, team: list[str], shrink: int) -> tuple[Any, ...]:
    return Team, WORKLOADS[name].shrunk(shrink), team


def in_rounds(crew: turns.Crew, args: argparse.Namespace, report: Report, _: Rows) -> list[tuple[str, dict[str, Any]]]:
    """The contenders alternate, so that a drifting clock or host favours none."""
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
    for method, wanted in (("resources", homes), ("kernels", args.kernels)):
        for name in (name for name in homes if name not in errors and name in wanted):
            try:
                rows[name] |= homes[name].call(method, name)
            except WorkerError as error:
                rows[name][f"{method}_error"] = str(error)
    rows |= {name: {"error": text} for name, text in errors.items()}
    return [(name, rows[name]) for name in CONTENDERS if name in rows]


def main(argv: list[str]) -> int:
    markdown, chart = speed_render.markdown, speed_render.chart
    return turns.main(turns.Benchmark("speed.py", parse, case, markdown, deal, in_rounds, chart, CPU_SHRINK), argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
