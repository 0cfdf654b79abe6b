"""Times a fine-tuning job as people run it: Hugging Face's Trainer for two epochs on the same batches."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..functional.loss import IGNORED_LABEL
from .timing import synchronize

STEPS = 4  # in an epoch
SPREAD, SHORTEST, PROMPT_SHARE = 0.7, 16, 0.4  # of uneven chats
Rows = Sequence[dict[str, Tensor]]


@dataclass(frozen=True)
class Job:
    batch: int
    longest: int  # tokens in a row
    median: int | None = None  # of log-normal lengths, with a prompt that has no labels. Or all rows are the longest
    accumulation: int = 1
    lora_rank: int = 0  # on every linear layer but the head
    checkpointing: bool = False


def random_model(config: Any, job: Job, device: torch.device, **options: Any) -> Any:
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options)
        if not job.lora_rank:
            return model
        import peft

        lora = peft.LoraConfig(r=job.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM")
        return peft.get_peft_model(model, lora)


def random_rows(job: Job, vocabulary: int) -> Rows:
    generator, count = np.random.default_rng(0), STEPS * job.accumulation * job.batch
    lengths, rows = np.full(count, job.longest), []
    if job.median is not None:
        lengths = generator.lognormal(np.log(job.median), SPREAD, count).clip(SHORTEST, job.longest).astype(int)
    for length in lengths:
        ids = torch.as_tensor(generator.integers(1, vocabulary, length))
        labels = ids.clone()
        labels[: 0 if job.median is None else int(PROMPT_SHARE * length) + 1] = IGNORED_LABEL
        rows.append({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels})
    return rows


def pad(rows: Rows) -> dict[str, Any]:
    fills = {"input_ids": 0, "attention_mask": 0, "labels": IGNORED_LABEL}
    return {name: pad_sequence([row[name] for row in rows], True, fill) for name, fill in fills.items()}


class _InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_: Any) -> Any:
        return torch.utils.data.SequentialSampler(self.train_dataset)  # type: ignore[arg-type]


class _Clock(transformers.TrainerCallback):
    """Notes when each epoch ends. Any step after the second is profiled."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.marks = device, list[float]()
        self.profiler: Any = None

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step % STEPS == 0:
            synchronize(self.device)
            self.marks.append(time.perf_counter())
        if state.global_step == 2 * STEPS < state.max_steps:
            self.profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
            self.profiler.start()

    on_train_begin = on_step_end

    def kernel_ms(self) -> float:
        synchronize(self.device)
        self.profiler.stop()
        events = self.profiler.profiler.kineto_results.events()
        return (
            sum(event.duration_ns() for event in events if event.device_type() == torch.autograd.DeviceType.CUDA) / 1e6
        )


def make_trainer(
    model: Any, job: Job, folder: str, steps: int, collate: Callable[[Rows], Any], callbacks: Any, **arguments: Any
) -> Any:
    on_gpu = model.device.type == "cuda"
    settings = {"per_device_train_batch_size": job.batch, "gradient_accumulation_steps": job.accumulation}
    settings |= {"max_steps": steps, "gradient_checkpointing": job.checkpointing, "bf16": on_gpu, "use_cpu": not on_gpu}
    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    args = transformers.TrainingArguments(
        folder, learning_rate=1e-5, remove_unused_columns=False, **settings | quiet | arguments
    )
    args._n_gpu = int(on_gpu)  # or it would spread the batch over all visible GPUs
    rows = random_rows(job, model.config.get_text_config().vocab_size)
    trainer = _InOrder(model, args, data_collator=collate, train_dataset=rows, callbacks=list(callbacks))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def time_job(
    model: Any,
    job: Job,
    callbacks: Sequence[Any] = (),
    collate: Callable[[Rows], Any] = pad,
    kernels: bool = False,
    **arguments: Any,
) -> dict[str, float]:
    """`ms` is a step of the second epoch. With `kernels`, `busy_ms` is the GPU's own time, scaled to such a step."""
    device, clock = model.device, _Clock(model.device)
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(model, job, folder, 2 * STEPS + kernels, collate, [*callbacks, clock], **arguments)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        loss = trainer.train().training_loss
    first, second = np.diff(clock.marks).tolist()
    tokens = np.reshape([len(row["input_ids"]) for row in trainer.train_dataset], (STEPS, -1)).sum(1)
    figures = {"ms": second / STEPS * 1e3, "tokens_s": float(tokens.sum() / second), "loss": loss}
    figures |= {"first_s": first, "second_s": second}
    if device.type == "cuda":
        figures["gib"] = torch.cuda.max_memory_allocated(device) / 2**30
        figures["held_gib"] = torch.cuda.max_memory_reserved(device) / 2**30
    return figures | ({"busy_ms": clock.kernel_ms() * float(tokens.mean() / tokens[0])} if kernels else {})
