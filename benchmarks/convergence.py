"""Does FP8 training end where bf16 does? Six variants by three seeds, and runs with shocks, on one GPU.

    python benchmarks/convergence.py --out convergence.json
    python benchmarks/convergence.py --report convergence.json --chart convergence.png    # needs no GPU

Each variant has its own process, which sets up its next run while another one trains. All runs have the same number
of steps, chosen from a short timing so that they fit into --seconds. A run is never cut short, only left out.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import site
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "recipes"))

import corpus
from convergence_report import VARIANTS, draw, markdown
from harness import TIMED_OUT, Worker, WorkerError, command_line

SHOCKED = "bf16", "delayed", "unguarded"
SECONDS_BETWEEN_RUNS = 0.3
TIME_USED = 0.9
FEWEST_STEPS = 10


def is_prose(name: str) -> bool:
    return name.endswith((".md", ".rst")) or name.startswith(("METADATA", "LICENSE", "README", "COPYING"))


def write_texts(folder: Path, size: int) -> dict[str, dict[str, int]]:
    roots = [Path(root) for root in (*site.getsitepackages(), sysconfig.get_path("stdlib"))]
    roots = [
        root.resolve() for root in (*roots, *map(Path, sys.path)) if root in roots or root.name.endswith("-packages")
    ]
    sizes = {}
    for kind, wanted in (("code", corpus.is_python), ("prose", is_prose)):
        parts = corpus.split(corpus.installed(roots, wanted, size))._asdict()
        for part, text in parts.items():
            (folder / f"{kind}.{part}").write_bytes(text)
        sizes[kind] = {part: len(text) for part, text in parts.items()}
    return sizes


class Study:
    def __init__(self, args: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self.args, self.started = args, time.monotonic()
        # Only the workers import torch, so they all start at once.
        build = importlib.import_module, "convergence_worker"
        self.workers = {variant: stack.enter_context(Worker(*build)) for variant in args.variants}
        self.jobs = [(variant, seed, False) for seed in range(args.seeds) for variant in args.variants]
        # After the first seed, so that running out of time costs a repeat and not the only run of its kind.
        first = len(args.variants)
        self.jobs[first:first] = [(variant, 0, True) for variant in args.variants if args.shocks and variant in SHOCKED]
        names = "width", "layers", "context", "batch", "experts", "compile", "lr", "held_out_tokens", "device"
        self.results: dict[str, Any] = {"settings": {name: getattr(args, name) for name in names}}
        self.results |= {"runs": [], "missing": []}

    def left(self) -> float:
        return self.args.seconds - (time.monotonic() - self.started)

    def log(self, message: str) -> None:
        print(f"[{time.monotonic() - self.started:5.1f} s] {message}", flush=True)

    def save(self) -> None:
        partial = self.args.out.with_name(f"{self.args.out.name}.partial")
        partial.write_text(json.dumps(self.results))
        partial.replace(self.args.out)

    def leave_out(self, variant: str, error: WorkerError) -> None:
        """The variant's process may be hung or broken, so its other runs go too."""
        reason = "out of time" if str(error) == TIMED_OUT else str(error)
        self.log(f"{variant} stops here: {reason}")
        self.results["missing"] += [{"variant": variant, "seed": seed, "shocks": shocks, "reason": reason}
                                    for name, seed, shocks in self.jobs if name == variant]  # fmt: skip
        self.jobs = [job for job in self.jobs if job[0] != variant]
        self.workers.pop(variant).stop()
        self.save()

    def collect(self, variants: Iterable[str]) -> dict[str, Any]:
        """The answers of the variants that gave one. The others are left out."""
        answers = {}
        for variant in list(variants):
            try:
                answers[variant] = self.workers[variant].receive(self.left())
            except WorkerError as error:
                self.leave_out(variant, error)
        return answers

    def call(self, variant: str, function: str) -> dict[str, Any]:
        self.workers[variant].send(function)
        return self.collect([variant])

    def start(self, folder: Path, command: str) -> None:
        for worker in self.workers.values():
            worker.send("describe", command, self.args.device)
        self.results["text"] = write_texts(folder, int(self.args.text_megabytes * 1e6))
        self.log(f"bytes of text: {self.results['text']}")
        self.results["machine"] = next(iter(self.collect(self.workers).values()), None)
        for variant, worker in self.workers.items():
            worker.send("start", folder, self.results["settings"], variant)
        self.collect(self.workers)

    def choose_steps(self) -> int:
        timings: dict[str, tuple[float, float]] = {}
        for variant in list(self.workers):
            timings |= self.call(variant, "time_parts")
        self.results["seconds_of_step_and_evaluations"] = timings
        self.log("a step takes " + ", ".join(f"{name} {1e3 * one[0]:.2f} ms" for name, one in timings.items()))
        usable = TIME_USED * self.left() - sum(timings[job[0]][1] + SECONDS_BETWEEN_RUNS for job in self.jobs)
        in_time = int(usable / sum(timings[job[0]][0] for job in self.jobs)) if self.jobs else 0
        one_pass = self.results["text"]["code"]["train"] // (self.args.context + 1) // self.args.batch
        return max(FEWEST_STEPS, min(in_time, one_pass))

    def prepare_next(self, variant: str, steps: int) -> None:
        if job := next((job for job in self.jobs if job[0] == variant), None):
            self.workers[variant].send("prepare", *job[1:], steps)

    def run_all(self, steps: int) -> None:
        self.results["settings"]["steps"] = steps
        self.log(f"{len(self.jobs)} runs of {steps} steps")
        for variant in self.workers:
            self.prepare_next(variant, steps)
        while self.jobs:
            variant = self.jobs[0][0]
            prepared = self.collect([variant])
            if prepared and (run := self.call(variant, "finish").get(variant)):
                self.jobs.pop(0)
                self.prepare_next(variant, steps)
                self.results["runs"].append(run)
                self.save()
                self.log(f"{variant}, seed {run['seed']}{', shocks' * run['shocks']}: {run['loss']:.4f}")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--out", type=Path, help="train, and write the results here after each run")
    mode.add_argument("--report", type=Path, help="print the table from such results")
    add("--chart", type=Path, help="also draw the chart, as .png or .svg")
    add("--seconds", type=float, default=225, help="for everything, start-up included")
    add("--steps", type=int, help="default: as many as fit, up to one pass over the text")
    add("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--experts", type=int, default=0, help="a mixture of so many experts, of which a token takes two")
    add("--compile", action="store_true", help="torch.compile each layer, which pays for large models")
    add("--no-shocks", dest="shocks", action="store_false", help="leave out the runs with shocks")
    add("--lr", type=float, default=1e-3)
    add("--text-megabytes", type=float, default=40)
    # A short context makes the loss fall smoothly. With a long one, it depends on when each seed learns to copy.
    sizes = {"seeds": 3, "width": 384, "layers": 4, "context": 64, "batch": 128, "held-out-tokens": 1 << 20}
    for name, default in sizes.items():
        add(f"--{name}", type=int, default=default)
    args = parser.parse_args(argv)
    for name, value in vars(args).items():
        if type(value) in (int, float) and name != "experts" and not value > 0:
            parser.error(f"--{name.replace('_', '-')} is {value}; it must be positive")
    if args.width % 64 or (args.steps or FEWEST_STEPS) < FEWEST_STEPS:
        parser.error(f"--width must be a multiple of 64, and --steps at least {FEWEST_STEPS}")
    if args.experts < 2 and args.experts != 0:
        parser.error(f"--experts is {args.experts}; it must be at least 2, or 0 for a dense model")
    args.variants = list(dict.fromkeys(args.variants))
    return args


def main(argv: Sequence[str]) -> int:
    args = parse(argv)
    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            study = Study(args, stack)
            study.start(Path(folder), command_line("convergence.py", argv, args.out))
            study.run_all(args.steps or study.choose_steps())
    results = json.loads((args.out or args.report).read_text())
    print(markdown(results))
    if args.chart and results["runs"]:
        draw(results, args.chart)
    return 1 if results["missing"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
