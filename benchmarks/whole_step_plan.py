"""The workloads and contenders of whole_step.py."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Workload:
    """A Hugging Face causal model, and how it is trained."""

    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    layers: int
    sequences: int
    length: int
    family: str = "llama"
    config: dict[str, Any] = field(default_factory=dict)
    micro_batches: int = 1
    float32_weights: bool = False  # under torch.autocast, or FSDP2's mixed precision
    checkpointing: bool = False
    fsdp: bool = False
    lora: bool = False  # of rank 16, on every linear layer but the head
    contenders: tuple[str, ...] = ("bf16", "te", "ours")

    def shrunk(self, by: int) -> Workload:
        """For a trial without a GPU."""
        if by == 1:
            return self
        sizes = {name: max(getattr(self, name) // by // 32, 1) * 32 for name in ("width", "hidden", "vocabulary")}
        rest = {"heads": 2, "kv_heads": 1, "layers": 2, "length": max(self.length // by, 8)}
        return dataclasses.replace(self, **sizes, **rest)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Contender:
    title: str
    library: str
    compile: bool = True
    low_memory: bool = False
    guard: bool = True
    cuda_graphs: bool = False
    fp8_all_gather: bool = True  # under FSDP2
    keeps_weights: bool = False  # across micro-batches
    fp8_base: bool = False  # under LoRA


CONTENDERS = {
    "bf16_eager": Contender("bf16, eager", "torch", compile=False),
    "bf16": Contender("bf16, compiled", "torch"),
    "liger": Contender("bf16 with Liger", "liger", compile=False),
    "torchao": Contender("torchao, compiled", "torchao"),
    "te": Contender("Transformer Engine, rebuilt fused", "transformer_engine", compile=False),
    "ours_eager": Contender("fp8autocast, eager", "fp8autocast", compile=False),
    "ours": Contender("fp8autocast, compiled", "fp8autocast"),
    "ours_graphed": Contender("fp8autocast, `cuda_graphs`", "fp8autocast", compile=False, cuda_graphs=True),
    "ours_low_memory": Contender("fp8autocast, compiled, `low_memory`", "fp8autocast", low_memory=True),
    "ours_unguarded": Contender("fp8autocast, compiled, `guard=False`", "fp8autocast", guard=False),
    "ours_kept_eager": Contender("fp8autocast, eager, cached weights", "fp8autocast", False, keeps_weights=True),
    "ours_kept": Contender("fp8autocast, compiled, cached weights", "fp8autocast", keeps_weights=True),
    "ours_bf16_gather": Contender("fp8autocast, compiled, bf16 all-gather", "fp8autocast", fp8_all_gather=False),
    "ours_fp8_base_eager": Contender("fp8autocast, eager, FP8 base", "fp8autocast", compile=False, fp8_base=True),
    "ours_fp8_base": Contender("fp8autocast, compiled, FP8 base", "fp8autocast", fp8_base=True),
}

_TIED = {"tie_word_embeddings": True}
_MOE = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_EVERYONE = "bf16_eager", "bf16", "liger", "torchao", "te", "ours_eager", "ours", "ours_low_memory"
_BOTH_WAYS = "bf16_eager", "bf16", "ours_eager", "ours"
_1B = Workload(2048, 8192, 32, 8, 128256, 16, 8, 2048, config=_TIED, contenders=_EVERYONE)
# A quarter of the layers and of the vocabulary, so that each part has its share of the whole model's time.
_QUARTER_8B = Workload(4096, 14336, 32, 8, 32064, 8, 4, 4096)
_TWELFTH_30B = Workload(2048, 6144, 32, 4, 12672, 4, 4, 4096, "qwen3_moe", _MOE, contenders=_BOTH_WAYS)  # Qwen3-30B-A3B
WORKLOADS = {
    "llama_1b": _1B,
    "llama_1b_short": dataclasses.replace(
        _1B,
        sequences=2,
        length=1024,
        micro_batches=8,
        contenders=(*_BOTH_WAYS, "ours_graphed", "ours_kept_eager", "ours_kept"),
    ),
    "qwen3_1.7b": Workload(2048, 6144, 16, 8, 151936, 28, 4, 2048, "qwen3", _TIED, contenders=_BOTH_WAYS),
    "llama_8b_quarter": dataclasses.replace(_QUARTER_8B, contenders=("bf16", "torchao", "te", "ours_eager", "ours")),
    "llama_8b_short": dataclasses.replace(
        _QUARTER_8B, sequences=1, micro_batches=4, contenders=("bf16", "ours_eager", "ours_kept_eager")
    ),
    "moe_30b_twelfth": _TWELFTH_30B,
    "moe_lora": dataclasses.replace(_TWELFTH_30B, lora=True, contenders=("bf16_eager", "bf16", "ours_fp8_base_eager")),
    "float32_weights": dataclasses.replace(_QUARTER_8B, sequences=2, float32_weights=True),
    "fsdp": dataclasses.replace(
        _QUARTER_8B, sequences=2, float32_weights=True, fsdp=True, contenders=("bf16", "ours", "ours_bf16_gather")
    ),
    "lora": dataclasses.replace(_QUARTER_8B, lora=True, contenders=("bf16", "ours_eager", "ours", "ours_fp8_base")),
    "llama_8b": dataclasses.replace(_QUARTER_8B, vocabulary=128256, layers=32, sequences=2, checkpointing=True),
}
