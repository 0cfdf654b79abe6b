"""Tunes a pretrained language model on preferences in FP8, with TRL's DPO trainer.

    python recipes/preferences.py --output runs/dates                 # generated: it should prefer the ledger's dates
    python recipes/preferences.py --output runs/mine --data pairs.jsonl --lora
    python recipes/preferences.py --output runs/mine --data pairs.jsonl --lora --resume

The policy and its reference round alike, so the first loss is ln 2 = 0.6931.
Without a GPU it runs the plain-torch reference, which is slow: try --steps 2 --batch-size 1 --eval-size 1.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

try:
    import datasets
    import torch
    import trl
    from finetune_hf import MAX_DATA, checkpoint_to_resume, claim_output, date_examples

    import fp8autocast as fp8
    from fp8autocast.calibration.corpus import up_to
    from fp8autocast.calibration.data_files import read_records
    from fp8autocast.cli.arguments import positive
    from fp8autocast.integrations.huggingface import FP8Callback
    from fp8autocast.recipe import RECIPES
    from fp8autocast.text import printable
except ModuleNotFoundError as missing:
    sys.exit(f'preferences: {missing.name} is not installed; run `pip install ".[trl]"` in the source.')

FIELDS = "prompt", "chosen", "rejected"
BATCH_INVARIANT = [name for name, recipe in RECIPES.items() if not recipe.quantizers.input.per_tensor]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--output", type=Path, required=True, help="folder for checkpoints and the final model")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--data", type=Path, help='records with "prompt", "chosen" and "rejected": all texts, or all chat messages')
    add("--encoding", help="of that file (default: as found)")
    add(
        "--recipe",
        default="rowwise",
        choices=[*BATCH_INVARIANT, "none"],
        help="none trains without FP8, for comparison",
    )
    add("--lora", action="store_true", help="train rank-16 adapters; the model without them is the reference")
    add("--optimizer", default="adamw", choices=["adamw", "adamw8bit"], help="adamw8bit is torchao's")
    add("--resume", action="store_true", help="go on from the last checkpoint in --output")
    add("--steps", type=positive, default=50)
    add("--batch-size", type=positive, default=8, help="pairs per device")
    add("--eval-size", type=positive, default=32, help="pairs held out, up to a tenth of the data")
    add("--save-every", type=positive, default=25)
    add("--lr", type=float, help="default: 2e-6, or 5e-5 with --lora")
    add("--seed", type=int, default=0)
    return parser.parse_args(argv)


def date_pairs() -> list[dict[str, Any]]:
    """The ledger puts the year first."""
    return [
        {
            "prompt": [question],
            "chosen": [answer],
            "rejected": [answer | {"content": "/".join(reversed(answer["content"].split("/")))}],
        }
        for question, answer in date_examples()
    ]


def kind_of(value: object) -> str | None:
    if isinstance(value, str):
        return "texts"
    is_chat = isinstance(value, list) and all(
        isinstance(one, dict) and {"role", "content"} <= set(one) for one in value
    )
    return "chat messages" if is_chat and value else None


def read_pairs(path: Path, encoding: str | None) -> list[dict[str, Any]]:
    try:
        records = list(up_to(MAX_DATA, read_records(path, FIELDS, encoding, must_have_fields=True), path))
    except fp8.CalibrationError as error:
        raise SystemExit(printable(str(error))) from None
    pairs: list[dict[str, Any]] = []
    for where, record in records:
        pairs.append({name: record.get(name) if isinstance(record, dict) else None for name in FIELDS})
        wanted = kind_of(pairs[0]["prompt"])
        if wanted is None or {*map(kind_of, pairs[-1].values())} != {wanted}:
            kinds = wanted or "texts or chat messages"
            raise SystemExit(printable(f'{where} needs "prompt", "chosen" and "rejected" as {kinds}.'))
    if len(pairs) < 2:
        raise SystemExit(printable(f"{path} has {len(pairs)} pair(s); pass at least 2, since one is held out."))
    return pairs


def adapters() -> Any:
    import peft

    return peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")


def training_arguments(options: argparse.Namespace) -> Any:
    on_gpu = torch.cuda.is_available()
    return trl.DPOConfig(
        output_dir=str(options.output),
        # Weights that train stay in float32, where small updates are not rounded away.
        model_init_kwargs={"dtype": "bfloat16" if options.lora and on_gpu else "float32"},
        optim="adamw_torch_8bit" if options.optimizer == "adamw8bit" else "adamw_torch",
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        learning_rate=options.lr or (5e-5 if options.lora else 2e-6),
        bf16=on_gpu,
        use_cpu=not on_gpu,
        logging_steps=max(1, options.steps // 10),
        logging_first_step=True,
        save_steps=options.save_every,
        save_total_limit=2,
        report_to="none",
        seed=options.seed,
    )


def main(argv: list[str] | None = None) -> dict[str, float]:
    options = parse_arguments(argv)
    checkpoint = checkpoint_to_resume(options)
    pairs = date_pairs() if options.data is None else read_pairs(options.data, options.encoding)
    held_out = max(1, min(options.eval_size, len(pairs) // 10))
    torch.manual_seed(options.seed)
    claim_output(options, arguments := training_arguments(options))
    trainer = trl.DPOTrainer(
        options.model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(pairs[held_out:]),
        eval_dataset=datasets.Dataset.from_list(pairs[:held_out]),
        peft_config=adapters() if options.lora else None,
        callbacks=[] if options.recipe == "none" else [FP8Callback(options.recipe)],  # the only line that FP8 needs
    )
    report = print if trainer.is_world_process_zero() else lambda _: None
    report(fp8.summary(trainer.model))
    losses = {"before": trainer.evaluate()["eval_loss"]}
    trainer.train(resume_from_checkpoint=checkpoint)
    losses["after"] = trainer.evaluate()["eval_loss"]
    trainer.save_model(str(final := options.output / "final"))
    report(printable(f"Held-out loss: {losses['before']:.4f} before, {losses['after']:.4f} after. Saved {final}."))
    return losses


if __name__ == "__main__":
    main()
