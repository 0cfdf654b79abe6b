"""Fine-tunes a pretrained Hugging Face language model in FP8 with Trainer, with or without LoRA.

    python recipes/finetune_hf.py --output runs/dates                 # a generated task: rewriting dates
    python recipes/finetune_hf.py --output runs/mine --data notes.txt --lora
    python recipes/finetune_hf.py --output runs/mine --data notes.txt --lora --resume
    torchrun --nproc-per-node 8 recipes/finetune_hf.py --output runs/many

Without a GPU it runs the plain-torch reference, which is slow: try --steps 2 --batch-size 2 --eval-size 2.
"""

from __future__ import annotations

import argparse
import datetime
import json
import random
from pathlib import Path
from typing import Any

import torch
import transformers
from corpus import Refusal, read_text
from transformers.trainer_utils import get_last_checkpoint

import fp8autocast as fp8
from fp8autocast.integrations.huggingface import FP8Callback
from fp8autocast.recipe import RECIPES
from fp8autocast.text import printable

MAX_DATA_BYTES = 256 << 20  # the file is tokenised in memory


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--output", type=Path, required=True, help="folder for checkpoints and the final model")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--data", type=Path, help='plain text, or .jsonl with "text" or chat "messages" on each line')
    add("--encoding", help="of that file (default: UTF-8, UTF-16, UTF-32 or Windows-1252, as found)")
    add("--recipe", default="delayed", choices=[*RECIPES, "none"], help="none trains without FP8, for comparison")
    add("--lora", action="store_true", help="train rank-16 adapters over frozen FP8 layers")
    add("--resume", action="store_true", help="go on from the last checkpoint in --output")
    add("--steps", type=positive, default=100)
    add("--batch-size", type=positive, default=8, help="sequences per device")
    add("--seq-len", type=positive, default=256)
    add("--eval-size", type=positive, default=32, help="sequences held out, up to a tenth of the data")
    add("--save-every", type=positive, default=50)
    add("--lr", type=float, help="default: 5e-5, or 5e-4 with --lora")
    add("--seed", type=int, default=0)
    return parser.parse_args(argv)


def date_examples(count: int = 4000) -> list[Any]:
    first = datetime.date(1950, 1, 1)
    days = [first + datetime.timedelta(offset) for offset in random.Random(0).sample(range(36500), count)]
    return [
        [
            {"role": "user", "content": f"Rewrite {day:%B} {day.day}, {day.year} for the ledger."},
            {"role": "assistant", "content": f"{day:%Y/%m/%d}"},
        ]
        for day in days
    ]


def read_examples(path: Path, encoding: str | None) -> list[Any]:
    """Each is a text, or a list of chat messages."""
    try:
        text = read_text(path, encoding, MAX_DATA_BYTES).decode()
    except Refusal as refusal:
        raise SystemExit(printable(str(refusal))) from None
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return [text]
    return [parse_line(line, f"{path}, line {i}") for i, line in enumerate(text.split("\n"), 1) if line.strip()]


def parse_line(line: str, where: str) -> Any:
    try:
        record = json.loads(line)
    except ValueError as error:
        raise SystemExit(f"{where} is not JSON ({error}); JSON Lines has one object on each line.") from None
    match record:
        case {"text": str(text)}:
            return text
        case {"messages": [_, *_] as messages} if all(is_message(one) for one in messages):
            return messages
    raise SystemExit(f'{where} needs a "text" string, or "messages" that each have a "role" and a "content" string.')


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))


def pack(examples: list[Any], tokenizer: Any, length: int) -> list[dict[str, torch.Tensor]]:
    """Joins the examples and cuts them into sequences of one length, so that nothing is padded."""

    def render(example: Any) -> str:
        if isinstance(example, str):
            return example + (tokenizer.eos_token or "\n")
        if tokenizer.chat_template:
            return tokenizer.apply_chat_template(example, tokenize=False)
        return render("\n".join(f"{message['role']}: {message['content']}" for message in example))

    encoded = tokenizer([*map(render, examples)], add_special_tokens=False, verbose=False).input_ids if examples else []
    tokens = torch.tensor([token for one in encoded for token in one], dtype=torch.long)
    if len(tokens) < 2 * length:
        raise SystemExit(f"The data has {len(tokens)} tokens, and {2 * length} are needed; lower --seq-len.")
    return [{"input_ids": row, "labels": row} for row in tokens[: len(tokens) // length * length].view(-1, length)]


def load_model(options: argparse.Namespace) -> Any:
    # Weights that train stay in float32, where small updates are not rounded away.
    dtype = torch.bfloat16 if options.lora and torch.cuda.is_available() else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    if options.lora:
        import peft

        adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, adapters)
    return model


def checkpoint_to_resume(options: argparse.Namespace) -> str | None:
    last = get_last_checkpoint(options.output) if options.output.is_dir() else None
    if options.resume and last is None:
        raise SystemExit(f"{options.output} has no checkpoint to resume from; drop --resume.")
    if last is not None and not options.resume:
        raise SystemExit(f"{options.output} holds an earlier run; pass --resume, or another --output.")
    return last


def training_arguments(options: argparse.Namespace) -> Any:
    return transformers.TrainingArguments(
        output_dir=str(options.output),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        learning_rate=options.lr or (5e-4 if options.lora else 5e-5),
        warmup_steps=options.steps // 10,
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
        logging_steps=max(1, options.steps // 10),
        save_steps=options.save_every,
        save_total_limit=2,
        prediction_loss_only=True,
        label_names=["labels"],
        report_to="none",
        seed=options.seed,
    )


def main(argv: list[str] | None = None) -> dict[str, float]:
    options = parse_arguments(argv)
    checkpoint = checkpoint_to_resume(options)
    examples = date_examples() if options.data is None else read_examples(options.data, options.encoding)
    transformers.set_seed(options.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    sequences = pack(examples, tokenizer, options.seq_len)
    held_out = max(1, min(options.eval_size, len(sequences) // 10))
    trainer = transformers.Trainer(
        model=load_model(options),
        args=training_arguments(options),
        train_dataset=sequences[held_out:],
        eval_dataset=sequences[:held_out],
        data_collator=transformers.default_data_collator,
        processing_class=tokenizer,
        callbacks=[] if options.recipe == "none" else [FP8Callback(options.recipe)],  # the only line that FP8 needs
    )
    report = print if trainer.is_world_process_zero() else lambda _: None
    report(fp8.summary(trainer.model))
    losses = {"before": trainer.evaluate()["eval_loss"]}
    trainer.train(resume_from_checkpoint=checkpoint)
    losses["after"] = trainer.evaluate()["eval_loss"]
    trainer.save_model(str(options.output / "final"))
    report(
        f"Held-out loss: {losses['before']:.4f} before, {losses['after']:.4f} after. Saved {options.output / 'final'}."
    )
    return losses


if __name__ == "__main__":
    main()
