"""Beyond language models in training: generation, diffusion transformers, encoders and a hand-written GPT.

python benchmarks/breadth.py --out breadth.json
python benchmarks/breadth.py generate_1 own_gpt:bf16,ours --batch 0.25 --kernels
python benchmarks/breadth.py --render breadth.json        (needs no GPU)
"""

from __future__ import annotations

import argparse
import functools
import sys
import warnings
from typing import Any

import torch
import turns
from breadth_plan import CONTENDERS, WORKLOADS, Size
from tables import Report, Rows, by_workload, failures, provenance
from torch import nn
from turns import kernel_times, median_time

import fp8autocast as fp8
from fp8autocast.profiler import options, run

SMALLEST = 1024  # of the layers that torchao gets, which slows down narrower ones


def _is_worth_torchao(module: nn.Module, name: str) -> bool:
    is_inner = not any(part in name for part in ("lora_", "lm_head", "norm", "embed"))
    return isinstance(module, nn.Linear) and is_inner and min(module.weight.shape) >= SMALLEST


def with_torchao(model: nn.Module, trains: bool) -> None:
    from torchao import float8, quantization

    if trains:
        float8.convert_to_float8_training(model, module_filter_fn=_is_worth_torchao)
    else:
        # By default it turns on Inductor's search for kernel settings, which takes minutes and which no other gets.
        settings = {"granularity": quantization.PerRow(), "set_inductor_config": False}
        config = quantization.Float8DynamicActivationFloat8WeightConfig(**settings)
        quantization.quantize_(model, config, _is_worth_torchao)


class Entrant:
    def __init__(self, workload: str, contender: str, size: Size, device: torch.device, room: Any) -> None:
        warnings.simplefilter("ignore")
        self.work, self.who, self.size, self.device = WORKLOADS[workload], CONTENDERS[contender], size, device

    @functools.cached_property
    def case(self) -> Any:
        torch.manual_seed(0)
        with self.device:
            case = self.work.build(self.size)
        model = case.model.to(torch.bfloat16).train(self.work.trains)
        if self.who.library == "torchao":
            with_torchao(model, self.work.trains)
        elif self.who.library == "fp8autocast":
            fp8.always_fp8(model) if self.work.trains else fp8.quantize_model_fp8(model)
        for block in case.blocks if self.who.compiles else ():
            block.compile(dynamic=False)
        return case

    def step(self) -> None:
        with torch.set_grad_enabled(self.work.trains):
            y = self.case.call()
        if self.work.trains:
            y.backward(y.detach())
            self.case.model.zero_grad()

    def prepare(self) -> None:
        """Beside the other processes."""
        self.step()
        torch.cuda.empty_cache()

    def measure(self, args: Any, _: object) -> tuple[str, dict[str, Any]]:
        row = median_time(self.step, self.device, args.rounds, args.seconds)
        return run.device_name(self.device), row | kernel_times(self.step, self.device)


def parse(argv: list[str]) -> argparse.Namespace:
    parser = turns.parser_of(__doc__, WORKLOADS, CONTENDERS)
    turns.add_timing_options(parser, rounds=5, seconds=0.3)
    parser.add_argument("--batch", type=float, default=1.0, help="multiplies the tokens of a call (default: 1)")
    args = parser.parse_args(argv)
    options.require_timing(args.rounds, args.seconds)
    args.pairs = turns.chosen_pairs(args.runs, {name: one.contenders for name, one in WORKLOADS.items()}, CONTENDERS)
    return args


def _cell(rows: Rows, name: str) -> str:
    row, peers = rows.get(name, {}), [rows[one]["ms"] for one in ("bf16", "bf16_eager") if "ms" in rows.get(one, {})]
    if "ms" not in row:
        return "failed" if row else ""
    return f"{row['ms']:.1f}" + (f" ({min(peers) / row['ms']:.2f}x)" if peers else "")


def markdown(report: Report) -> str:
    runs = report["workloads"].values()
    body = [[who.title, *(_cell(rows, name) for rows in runs)] for name, who in CONTENDERS.items()]
    return "\n\n".join([provenance(report), by_workload(report["workloads"], body), *failures(report)])


def main(argv: list[str]) -> int:
    def case(name: str, team: list[str], shrink: int) -> tuple[Any, ...]:
        return Entrant, name, team[0], Size(parse(argv).batch, shrink > 1)

    return turns.main(turns.Benchmark("breadth.py", parse, case, markdown), argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
