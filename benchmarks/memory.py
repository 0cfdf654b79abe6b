"""What training costs in memory, and how large a Llama trains on one GPU.

python benchmarks/memory.py table      # bytes for each weight and each token; needs no GPU
python benchmarks/memory.py largest    # adds layers until memory runs out
"""

from __future__ import annotations

import argparse
import copy
import gc
import json
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import torch
import transformers
from torch import Tensor, nn
from torchao.optim import AdamW8bit

import fp8autocast as fp8

GIB = 2**30


@dataclass(frozen=True)
class Shape:
    width: int
    vocabulary: int = 128256

    def config(self, layers: int) -> Any:
        """Llama 3's proportions: a width of 4,096 is the 8B model's, and 8,192 the 70B model's."""
        heads = max(self.width // 128, 1)
        return transformers.LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=self.width * 7 // 2,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=8 if heads >= 32 else max(heads // 4, 1),
            use_cache=False,
        )


def llama(shape: Shape, layers: int, device: str, *, frozen: bool = False, dtype: Any = torch.bfloat16) -> Any:
    """Each layer is a copy of the first, so a frozen model is never whole in 16 bits."""
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(shape.config(1), dtype=dtype)
    if frozen:
        fp8.quantize_model_fp8(model)
    model.model.layers.extend([copy.deepcopy(model.model.layers[0]) for _ in range(layers - 1)])
    model.config.num_hidden_layers = layers
    return model.train()


def with_lora(model: Any) -> Any:
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))


def eight_bit(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    return AdamW8bit(parameters, 1e-5, bf16_stochastic_round=True)


def stored_bytes(tensors: Iterable[Any]) -> int:
    """Each storage once."""
    sizes, waiting = {}, [one for one in tensors if isinstance(one, Tensor)]
    while waiting:
        if hasattr(one := waiting.pop(), "__tensor_flatten__"):
            waiting += [getattr(one, name) for name in one.__tensor_flatten__()[0]]
        else:
            sizes[one.untyped_storage().data_ptr()] = one.untyped_storage().nbytes()
    return sum(sizes.values())


def bytes_per_weight(shape: Shape, optimizer_for: Callable[..., Any] | None, **options: Any) -> float:
    """Of a decoder layer after a step: its weights, their gradients and the optimizer's state."""
    model = llama(shape, 1, "cpu", **options)
    layer = model.model.layers[0]
    count, held = sum(one.weight.numel() for one in layer.modules() if isinstance(one, nn.Linear)), []
    if optimizer_for is not None:
        optimizer, tokens = optimizer_for(layer.parameters()), torch.zeros(1, 16, dtype=torch.long)
        fp8.always_fp8(model)(tokens, labels=tokens).loss.backward()
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        held = [one for state in optimizer.state.values() for one in state.values()]
    return (
        stored_bytes([*layer.parameters(), *(one.grad for one in layer.parameters()), *layer.buffers(), *held]) / count
    )


def bytes_per_token(model: Any, recipe: str | None) -> float:
    """What one decoder layer saves for backward: the growth from 128 tokens to 256."""
    inner = next(one for one in model.modules() if isinstance(one, transformers.LlamaModel))

    def saved(tokens: int) -> int:
        x, kept = torch.randn(1, tokens, inner.config.hidden_size, dtype=torch.bfloat16, requires_grad=True), []
        angles = inner.rotary_emb(x, torch.arange(tokens)[None])
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one) or one, lambda one: one)
        with hooks, torch.autocast("cpu"), fp8.fp8_autocast(recipe, enabled=recipe is not None):
            inner.layers[0](x, position_embeddings=angles)
        return stored_bytes(kept)

    return (saved(256) - saved(128)) / 128


def table(shape: Shape) -> dict[str, dict[str, float]]:
    small = replace(shape, width=min(shape.width, 512))  # bytes for each weight do not depend on the width
    weights = {
        "float32, AdamW": bytes_per_weight(small, torch.optim.AdamW, dtype=torch.float32),
        "float32, 8-bit AdamW": bytes_per_weight(small, eight_bit, dtype=torch.float32),
        "bf16, 8-bit AdamW": bytes_per_weight(small, eight_bit),
        "bf16, not trained": bytes_per_weight(small, None),
        "frozen in FP8": bytes_per_weight(small, None, frozen=True),
    }

    def model(checkpointed: bool = False, frozen: bool = False) -> Any:
        built = llama(shape, 1, "cpu", frozen=frozen)
        if checkpointed:
            built.gradient_checkpointing_enable()
        return built

    # One layer stands for a large model, whose backward pass casts again.
    with mock.patch("fp8autocast.conversion.cost.RECOMPUTE_FROM_WEIGHTS", 0):
        tokens = {
            "bf16": bytes_per_token(model(), None),
            "delayed": bytes_per_token(fp8.convert(model()), "delayed"),
            "delayed, low_memory": bytes_per_token(fp8.convert(model(), low_memory=True), "delayed"),
            "rowwise": bytes_per_token(fp8.convert(model()), "rowwise"),
            "LoRA, bf16": bytes_per_token(with_lora(model()), None),
            "LoRA, frozen in FP8": bytes_per_token(fp8.convert(with_lora(model(frozen=True))), "delayed"),
            "checkpointed": bytes_per_token(fp8.convert(model(checkpointed=True)), "delayed"),
        }
    return {"bytes per weight": weights, "bytes per token and layer": tokens}


def train(shape: Shape, layers: int, lora: bool, tokens: int, steps: int, device: str) -> dict[str, float]:
    """With checkpointing and the fused loss. The first step is not timed."""
    model = llama(shape, layers, device, frozen=lora)
    weights = sum(one.weight.numel() for one in model.modules() if isinstance(one, (nn.Linear, nn.Embedding)))
    model.gradient_checkpointing_enable()
    model = fp8.always_fp8(fp8.convert(with_lora(model) if lora else model, fuse_loss=True), keep_weights=False)
    trained = [one for one in model.parameters() if one.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True) if lora else eight_bit(trained)
    batch, ends = torch.randint(shape.vocabulary, (1, tokens), device=device), []
    for _ in range(1 + steps):
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if not loss.isfinite():  # this also waits for the device
            raise SystemExit(f"memory: the loss of {layers} layers is {loss.item()}")
        ends.append(time.perf_counter())
    return {"layers": layers, "weights": weights, "tokens per second": steps * tokens / (ends[-1] - ends[0])}


def train_on_gpu(*arguments: Any) -> dict[str, float] | None:
    """None if it does not fit."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        result = train(*arguments, "cuda") | {"peak bytes": torch.cuda.max_memory_allocated()}
    except torch.OutOfMemoryError:
        result = None
    print(f"{arguments[1]} layers: {result or 'out of memory'}", flush=True)
    return result


def largest(attempt: Callable[[int], dict[str, float] | None], room: float) -> dict[str, float]:
    """The most layers that fit. Two small models give a guess; the answer is one that ran, when one more did not."""
    small, best = attempt(2), attempt(6)
    if small is None or best is None:
        raise SystemExit("memory: six layers do not fit; lower --tokens.")
    per_layer, too_many = (best["peak bytes"] - small["peak bytes"]) / 4, None
    layers = 6 + max(1, int((room - best["peak bytes"]) // per_layer))
    stride = 1
    while too_many != best["layers"] + 1:
        if result := attempt(layers):
            best, more = result, max(1, int((room - result["peak bytes"]) // per_layer))
            layers = layers + more if too_many is None else (layers + too_many + 1) // 2
        else:
            too_many, layers, stride = layers, max(layers - stride, int(best["layers"]) + 1), 2 * stride
    return best


def main(argv: list[str] | None = None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["table", "largest"])
    parser.add_argument("--width", type=int, help="default: 4096, or 8192 for the largest model under LoRA")
    parser.add_argument("--only", choices=["full", "lora"], help="of the largest models")
    parser.add_argument("--tokens", type=int, default=4096, help="in a step, as one sequence")
    parser.add_argument("--steps", type=int, default=2, help="that are timed")
    parser.add_argument("--out", type=Path, help="a JSON file")
    args = parser.parse_args(argv)
    if args.what == "table":
        results: dict[str, Any] = table(Shape(args.width or 4096, vocabulary=256))
    else:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
        if not (usable := fp8.is_fp8_available())[0]:
            parser.error(usable[1])
        room = torch.cuda.mem_get_info()[0] - GIB  # kernels and libraries take some as they load
        results = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "tokens": args.tokens}
        for kind in [args.only] if args.only else ["full", "lora"]:
            settings = Shape(args.width or (8192 if kind == "lora" else 4096)), kind == "lora", args.tokens, args.steps
            best = largest(lambda layers, settings=settings: train_on_gpu(settings[0], layers, *settings[1:]), room)
            results[kind] = best | {"width": settings[0].width}
    print(text := json.dumps(results, indent=1))
    if args.out:
        args.out.write_text(text + "\n")
    return results


if __name__ == "__main__":
    main()
