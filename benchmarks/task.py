"""Does FP8 cost accuracy on a task? A pretrained model learns to add numbers, under the Trainer, over several seeds.

python benchmarks/task.py --out benchmarks/results/task.json
python benchmarks/task.py --variants bf16 fp8 --seeds 1 --out task.json
python benchmarks/task.py --render benchmarks/results/task.json
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import random
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import peft
import pretrained
import tables
import transformers
from finetuning import FULL_RATE, LORA_RATE
from torch import Tensor, nn
from trainer_runs import Example, evaluate, mean_and_error, train

import fp8autocast as fp8
from fp8autocast.cli.arguments import positive
from fp8autocast.functional.loss import IGNORED_LABEL
from fp8autocast.integrations.huggingface import FP8Callback

PAIRS = list(itertools.combinations(range(50), 2))  # with larger numbers, the model learns few sums in so short a run


class Variant(NamedTuple):
    label: str
    baseline: str | None = None  # the variant in bf16 that this one, in FP8, is compared with
    lora: bool = False
    recipe: Any = None
    share_in_fp8: float = 1.0  # of the steps; the last ones run in bf16
    centres: bool = False


VARIANTS = {
    "bf16": Variant("bf16"),
    "fp8": Variant("FP8", "bf16"),
    "e4m3": Variant("FP8 with E4M3 gradients", "bf16", recipe=fp8.DelayedScaling(fp8_format=fp8.Format.E4M3)),
    "bf16_tail": Variant("FP8, and the last tenth in bf16", "bf16", share_in_fp8=0.9),
    "centred": Variant("FP8 without the channels' means", "bf16", centres=True),
    "rowwise": Variant("FP8, `rowwise`", "bf16", recipe="rowwise"),
    "lora_bf16": Variant("LoRA, bf16", lora=True),
    "lora_frozen": Variant("LoRA on a frozen FP8 base", "lora_bf16", lora=True),
}


def examples(tokenizer: Any, count: int) -> list[Example]:
    """No pair of numbers occurs twice, in either order. Only the answer has labels."""
    if count > len(PAIRS):
        sys.exit(f"task.py: the run needs {count:,} sums, and there are {len(PAIRS):,}; lower --steps or --held-out")
    draw, found = random.Random(0), []
    for pair in draw.sample(PAIRS, count):
        a, b = draw.sample(pair, 2)
        question, answer = tokenizer([f"{a} + {b} =", f" {a + b}\n"], add_special_tokens=False).input_ids
        found.append({"input_ids": question + answer, "labels": [IGNORED_LABEL] * len(question) + answer})
    return found


def centre_inputs(layer: nn.Linear) -> None:
    """Simulates a cast that subtracts the last batch's channel means, and a bias that adds their product back."""
    subtracted = latest = layer.weight.new_zeros(layer.in_features)

    def subtract(_: nn.Module, args: tuple[Tensor]) -> Tensor:
        nonlocal subtracted, latest
        subtracted, latest = latest, args[0].detach().flatten(0, -2).float().mean(0)
        return args[0] - subtracted

    def add_back(_: nn.Module, __: object, y: Tensor) -> Tensor:
        return (y + (layer.weight * subtracted).sum(1)).to(y.dtype)

    layer.register_forward_pre_hook(lambda *call: subtract(*call) if layer.training else None)
    layer.register_forward_hook(lambda *call: add_back(*call) if layer.training else None)


def build(variant: Variant, args: argparse.Namespace) -> Any:
    model = pretrained.load_model(args)
    if variant.lora and variant.baseline:
        fp8.quantize_model_fp8(model)
    for layer in model.model.layers.modules() if variant.centres else ():
        if isinstance(layer, nn.Linear):
            centre_inputs(layer)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config) if variant.lora else model


class EndsInBf16(transformers.TrainerCallback):
    """A block that is already open decides the precision."""

    def __init__(self, first_step: float) -> None:
        self.first_step, self.block = first_step, contextlib.ExitStack()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= self.first_step:
            self.block.enter_context(fp8.fp8_autocast(enabled=False))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.block.close()


def fine_tuned(variant: Variant, seed: int, data: list[Example], collate: Any, args: argparse.Namespace) -> Any:
    transformers.set_seed(seed)  # for the adapters' first values
    model = build(variant, args)
    callbacks = [FP8Callback(variant.recipe), EndsInBf16(variant.share_in_fp8 * args.steps)] if variant.baseline else []
    train(model, data, collate, callbacks, LORA_RATE if variant.lora else FULL_RATE, seed, args)
    return model


def study(args: argparse.Namespace) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(0)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    data = examples(tokenizer, args.held_out + args.steps * args.batch)
    held_out, runs = data[: args.held_out], {name: list[dict[str, float]]() for name in args.variants}
    before = evaluate(pretrained.load_model(args), held_out, collate, args.device)
    for seed in range(args.seed, args.seed + args.seeds):
        for name, rows in runs.items():
            model = fine_tuned(VARIANTS[name], seed, data[args.held_out :], collate, args)
            rows.append(evaluate(model, held_out, collate, args.device))
            print(name, seed, rows[-1], flush=True)
    return {"before": before, "runs": runs}


def markdown(report: tables.Report) -> str:
    runs, settings, before = report["runs"], report["settings"], report["before"]
    body = [["before training", f"{100 * before['exact']:.1f}", "", f"{before['loss']:.4f}", ""]]
    for name, rows in runs.items():
        pairs = list(zip(rows, runs.get(VARIANTS[name].baseline, ()), strict=False))
        points = [100 * (ours["exact"] - bf16["exact"]) for ours, bf16 in pairs]
        gaps = [ours["loss"] / bf16["loss"] - 1 for ours, bf16 in pairs]
        exact = mean_and_error([100 * row["exact"] for row in rows], ".1f"), mean_and_error(points, "+.1f")
        loss = mean_and_error([row["loss"] for row in rows], ".4f"), mean_and_error(gaps, "+.1%")
        body.append([VARIANTS[name].label, *exact, *loss])
    sizes = f"{settings['steps']} steps, {settings['seeds']} seeds, and {settings['held_out']:,} held-out sums."
    table = tables.table(["", "Exact answers, %", "Against bf16, points", "Held-out loss", "Against bf16"], body)
    return f"{pretrained.provenance(report)} {sizes}\n\n{table}"


def main(argv: Sequence[str]) -> None:
    parser = pretrained.parser_for(__doc__, length=None, batch=16)
    parser.add_argument("--steps", type=positive, default=40)
    parser.add_argument("--seeds", type=positive, default=3, help="how many, from --seed on")
    parser.add_argument("--held-out", type=positive, default=512, help="sums")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    pretrained.run(parser, study, markdown, argv)


if __name__ == "__main__":
    main(sys.argv[1:])
