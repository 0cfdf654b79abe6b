"""Prefill and decode of a stack of Hugging Face Llama layers: bf16, torchao row-wise, and both of our schemes.

    python benchmarks/inference.py [--out FILE.json] [--only NAME,NAME]

Every layer is compiled; a decode step is then captured in one CUDA graph, and reads a full cache of --context tokens.
Each contender and workload compiles in its own process. They then take the GPU one at a time, in rounds, so that they
share the card's power and clock state. `--tiny` runs the same code at a toy size, on the CPU if there is no GPU.
"""

from __future__ import annotations

import argparse
import gc
import inspect
import json
import multiprocessing
import os
import statistics
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fp8autocast as fp8

BF16 = torch.bfloat16
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
WORKLOADS = {"prefill": (4, 2048), "decode_1": (1, 1), "decode_32": (32, 1)}  # sequences, new tokens in each
ROUNDS, ROUND_SECONDS, PATIENCE_SECONDS = 5, 0.15, 240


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


def prepare(args: argparse.Namespace, contender: str, workload: str) -> tuple[Callable[[], Any], dict[str, Any]]:
    on_gpu, (batch, tokens) = torch.cuda.is_available(), WORKLOADS[workload]
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        model = Decoder(args, batch, min(tokens, 16) if args.tiny else tokens).eval()
    exact, bf16_bytes, before = model(model.input).float(), held_bytes(model), allocated()
    CONTENDERS[contender](model)
    facts = {"weights": held_bytes(model) / bf16_bytes, "weights_allocated": 1 + (allocated() - before) / bf16_bytes}
    for layer in model.layers:
        layer.compile(dynamic=False, fullgraph=True)

    def run() -> Tensor:
        return model(model.input)

    run()
    step: Callable[[], Any] = graphed(run) if on_gpu and tokens == 1 else run
    facts["error"] = ((step().float() - exact).norm() / (exact - model.input).norm()).item()
    if on_gpu:
        torch.cuda.empty_cache()
    return step, facts


def milliseconds(step: Callable[[], object], count: int) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    step()
    wait()
    began = time.perf_counter()
    for _ in range(count):
        step()
    wait()
    return (time.perf_counter() - began) * 1e3 / count


def kernels(step: Callable[[], object], count: int = 5) -> list[dict[str, Any]]:
    """Launches and microseconds per step, by kernel, slowest first."""
    kind = "CUDA" if torch.cuda.is_available() else "CPU"
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
        milliseconds(step, count - 1)
    times: dict[str, list[float]] = {}
    for event in profile.events():
        if event.device_type.name == kind:
            times.setdefault(event.name[:120], []).append(event.time_range.elapsed_us())
    rows = [{"name": name, "launches": len(us) / count, "us": round(sum(us) / count, 1)} for name, us in times.items()]
    return sorted(rows, key=lambda row: -row["us"])


def serve(args: argparse.Namespace, contender: str, workload: str, pipe: Connection) -> None:
    """A worker: compiles, then answers requests until its pipe closes."""
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    try:
        step, facts = prepare(args, contender, workload)
        pipe.send(facts)
        count = 0
        while True:
            request = pipe.recv()
            count = count or max(3, int(ROUND_SECONDS * 1e3 / milliseconds(step, 3)))
            pipe.send({"ms": milliseconds(step, count)} if request == "time" else {"kernels": kernels(step)})
    except EOFError:
        return
    except Exception as error:
        traceback.print_exc()
        pipe.send({"failed": repr(error)[:300]})


def ask(pipe: Connection, request: str | None, row: dict[str, Any], seconds: float = 30) -> None:
    """Adds a worker's answer to its row."""
    if "failed" in row:
        return
    try:
        if request:
            pipe.send(request)
        row |= pipe.recv() if pipe.poll(max(seconds, 0)) else {"failed": "no answer in time"}
    except (EOFError, OSError):
        row["failed"] = "the process died"


def measure(pipes: dict[str, Connection], rows: dict[str, dict[str, Any]]) -> None:
    for _ in range(ROUNDS):
        for name, row in rows.items():
            ask(pipes[name], "time", row)
            if "ms" in row:
                row.setdefault("rounds_ms", []).append(row.pop("ms"))
    for row in rows.values():
        if "rounds_ms" in row:
            row["ms"] = statistics.median(row["rounds_ms"])
    for name, row in rows.items():
        if "ms" in row:
            row["speedup"] = rows.get("bf16", {}).get("ms", float("nan")) / row["ms"]
        figures = (f"{key}={value:.3f}" for key, value in row.items() if isinstance(value, float))
        print(f"  {name:16}", *figures, row.get("failed", ""), flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(CONTENDERS))
    parser.add_argument("--workloads", type=lambda text: text.split(","), default=list(WORKLOADS))
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--context", type=int, default=512, help="cached tokens in each decoded sequence")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    if unknown := set(args.only) - set(CONTENDERS) | set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join([*CONTENDERS, *WORKLOADS])}")
    if not args.tiny and not fp8.is_fp8_available()[0]:
        parser.error(f"{fp8.is_fp8_available()[1]}; pass --tiny to try the script")
    return args


def main() -> None:
    args, began = parse_arguments(), time.monotonic()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the workers already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    spawn, workers = multiprocessing.get_context("spawn"), []
    pipes: dict[str, dict[str, Any]] = {workload: {} for workload in args.workloads}
    table: dict[str, dict[str, dict[str, Any]]] = {workload: {name: {} for name in args.only} for workload in pipes}
    jobs = [(workload, name) for workload in pipes for name in args.only]
    for workload, name in jobs:
        pipes[workload][name], theirs = spawn.Pipe()
        workers.append(spawn.Process(target=serve, args=(args, name, workload, theirs), daemon=True))
        workers[-1].start()
        theirs.close()
    for workload, name in jobs:
        ask(pipes[workload][name], None, table[workload][name], began + PATIENCE_SECONDS - time.monotonic())
    print(f"compiled after {time.monotonic() - began:.0f} s", flush=True)
    for workload, rows in table.items():
        print(workload)
        measure(pipes[workload], rows)
    # Last, because a profiler that was once attached slows every later launch.
    for workload, name in jobs:
        ask(pipes[workload][name], "kernels", table[workload][name])
    if args.out:
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
        facts = {"device": device, "torch": torch.__version__, "layers": args.layers, "context": args.context}
        args.out.write_text(json.dumps(facts | {"workloads": table}, indent=1))
    for workload, name in jobs:
        pipes[workload][name].close()
    for worker in workers:
        worker.join(1)
        worker.kill()


if __name__ == "__main__":
    main()
