"""The workloads and contenders of jobs.py."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from fp8autocast.profiler.jobs import Job

_SIZES = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size"


@dataclass(frozen=True)
class Workload:
    family: str
    sizes: tuple[int, ...]
    tied: bool
    job: Job
    contenders: tuple[str, ...]

    def config(self) -> dict[str, Any]:
        settings = {"model_type": self.family, "max_position_embeddings": self.job.longest, "use_cache": False}
        return settings | dict(zip(_SIZES.split(), self.sizes, strict=True), tie_word_embeddings=self.tied)

    def shrunk(self, by: int) -> Workload:
        """For a trial without a GPU."""
        job = dataclasses.replace(self.job, batch=2, accumulation=1, longest=64, median=24)
        return self if by == 1 else dataclasses.replace(self, sizes=(2, 32, 64, 2, 1, 16, 128), job=job)


@dataclass(frozen=True)
class Contender:
    title: str
    packed: bool = False  # by the collator, with FlashAttention-2 as torch ships it
    liger: bool = False
    recomputes: bool = True  # where the job does
    library: str | None = None  # a key of jobs_worker.PREPARE
    callback: dict[str, Any] | None = None  # FP8Callback's options
    cap: float | None = None  # on its memory, as a multiple of the peak that the stock script allocated


CONTENDERS = {
    "stock": Contender("bf16, the stock script"),
    "packed": Contender("bf16, packed", packed=True),
    "packed_compiled": Contender("bf16, packed and compiled", packed=True, library="compile"),
    "packed_liger": Contender("bf16, packed, with Liger", packed=True, liger=True),
    "packed_liger_saved": Contender("the same without checkpointing", packed=True, liger=True, recomputes=False),
    "packed_torchao": Contender("torchao, packed and compiled", packed=True, library="torchao"),
    "packed_te": Contender("Transformer Engine's Linear, packed", packed=True, library="transformer_engine"),
    "unsloth": Contender("Unsloth in bf16, padded", library="unsloth"),
    "ours": Contender("the stock script with `FP8Callback()`", callback={}),
    "ours_frozen": Contender("the same on a frozen FP8 base", library="frozen", callback={}),
    "ours_packed_eager": Contender("`cuda_graphs=False`, on packed batches", True, callback={"cuda_graphs": False}),
    "ours_always": Contender('`FP8Callback(recompute="always")`', callback={"recompute": "always"}),
    "ours_capped": Contender("`FP8Callback()` within 1.1 times the stock script's memory", callback={}, cap=1.1),
}

_PLAIN = "stock", "packed", "packed_liger", "ours", "ours_capped"
_CHECKPOINTED = "stock", "packed_liger", "packed_liger_saved", "ours", "ours_always", "ours_capped"
_8B = 32, 4096, 14336, 32, 8, 128, 128256
WORKLOADS = {
    "qwen3_0.6b": Workload("qwen3", (28, 1024, 3072, 16, 8, 128, 151936), True, Job(8, 2048, 600, 2), _PLAIN),
    "llama_1b": Workload("llama", (16, 2048, 8192, 32, 8, 64, 128256), True, Job(4, 2048, 600, 4), _PLAIN),
    "qwen3_4b": Workload(
        "qwen3", (36, 2560, 9728, 32, 8, 128, 151936), True, Job(4, 2048, 600, 4, checkpointing=True), _CHECKPOINTED
    ),
    "llama_8b_lora": Workload("llama", _8B, False, Job(2, 2048, 600, 4, 16, True), _CHECKPOINTED),
    "llama_8b_lora_wide": Workload("llama", _8B, False, Job(16, 2048, 600, 1, 16, True), _CHECKPOINTED),
}
