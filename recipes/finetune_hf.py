"""Fine-tunes a pretrained Hugging Face language model in FP8 with Trainer, with or without LoRA.

    python recipes/finetune_hf.py --output runs/dates                 # a generated task: rewriting dates
    python recipes/finetune_hf.py --output runs/mine --data notes.txt --lora
    python recipes/finetune_hf.py --output runs/mine --data notes.txt --lora --resume
    python recipes/finetune_hf.py --output runs/trip --round-trip     # from an FP8 checkpoint to another
    torchrun --nproc-per-node 8 recipes/finetune_hf.py --output runs/many

--round-trip exports the model in FP8 unless it is an FP8 checkpoint already, loads that, trains LoRA adapters on it,
merges them, exports the result, and generates from that export in stock transformers, which needs compressed-tensors.

Without a GPU it runs the plain-torch reference, which is slow: try --steps 2 --batch-size 2 --eval-size 2.
"""

from __future__ import annotations

import argparse
import datetime
import json
import random
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import fp8autocast as fp8
from fp8autocast.calibration.corpus import read_examples
from fp8autocast.calibration.examples import Chat, as_text
from fp8autocast.cli.arguments import positive
from fp8autocast.integrations.huggingface import FP8Callback
from fp8autocast.recipe import RECIPES
from fp8autocast.text import printable

MAX_DATA = 256 << 20  # characters; the data is tokenised in memory
RECORD, RESULTS = "run.json", ("checkpoint-*", "final", "base-fp8", "merged-fp8")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--output", type=Path, required=True, help="folder for checkpoints and the final model")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--data", type=Path, help="texts or chats: a file, or a data set on the hub")
    add("--encoding", help="of that file (default: as found)")
    add("--recipe", default="delayed", choices=[*RECIPES, "none"], help="none trains without FP8, for comparison")
    add("--lora", action="store_true", help="train rank-16 adapters over layers that run in FP8")
    add("--round-trip", action="store_true", help="LoRA on an FP8 checkpoint, merged into a new one")
    add("--resume", action="store_true", help="go on from the last checkpoint in --output")
    add("--steps", type=positive, default=100)
    add("--batch-size", type=positive, default=8, help="sequences per device")
    add("--seq-len", type=positive, default=256)
    add("--eval-size", type=positive, default=32, help="sequences held out, up to a tenth of the data")
    add("--save-every", type=positive, default=50)
    add("--lr", type=float, help="default: 5e-5, or 5e-4 with --lora")
    add("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    options.lora |= options.round_trip
    return options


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


def read_data(path: Path, encoding: str | None) -> list[Any]:
    """Each is a text, or a chat."""
    try:
        return read_examples(path, MAX_DATA, encoding=encoding)
    except fp8.CalibrationError as error:
        raise SystemExit(printable(str(error))) from None


def pack(examples: list[Any], tokenizer: Any, length: int) -> list[dict[str, torch.Tensor]]:
    """Joins the examples and cuts them into sequences of one length, so that nothing is padded."""
    try:
        texts = [
            as_text(one, tokenizer, tokenizer.eos_token or "\n", f"Example {at}") for at, one in enumerate(examples, 1)
        ]
    except fp8.CalibrationError as error:
        raise SystemExit(printable(str(error))) from None
    encoded = tokenizer(texts, add_special_tokens=False, verbose=False).input_ids if examples else []
    tokens = torch.tensor([token for one in encoded for token in one], dtype=torch.long)
    if len(tokens) < 2 * length:
        raise SystemExit(f"The data has {len(tokens)} tokens, and {2 * length} are needed; lower --seq-len.")
    return [{"input_ids": row, "labels": row} for row in tokens[: len(tokens) // length * length].view(-1, length)]


def fp8_checkpoint(options: argparse.Namespace, dtype: torch.dtype) -> str | Path:
    """--model if that is quantised, and otherwise the folder of its export."""
    if getattr(transformers.AutoConfig.from_pretrained(options.model), "quantization_config", None):
        return options.model
    if not (folder := options.output / "base-fp8").exists():
        fp8.export(transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype), folder, "rowwise")
    return folder


def load_model(options: argparse.Namespace, arguments: Any) -> Any:
    # Weights that train stay in float32, where small updates are not rounded away.
    dtype = torch.bfloat16 if options.lora and torch.cuda.is_available() else torch.float32
    if options.round_trip:
        with arguments.main_process_first(local=False):
            folder = fp8_checkpoint(options, dtype)
        model = fp8.load(folder, device=arguments.device).to(dtype)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    if options.lora:
        import peft

        adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, adapters)
    return model


def identity(options: argparse.Namespace) -> dict[str, Any]:
    """The options that make it another run, whose checkpoints and exports must not be taken for this one's."""
    model = str(Path(options.model).resolve()) if Path(options.model).is_dir() else options.model
    data = options.data and str(options.data.resolve() if options.data.exists() else options.data)
    return {"model": model, "data": data, "lora": options.lora, "round-trip": getattr(options, "round_trip", False)}


def checkpoint_to_resume(options: argparse.Namespace) -> str | None:
    output, record = options.output, options.output / RECORD
    if output.exists() and not output.is_dir():
        raise SystemExit(printable(f"{output} is a file; pass a folder as --output."))
    if not options.resume:
        if earlier := [one.name for pattern in RESULTS for one in output.glob(pattern)]:
            raise SystemExit(
                printable(f"{output} holds an earlier run's {earlier[0]}; pass --resume, or another --output.")
            )
        return None
    if (last := get_last_checkpoint(output) if output.is_dir() else None) is None:
        raise SystemExit(printable(f"{output} has no checkpoint to resume from; drop --resume, and pass a new folder."))
    for name, value in (json.loads(record.read_bytes()) if record.exists() else {}).items():
        if identity(options)[name] != value:
            raise SystemExit(
                printable(f"{output} holds a run whose --{name} was {value}; pass that, or another --output.")
            )
    return last


def claim_output(options: argparse.Namespace, arguments: Any) -> None:
    """Notes whose run the folder holds, once all ranks have looked into it."""
    arguments.distributed_state.wait_for_everyone()
    if arguments.should_save:
        options.output.mkdir(parents=True, exist_ok=True)
        (options.output / RECORD).write_text(json.dumps(identity(options)))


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


def finish_round_trip(trainer: Any, examples: list[Any], folder: Path) -> float:
    """Merges and exports. Returns the export's held-out loss in stock transformers, and prints what it generates."""
    tokenizer, merged = trainer.processing_class, trainer.model.merge_and_unload()
    shutil.rmtree(folder, ignore_errors=True)  # from this run, before it was resumed
    fp8.export(merged, folder, tokenizer=tokenizer)
    served = transformers.AutoModelForCausalLM.from_pretrained(folder).to(merged.device)
    rows = [row["input_ids"][None].to(served.device) for row in trainer.eval_dataset]
    prompt = rows[0][:, :16]
    if not isinstance(examples[0], str) and tokenizer.chat_template:
        question = tokenizer.apply_chat_template(
            examples[0].messages[:-1], add_generation_prompt=True, return_tensors="pt"
        )
        prompt = question["input_ids"].to(served.device)
    with torch.no_grad():
        loss = torch.stack([served(ids, labels=ids).loss for ids in rows]).mean().item()
        answer = served.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=16, do_sample=False)
    print(f"Merged into {folder}. In stock transformers its held-out loss is {loss:.4f}, and it generates:")
    print(printable(tokenizer.decode(answer[0], skip_special_tokens=True)))
    return loss


def main(argv: list[str] | None = None) -> dict[str, float]:
    options = parse_arguments(argv)
    checkpoint = checkpoint_to_resume(options)
    examples = [*map(Chat, date_examples())] if options.data is None else read_data(options.data, options.encoding)
    transformers.set_seed(options.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    sequences = pack(examples, tokenizer, options.seq_len)
    held_out = max(1, min(options.eval_size, len(sequences) // 10))
    arguments = training_arguments(options)
    claim_output(options, arguments)
    trainer = transformers.Trainer(
        model=load_model(options, arguments),
        args=arguments,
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
    if options.round_trip and trainer.is_world_process_zero():
        losses["exported"] = finish_round_trip(trainer, examples, options.output / "merged-fp8")
    return losses


if __name__ == "__main__":
    main()
