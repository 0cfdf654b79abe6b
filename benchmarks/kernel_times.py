"""The casts against the card's streaming bandwidth, the scale update, and the host's time per layer.

python benchmarks/kernel_times.py [--out kernel_times.json]
python benchmarks/kernel_times.py --render kernel_times.json        (needs no GPU)
"""

from __future__ import annotations

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from tables import Report, origin, parse_for_gpu, parser_for, publish, table
from torch import Tensor, nn

import fp8autocast as fp8
from fp8autocast.kernels.cast import ScaleAccess, cast_tensor
from fp8autocast.kernels.enums import ActivationKind, Granularity, Policy, Slot
from fp8autocast.kernels.line_cast import cast_lines
from fp8autocast.kernels.norm import norm_backward_op, norm_op
from fp8autocast.kernels.producers import Activation, Producer, activation_grad, activation_of, norm_of
from fp8autocast.kernels.quantized import CastOutputs
from fp8autocast.kernels.update import update_op
from fp8autocast.scaling.tables import DeviceScales

DEVICE = torch.device("cuda")
TOKENS, WIDTH, HIDDEN = 8192, 4096, 14336
ONE_WAY, BOTH, WITH_HIDDEN = CastOutputs(), CastOutputs(data_t=True), CastOutputs(data_t=True, hidden_t=True)


def device_seconds(work: Callable[[], object], repeats: int = 10) -> float:
    """Replayed from a CUDA graph, so that the host's time is left out."""
    work()
    graph, samples = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            work()
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1e3 / repeats)
    return statistics.median(samples)


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def guarded(x: Producer, outputs: CastOutputs, scale: float = 8.0) -> Callable[[], Any]:
    slots, row = DeviceScales(1, DEVICE).forward.slots, torch.zeros(1, dtype=torch.int32, device=DEVICE)
    slots[..., Slot.SCALE], slots[..., Slot.TARGET] = scale, 448.0
    return partial(cast_tensor, x, outputs, 0, Policy.GUARDED, 448.0, ScaleAccess(slots, slots, row))


def by_lines(x: Producer, outputs: CastOutputs, granularity: int = Granularity.BLOCK_1X128) -> Callable[[], Any]:
    return partial(cast_lines, x, outputs, 0, granularity, True)


def casts() -> Iterator[tuple[str, int, Callable[[], Any]]]:
    """Each with the bytes it must move if it reads its inputs once."""
    big, x, pre, weight = random(TOKENS, HIDDEN), random(TOKENS, WIDTH), random(TOKENS, 2 * HIDDEN), random(WIDTH)
    size, plain, swiglu = big.numel(), Producer([big]), Activation(ActivationKind.SILU, gated=True)
    yield "guarded cast, both orientations", 4 * size, guarded(plain, BOTH)
    yield "guarded cast, one orientation", 3 * size, guarded(plain, ONE_WAY)
    yield "guarded cast that is repaired", 4 * size, guarded(plain, BOTH, 1e4)
    yield "tensorwise cast", 4 * size, partial(cast_tensor, plain, BOTH, 0, Policy.CURRENT, 448.0)
    lines = Granularity.ROW, Granularity.BLOCK_1X128, Granularity.BLOCK_128X128, Granularity.MX
    for name, granularity in zip(("rowwise", "1 x 128", "128 x 128", "MX"), lines, strict=True):
        yield f"{name} cast", 4 * size, by_lines(plain, BOTH, granularity)
    forward = guarded(activation_of(pre, swiglu), ONE_WAY)
    yield "SwiGLU + cast", 5 * size, forward
    yield (
        "SwiGLU backward + cast",
        11 * size,
        guarded(activation_grad(pre, big, swiglu, None, forward().matrix.scale), WITH_HIDDEN),
    )
    yield "SwiGLU + 1 x 128 cast", 5 * size, by_lines(activation_of(pre, swiglu), ONE_WAY)
    yield (
        "SwiGLU backward + 1 x 128 cast",
        11 * size,
        by_lines(activation_grad(pre, big, swiglu, None, None), WITH_HIDDEN),
    )
    norm = partial(norm_op, x, None, weight, None, 1e-6, False, False)
    dy, stats, _ = norm()
    yield "RMSNorm", 4 * x.numel(), norm
    yield "RMSNorm + cast", 4 * x.numel(), guarded(norm_of(x, stats, weight, None, False), BOTH)
    yield (
        "RMSNorm backward",
        6 * x.numel(),
        partial(norm_backward_op, dy, None, x, stats, weight, False, False, True, False, x.dtype),
    )


def streaming_rate() -> float:
    source = random(1 << 29)
    return 4 * source.numel() / device_seconds(partial(torch.neg, source, out=torch.empty_like(source)), 3)


def update_seconds() -> float:
    tables = DeviceScales(1000, DEVICE)
    state = tables.forward.slots, tables.forward.history, tables.backward.slots, tables.backward.history

    def fill() -> None:  # or the update would pass over every slot
        for slots in state[::2]:
            slots[..., Slot.AMAX].fill_(1)

    def update() -> None:
        fill()
        update_op(*state, None, 448.0, 57344.0, False, False)

    return device_seconds(update) - device_seconds(fill)


def host_seconds(layers: int = 64) -> dict[str, float]:
    def stack() -> nn.Module:
        return nn.Sequential(*(nn.Linear(256, 256, device=DEVICE, dtype=torch.bfloat16) for _ in range(layers)))

    sides = {"nn.Linear": (stack(), contextlib.nullcontext), "fp8.Linear": (fp8.convert(stack()), fp8.fp8_autocast)}
    x, grad = random(256, 256).requires_grad_(), random(256, 256)
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(40):
        for name, (model, context) in sides.items():
            model.zero_grad()
            torch.cuda.synchronize()
            start = time.perf_counter()
            with context():
                y = model(x)
            y.backward(grad)
            samples[name].append((time.perf_counter() - start) / layers)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def measure() -> Report:
    kernels = {name: {"bytes": size, "seconds": device_seconds(work)} for name, size, work in casts()}
    figures = {"bytes_per_second": streaming_rate(), "update_seconds": update_seconds(), "host_seconds": host_seconds()}
    return {"device": torch.cuda.get_device_name(), "kernels": kernels} | figures


def markdown(report: Report) -> str:
    streaming, (plain, ours), body = report["bytes_per_second"], report["host_seconds"].values(), []
    for name, row in report["kernels"].items():
        rate = row["bytes"] / row["seconds"]
        body.append([name, f"{row['seconds'] * 1e6:.0f}", f"{rate / 1e12:.2f}", f"{rate / streaming:.0%}"])
    return (
        f"{origin(report)} An elementwise kernel streams {streaming / 1e12:.2f} TB/s.\n\n"
        f"{table(['Kernel', 'Microseconds', 'TB/s', 'Of the streaming rate'], body)}\n\n"
        f"The update of 1,000 layers with a history of 1024 is one launch of {report['update_seconds'] * 1e6:.1f} "
        f"microseconds.\nThe host spends {ours * 1e6:.0f} microseconds on a 256 x 256 layer's forward and backward, "
        f"{ours / plain:.2f}x the {plain * 1e6:.0f} of `nn.Linear`."
    )


def main(argv: list[str]) -> None:
    args = parse_for_gpu(parser_for(__doc__), argv)
    publish(__file__, argv, args, measure, markdown)


if __name__ == "__main__":
    main(sys.argv[1:])
