"""What the studies under Hugging Face's Trainer share: a run, its held-out figures, and their mean over seeds."""

from __future__ import annotations

import argparse
import statistics
import tempfile
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional as F

import fp8autocast as fp8
from fp8autocast.functional.loss import IGNORED_LABEL

Example = dict[str, list[int]]


def train(
    model: nn.Module,
    data: list[Example],
    collate: Any,
    callbacks: Any,
    rate: float,
    seed: int,
    args: argparse.Namespace,
) -> None:
    """With float32 weights under bf16 autocast. The seed fixes the order of the examples."""
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=args.batch,
            max_steps=args.steps,
            learning_rate=rate,
            warmup_steps=args.steps // 10,
            bf16=True,
            use_cpu=args.device == "cpu",
            seed=seed,
            save_strategy="no",
            report_to=[],
        )
        transformers.Trainer(model, settings, collate, data, callbacks=callbacks).train()


@torch.no_grad()
def evaluate(model: nn.Module, held_out: list[Example], collate: Any, device: str) -> dict[str, float]:
    """In bf16. Greedy decoding gives an answer exactly if each of its tokens is the likeliest after the right ones."""
    model.eval()
    right, losses = [], []
    for start in range(0, len(held_out), 64):
        batch = {name: one.to(device) for name, one in collate(held_out[start : start + 64]).items()}
        labels = batch.pop("labels")[:, 1:]
        with torch.autocast(device, torch.bfloat16), fp8.fp8_autocast(enabled=False):
            logits = model(**batch, use_cache=False).logits[:, :-1].float()
        counts = labels != IGNORED_LABEL
        right.append(((logits.argmax(-1) == labels) | ~counts).all(1))
        losses.append(F.cross_entropy(logits[counts], labels[counts], reduction="none"))
    return {"exact": torch.cat(right).float().mean().item(), "loss": torch.cat(losses).mean().item()}


def mean_and_error(values: list[float], form: str) -> str:
    error = f" ± {statistics.stdev(values) / len(values) ** 0.5:{form.lstrip('+')}}" if len(values) > 1 else ""
    return f"{statistics.mean(values):{form}}{error}" if values else ""
