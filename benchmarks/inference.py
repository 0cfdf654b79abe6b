"""Prefill and decode of a stack of Hugging Face Llama layers: bf16, torchao row-wise, and both of our schemes.

    python benchmarks/inference.py [--out FILE.json] [--only NAME,NAME]
    python benchmarks/inference.py --render FILE.json        (needs no GPU)

Every layer is compiled; a decode step is then captured in one CUDA graph, and reads a full cache of --context tokens.
Each contender and workload compiles in its own process. They then take the GPU one at a time, in rounds, so that they
share the card's power and clock state. `--tiny` runs the same code at a toy size, on the CPU if there is no GPU.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import inspect
import math
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import tables
import torch
from harness import Worker, WorkerError, share_cores
from torch import Tensor, nn

import fp8autocast as fp8
from fp8autocast.profiler import timing
from fp8autocast.profiler.run import device_name

Row = dict[str, Any]

BF16 = torch.bfloat16
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
WORKLOADS = {"prefill": (4, 2048), "decode_1": (1, 1), "decode_32": (32, 1)}  # sequences, new tokens in each
ROUNDS, ROUND_SECONDS, PATIENCE_SECONDS, ANSWER_SECONDS = 5, 0.15, 240, 30


class FullCache:
    """One layer's keys and values. Each step writes the last position and attends to all, so it needs no mask."""

    def __init__(self, config: Any, batch: int, context: int) -> None:
        shape = batch, config.num_key_value_heads, context, config.head_dim
        self.keys, self.values = torch.randn(shape, dtype=BF16), torch.randn(shape, dtype=BF16)
        self.position = torch.tensor([context - 1])

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self.position, keys), self.values.index_copy_(2, self.position, values)


class Decoder(nn.Module):
    """The layers alone, without embedding and head, prepared for one workload."""

    def __init__(self, args: argparse.Namespace, batch: int, tokens: int) -> None:
        from transformers import LlamaConfig
        from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

        super().__init__()
        config = LlamaConfig(**(TINY if args.tiny else LLAMA_8B), attn_implementation="sdpa")
        self.layers = nn.ModuleList(LlamaDecoderLayer(config, 0).to(BF16) for _ in range(args.layers))
        self.input = torch.randn(batch, tokens, config.hidden_size, dtype=BF16)
        positions = torch.arange(tokens)[None] + (args.context - 1 if tokens == 1 else 0)
        self.rotary = LlamaRotaryEmbedding(config)(self.input, positions)
        keyword = "cache" if "cache" in inspect.signature(LlamaDecoderLayer.forward).parameters else "past_key_values"
        self.caches = [{keyword: FullCache(config, batch, args.context)} if tokens == 1 else {} for _ in self.layers]

    def forward(self, x: Tensor) -> Tensor:
        for layer, cache in zip(self.layers, self.caches, strict=True):
            x = layer(x, position_embeddings=self.rotary, **cache)
        return x


def torchao_rowwise(model: Decoder) -> None:
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    quantize_(model, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))


def ours_static(model: Decoder) -> None:
    fp8.convert(model)
    with fp8.fp8_autocast(calibrating=True):
        model(model.input)
    fp8.quantize_model_fp8(model, "static")


CONTENDERS: dict[str, Callable[[Decoder], object]] = {
    "bf16": lambda model: None,
    "torchao_rowwise": torchao_rowwise,
    "ours_rowwise": fp8.quantize_model_fp8,
    "ours_static": ours_static,
}


def held_bytes(model: nn.Module) -> int:
    """Of parameters and buffers, through tensor subclasses, each storage once."""
    sizes, tensors = {}, [*model.parameters(), *model.buffers()]
    for tensor in tensors:
        if hasattr(tensor, "__tensor_flatten__"):
            tensors += [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        else:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    return sum(sizes.values())


def allocated() -> int:
    gc.collect()
    return torch.cuda.memory_allocated() if torch.cuda.is_available() else 0


def graphed(run: Callable[[], Tensor]) -> Callable[[], object]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        output = run()
    # The graph reads the model's tensors by address, so the step must keep them alive.
    return lambda: (graph.replay(), output, run)[1]


class Entry:
    """One contender on one workload, in a worker process. Each method gives fields of its row."""

    def prepare(self, args: argparse.Namespace, contender: str, workload: str) -> Row:
        warnings.simplefilter("ignore")
        torch.set_grad_enabled(False)
        on_gpu, (batch, tokens) = DEVICE.type == "cuda", WORKLOADS[workload]
        torch.manual_seed(0)
        with DEVICE:
            model = Decoder(args, batch, min(tokens, 16) if args.tiny else tokens).eval()
        exact, bf16_bytes, before = model(model.input).float(), held_bytes(model), allocated()
        CONTENDERS[contender](model)
        row = {"weights": held_bytes(model) / bf16_bytes, "weights_allocated": 1 + (allocated() - before) / bf16_bytes}
        for layer in model.layers:
            layer.compile(dynamic=False, fullgraph=True)
        run = functools.partial(model, model.input)
        run()
        self.step: Callable[[], Any] = graphed(run) if on_gpu and tokens == 1 else run
        row["error"] = ((self.step().float() - exact).norm() / (exact - model.input).norm()).item()
        if on_gpu:
            torch.cuda.empty_cache()
        return row

    def time(self, count: int) -> Row:
        self.step()  # untimed, because the GPU comes from another process
        timing.synchronize(DEVICE)
        return {"ms": timing.time_steps(self.step, DEVICE, count)}

    def kernels(self, count: int = 5) -> Row:
        """Launches and microseconds per step, by kernel, slowest first."""
        kind = DEVICE.type.upper()
        with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
            for _ in range(count):
                self.step()
            timing.synchronize(DEVICE)
        times: dict[str, list[float]] = {}
        for event in profile.events():
            if event.device_type.name == kind:
                times.setdefault(event.name[:120], []).append(event.time_range.elapsed_us())
        rows = ({"name": k, "launches": len(us) / count, "us": round(sum(us) / count, 1)} for k, us in times.items())
        return {"kernels": sorted(rows, key=lambda row: -row["us"])}


def collect(worker: Worker, row: Row, seconds: float = ANSWER_SECONDS) -> None:
    """Adds a worker's answer to its row. One that fails is stopped, which frees its memory for the others."""
    try:
        row |= worker.receive(seconds)
    except WorkerError as error:
        row.setdefault("failed", str(error))
        worker.stop()


def measure(workers: dict[str, Worker], rows: dict[str, Row]) -> None:
    turns: dict[str, list[float]] = {name: [] for name in rows}

    def turn(name: str, count: int) -> float:
        workers[name].send("time", count)
        collect(workers[name], rows[name])
        turns[name].append(rows[name].pop("ms", math.inf))
        return turns[name][-1]

    results = timing.race({name: functools.partial(turn, name) for name in rows}, ROUNDS, ROUND_SECONDS)
    for name, row in rows.items():
        if "failed" not in row:  # the turns before the rounds only chose the number of steps
            row |= {"rounds_ms": turns[name][-ROUNDS:], "ms": results[name]["ms"]}
    for name, row in rows.items():
        if "ms" in row:
            row["speedup"] = rows.get("bf16", {}).get("ms", math.nan) / row["ms"]
        figures = (f"{key}={value:.3f}" for key, value in row.items() if isinstance(value, float))
        print(f"  {name:16}", *figures, row.get("failed", ""), flush=True)


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = tables.parser_for(__doc__)
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(CONTENDERS))
    parser.add_argument("--workloads", type=lambda text: text.split(","), default=list(WORKLOADS))
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--context", type=int, default=512, help="cached tokens in each decoded sequence")
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args(argv)
    if unknown := set(args.only) - set(CONTENDERS) | set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join([*CONTENDERS, *WORKLOADS])}")
    if not (args.tiny or args.render or fp8.is_fp8_available()[0]):
        parser.error(f"{fp8.is_fp8_available()[1]}; pass --tiny to try the script")
    return args


def benchmark(args: argparse.Namespace) -> tables.Report:
    began = time.monotonic()
    share_cores(compile_threads=1)
    table: dict[str, dict[str, Row]] = {workload: {name: {} for name in args.only} for workload in args.workloads}
    jobs = [(workload, name) for workload, rows in table.items() for name in rows]
    with contextlib.ExitStack() as stack:
        workers = {job: stack.enter_context(Worker(Entry)) for job in jobs}
        for (workload, name), worker in workers.items():
            worker.send("prepare", args, name, workload)
        for (workload, name), worker in workers.items():
            collect(worker, table[workload][name], began + PATIENCE_SECONDS - time.monotonic())
        print(f"compiled after {time.monotonic() - began:.0f} s", flush=True)
        for workload, rows in table.items():
            print(workload)
            measure({name: workers[workload, name] for name in rows}, rows)
        # Last, because a profiler that was once attached slows every later launch.
        for (workload, name), worker in workers.items():
            worker.send("kernels")
            collect(worker, table[workload][name])
    return {"device": device_name(DEVICE), "layers": args.layers, "context": args.context, "workloads": table}


def markdown(report: tables.Report) -> str:
    def cell(row: Row) -> str:
        return f"{row['ms']:.3g} ({row['speedup']:.2f}x)" if "ms" in row else row["failed"]

    workloads, body = report["workloads"], []
    for name, first in next(iter(workloads.values())).items():
        weights = f"{first['weights']:.2f}x" if "weights" in first else ""
        body.append([f"`{name}`", weights, *(cell(rows[name]) for rows in workloads.values())])
    titles = ["Milliseconds", "Weights' memory", *(f"`{name}`" for name in workloads)]
    return f"{tables.origin(report)}\n\n{tables.table(titles, body)}"


def main(argv: list[str]) -> None:
    args = parse_arguments(argv)
    tables.publish(__file__, argv, args, functools.partial(benchmark, args), markdown)


if __name__ == "__main__":
    main(sys.argv[1:])
