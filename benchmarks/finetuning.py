"""Does a pretrained model fine-tuned in FP8 end where it would in bf16? In full, with LoRA, and on an FP8 base.

python benchmarks/finetuning.py --out benchmarks/results/finetuning.json
python benchmarks/finetuning.py --render benchmarks/results/finetuning.json    # the table in docs/results.md
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import peft
import pretrained
import tables
import torch
import transformers
from torch import Tensor, nn
from tqdm import tqdm

import fp8autocast as fp8
from fp8autocast.cli.arguments import positive


class Variant(NamedTuple):
    label: str
    lora: bool
    baseline: str | None = None  # the variant in bf16 that this one, in FP8, is compared with
    frozen: bool = False


VARIANTS = {
    "full_bf16": Variant("in full, bf16", lora=False),
    "full": Variant("in full, FP8", lora=False, baseline="full_bf16"),
    "lora_bf16": Variant("LoRA, bf16", lora=True),
    "lora": Variant("LoRA, FP8", lora=True, baseline="lora_bf16"),
    "lora_frozen": Variant("LoRA on a frozen FP8 base", lora=True, baseline="lora_bf16", frozen=True),
}
FULL_RATE, LORA_RATE = 5e-5, 5e-4  # as in recipes/finetune_hf.py


def build(variant: Variant, args: argparse.Namespace) -> nn.Module:
    model = pretrained.load_model(args)
    if variant.frozen:
        fp8.quantize_model_fp8(model)
    if variant.lora:
        torch.manual_seed(args.seed)
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    return fp8.convert(model, fuse_loss=True) if variant.baseline else model


@torch.no_grad()
def evaluate(model: nn.Module, rows: Tensor) -> list[float]:
    """For each sequence. Outside a block, so only a frozen base runs in FP8."""
    return [round(pretrained.loss_in_bf16(model, row, row).item(), 5) for row in rows.split(1)]


def train(variant: Variant, batches: Sequence[Tensor], held_out: Tensor, args: argparse.Namespace) -> dict[str, Any]:
    model = build(variant, args)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LORA_RATE if variant.lora else FULL_RATE, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, args.steps // 10, args.steps)
    before, losses = evaluate(model, held_out), []
    for step in tqdm(range(args.steps), variant.label, mininterval=30):
        batch = batches[step % len(batches)]
        with fp8.fp8_autocast(enabled=variant.baseline is not None):
            loss = pretrained.loss_in_bf16(model, batch, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(round(loss.item(), 4))
    return {"before": before, "after": evaluate(model, held_out), "training": losses}


def study(args: argparse.Namespace) -> dict[str, Any]:
    rows = pretrained.sequences(pretrained.prose(), args)
    if len(rows) < args.held_out + args.batch:
        raise SystemExit(f"The text has only {len(rows)} sequences; lower --held-out, --batch or --length.")
    held_out, batches = rows[: args.held_out], rows[args.held_out :].split(args.batch)
    return {"runs": {name: train(variant, batches, held_out, args) for name, variant in VARIANTS.items()}}


def gap(losses: list[float], baseline: list[float]) -> str:
    """With its standard error over the held-out sequences."""
    differences = (torch.tensor(losses) - torch.tensor(baseline)) / torch.tensor(baseline).mean()
    return f"{differences.mean():+.2%} ± {differences.std() / len(differences) ** 0.5:.2%}"


def markdown(report: tables.Report) -> str:
    body, runs, settings = [], report["runs"], report["settings"]
    for name, run in runs.items():
        variant = VARIANTS[name]
        means = [f"{torch.tensor(run[when]).mean():.4f}" for when in ("before", "after")]
        against = gap(run["after"], runs[variant.baseline]["after"]) if variant.baseline else ""
        body.append([variant.label, *means, against])
    sizes = f"{settings['steps']} steps; {settings['held_out'] * settings['length']:,} tokens are held out."
    table = tables.table(["Held-out loss", "Before", "After", "Against bf16"], body)
    return f"{pretrained.provenance(report)} {sizes}\n\n{table}"


def main(argv: Sequence[str]) -> None:
    parser = pretrained.parser_for(__doc__, length=256, batch=2)
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--held-out", type=positive, default=32, help="sequences")
    pretrained.run(parser, study, markdown, argv)


if __name__ == "__main__":
    main(sys.argv[1:])
