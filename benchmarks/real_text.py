"""Does a job with the padding removed and CUDA graphs on end where bf16 does? It needs no download.

A byte-level Llama trains from scratch under the Trainer, on paragraphs of the standard library's sources.

python benchmarks/real_text.py --out real_text.json
python benchmarks/real_text.py --render real_text.json
"""

from __future__ import annotations

import argparse
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "recipes"))

import corpus
import pretrained
import tables
import torch
import transformers
from convergence_report import spread
from trainer_runs import Example, evaluate, mean_and_error, train

import fp8autocast as fp8
from fp8autocast.cli.arguments import positive
from fp8autocast.integrations.huggingface import FP8Callback
from fp8autocast.profiler.jobs import pad

RATE, SHORTEST, HEAD_WIDTH = 1e-3, 16, 64
TITLES = {"bf16": "bf16, padded", "fp8": "`FP8Callback()`"}


def paragraphs(text: bytes, longest: int, count: int) -> list[Example]:
    found = dict.fromkeys(one[:longest] for one in text.split(b"\n\n") if len(one) >= SHORTEST)
    chosen = random.Random(0).sample(list(found), min(count, len(found)))
    return [{"input_ids": list(one), "attention_mask": [1] * len(one), "labels": list(one)} for one in chosen]


def collate(rows: list[Example]) -> dict[str, Any]:
    return pad([{name: torch.tensor(values) for name, values in row.items()} for row in rows])


def build(seed: int, args: argparse.Namespace) -> Any:
    transformers.set_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=args.heads * HEAD_WIDTH,
        intermediate_size=4 * args.heads * HEAD_WIDTH,
        num_hidden_layers=args.layers,
        num_attention_heads=args.heads,
    )
    return transformers.LlamaForCausalLM(config).to(args.device)


def study(args: argparse.Namespace) -> dict[str, Any]:
    text = corpus.split(corpus.standard_library())
    data = paragraphs(text.train, args.length, args.steps * args.batch)
    held_out, runs = paragraphs(text.held_out, args.length, args.held_out), {name: list[Any]() for name in TITLES}
    for seed in range(args.seed, args.seed + args.seeds):
        for name, rows in runs.items():
            model = build(seed, args)
            train(model, data, collate, [FP8Callback()] if name == "fp8" else [], RATE, seed, args)
            features = fp8.summary(model).features
            rows.append({"loss": evaluate(model, held_out, collate, args.device)["loss"], "features": features})
    return {"runs": runs, "weights": model.num_parameters()}


def markdown(report: tables.Report) -> str:
    settings, body = report["settings"], []
    losses = {name: [row["loss"] for row in rows] for name, rows in report["runs"].items()}
    for name, own in losses.items():
        gaps = [ours / bf16 - 1 for ours, bf16 in zip(own, losses["bf16"], strict=True) if name != "bf16"]
        on = [f"`{one}`" for one, state in report["runs"][name][-1]["features"].items() if state == "on"]
        each = ", ".join(f"{one:.4f}" for one in own)
        body.append([TITLES[name], ", ".join(on), each, spread(own), mean_and_error(gaps, "+.2%")])
    sizes = f"{report['weights'] / 1e6:.1f}M weights, {settings['steps']:,} steps of {settings['batch']} paragraphs"
    table = tables.table(["", "Was on", "Held-out loss, by seed", "Spread (s.d.)", "Against bf16"], body, 2)
    return f"`{report['command']}` on the {report['device']}, with torch {report['torch']}: {sizes}.\n\n{table}"


def main(argv: Sequence[str]) -> None:
    parser = pretrained.parser_for(__doc__, length=512, batch=64, takes_model=False)
    parser.add_argument("--steps", type=positive, default=600)
    parser.add_argument("--seeds", type=positive, default=3, help="how many, from --seed on")
    parser.add_argument("--held-out", type=positive, default=2048, help="paragraphs")
    parser.add_argument("--layers", type=positive, default=4)
    parser.add_argument("--heads", type=positive, default=8, help=f"each adds {HEAD_WIDTH} to the width")
    pretrained.run(parser, study, markdown, argv)


if __name__ == "__main__":
    main(sys.argv[1:])
