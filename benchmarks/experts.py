"""One layer of experts, against transformers' compiled `grouped_mm` in bf16. Needs a GPU.

    python benchmarks/experts.py [WORKLOAD ...] [--kernels] [--out experts.json]
    python benchmarks/experts.py --render experts.json        (needs no GPU)

Training is forward + backward. The other workloads are frozen, and decode in a CUDA graph.
The routing is uneven: the busiest expert gets several times the median's tokens.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from tables import Report, origin, parse_for_gpu, parser_for, publish, table
from torch import Tensor
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import fp8autocast as fp8
from fp8autocast.profiler import timing, tracing
from fp8autocast.profiler.breakdown import breakdown
from fp8autocast.profiler.results import kernel_table

# Experts, their two widths, a token's choices, and tokens.
WORKLOADS = {
    "qwen3_30b": (128, 2048, 768, 8, 16384),
    "qwen3_30b_short": (128, 2048, 768, 8, 4096),
    "mixtral": (8, 4096, 14336, 2, 8192),
}
FROZEN = {name: (128, 2048, 768, 8, tokens) for name, tokens in dict(prefill=8192, decode_1=1, decode_32=32).items()}
DEVICE = torch.device("cuda")


def step_of(module: Any, inputs: tuple[Tensor, ...], block: Callable[[], Any]) -> Callable[[], None]:
    leaves, dy = [inputs[0], inputs[2], *module.parameters()], torch.randn_like(inputs[0])

    def step() -> None:
        with block():
            y = module(*inputs)
        torch.autograd.grad(y, leaves, dy)

    return step


def layer(count: int, width: int, hidden: int, choices: int, tokens: int) -> tuple[Any, tuple[Tensor, ...]]:
    torch.manual_seed(0)
    config = Qwen3MoeConfig(hidden_size=width, moe_intermediate_size=hidden, num_experts=count)
    config._experts_implementation = "grouped_mm"
    with DEVICE:
        plain = Qwen3MoeExperts(config).bfloat16()
        weights, indices = (torch.randn(tokens, count) + 0.4 * torch.randn(count)).softmax(1).topk(choices)
        inputs = torch.randn(tokens, width).bfloat16().requires_grad_(), indices, weights.bfloat16().requires_grad_()
    for weight in plain.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    return plain, inputs


def forward_of(module: Any, inputs: tuple[Tensor, ...]) -> Callable[[], Any]:
    step = torch.no_grad()(functools.partial(module, *inputs))
    if len(inputs[0]) > 1024:
        return step
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return lambda held=step: graph.replay()  # type: ignore[misc]


def frozen_contenders(plain: Any, inputs: tuple[Tensor, ...]) -> dict[str, Callable[[], Any]]:
    steps = {"bf16, compiled": forward_of(torch.compile(plain, dynamic=False), inputs)}
    for scheme in ("rowwise", "blockwise"):
        fp8.quantize_model_fp8(frozen := copy.deepcopy(plain), scheme)
        steps[f"`{scheme}`, eager"] = forward_of(frozen, inputs)
    return steps


def contenders(plain: Any, inputs: tuple[Tensor, ...]) -> dict[str, Callable[[], Any]]:
    ours, kept = fp8.convert(copy.deepcopy(plain)), functools.partial(fp8.fp8_autocast, is_first_microbatch=False)
    return {
        "bf16, compiled": step_of(torch.compile(plain, dynamic=False), inputs, contextlib.nullcontext),
        "fp8autocast, eager": step_of(ours, inputs, fp8.fp8_autocast),
        "fp8autocast, compiled": step_of(torch.compile(ours, dynamic=False), inputs, fp8.fp8_autocast),
        "fp8autocast, eager, cached weights": step_of(ours, inputs, kept),
    }


def measure(args: argparse.Namespace) -> Report:
    report: Report = {"device": torch.cuda.get_device_name(), "training": {}, "frozen": {}}
    traces = []
    for kind, workloads, make in (("training", WORKLOADS, contenders), ("frozen", FROZEN, frozen_contenders)):
        for name in [name for name in workloads if name in (args.workloads or workloads)]:
            steps: dict[str, Any] = make(*layer(*workloads[name]))
            timers = {title: functools.partial(timing.time_steps, step, DEVICE) for title, step in steps.items()}
            report[kind][name] = {title: row["ms"] for title, row in timing.race(timers, 5, 0.2).items()}
            traces += list(steps.values())[1:2] * args.kernels
    for step in traces:  # last, because launches stay slower after tracing
        print(kernel_table(breakdown(tracing.record(step, DEVICE, 3), 3, True, 2)["kernels"], 16))
    return report


def markdown(report: Report) -> str:
    parts = [origin(report)]
    for kind, heading in (("training", "Forward + backward, ms"), ("frozen", "Frozen, ms")):
        results = report[kind]
        body = [
            [title, *(f"{ms[title]:.3g} ({ms['bf16, compiled'] / ms[title]:.2f}x)" for ms in results.values())]
            for title in next(iter(results.values()), ())
        ]
        parts += [table([heading, *(f"`{name}`" for name in results)], body)] if results else []
    return "\n\n".join(parts)


def main(argv: list[str]) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("workloads", nargs="*", choices=[*WORKLOADS, *FROZEN, []])
    parser.add_argument("--kernels", action="store_true", help="print the kernels of our eager step")
    args = parse_for_gpu(parser, argv)
    publish(__file__, argv, args, functools.partial(measure, args), markdown)


if __name__ == "__main__":
    main(sys.argv[1:])
