"""Time and memory of a whole training step of a Hugging Face model: embedding, layers, head, loss, backward, AdamW.

    python benchmarks/whole_step.py --out whole_step.json
    python benchmarks/whole_step.py llama_1b:te,ours llama_8b --kernels
    python benchmarks/whole_step.py --render whole_step.json        (needs no GPU)

Each contender has a process. They compile side by side on one layer, and then have the GPU to themselves in turn.
"""

from __future__ import annotations

import argparse
import sys
from typing import Any

import turns
from whole_step_plan import CONTENDERS, WORKLOADS
from whole_step_render import markdown
from whole_step_worker import Entrant

from fp8autocast.profiler import options


def parse(argv: list[str]) -> argparse.Namespace:
    parser = turns.parser_of(__doc__, WORKLOADS, CONTENDERS)
    turns.add_timing_options(parser, rounds=4, seconds=0.5)
    args = parser.parse_args(argv)
    options.require_timing(args.rounds, args.seconds)
    args.pairs = turns.chosen_pairs(args.runs, {name: one.contenders for name, one in WORKLOADS.items()}, CONTENDERS)
    return args


def case(name: str, team: list[str], shrink: int) -> tuple[Any, ...]:
    return Entrant, WORKLOADS[name].shrunk(shrink), CONTENDERS[team[0]]


def main(argv: list[str]) -> int:
    return turns.main(turns.Benchmark("whole_step.py", parse, case, markdown), argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
