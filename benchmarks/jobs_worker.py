"""One contender on one fine-tuning job, which jobs.py keeps in a process."""

from __future__ import annotations

import dataclasses
import gc
import itertools
import os
import tempfile
import warnings
from typing import Any

import torch
import transformers
from jobs_plan import Contender, Workload
from torch import Tensor, nn
from torch.nn import functional as F

from fp8autocast import quantize_model_fp8, summary
from fp8autocast.integrations.huggingface import FP8Callback
from fp8autocast.profiler import ProfileError, jobs, peers, run
from fp8autocast.unpadding.attention import Sequences, packed_attention


def pack(rows: jobs.Rows) -> dict[str, Any]:
    """As TRL's `padding_free` does. A last sequence without labels makes the length one that FP8 peers accept."""
    spare = torch.zeros(16 - sum(len(row["labels"]) for row in rows) % 16, dtype=torch.long)
    ids, labels = [*(row["input_ids"] for row in rows), spare], [*(row["labels"] for row in rows), spare - 100]
    lengths = list(map(len, ids))
    columns = {"input_ids": ids, "labels": labels, "position_ids": list(map(torch.arange, lengths))}
    ends = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    batch = {name: torch.cat(parts)[None] for name, parts in columns.items()}
    return batch | {"cu_seq_lens_q": ends, "max_length_q": max(lengths)}


@torch.compiler.disable
def attend_packed(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, __: Any, scaling: float, **layout: Any) -> Any:
    sequences = Sequences(layout["cu_seq_lens_q"], range(layout["max_length_q"]))
    return packed_attention(*(one.squeeze(0).transpose(0, 1) for one in (q, k, v)), sequences, scaling)[None], None


def _language_model(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "peft_config") else model


def _loss(logits: Tensor, labels: Tensor, *_: Any, num_items_in_batch: Tensor, **__: Any) -> Tensor:
    return F.cross_entropy(logits[0, :-1].float(), labels[0, 1:], reduction="sum") / num_items_in_batch


def compiled(model: Any) -> Any:
    for layer in _language_model(model).model.layers:
        layer.compile(dynamic=True)
    _language_model(model).loss_function = torch.compile(_loss, dynamic=True)
    return model


def with_torchao(model: Any) -> Any:
    from torchao.float8 import convert_to_float8_training

    convert_to_float8_training(_language_model(model).model, module_filter_fn=lambda _, name: "lora_" not in name)
    return compiled(model)


def with_transformer_engine(model: Any) -> Any:
    """Its Linear in place of torch's, which is what Accelerate does."""
    import transformer_engine.pytorch as te

    decoder, block = _language_model(model).model, peers.te_block("DelayedScaling")
    for name, linear in list(decoder.named_modules()):
        if type(linear) is nn.Linear and "lora_" not in name:
            theirs = te.Linear(linear.in_features, linear.out_features, bias=False, params_dtype=torch.bfloat16)
            theirs.weight.data.copy_(linear.weight)
            decoder.set_submodule(name, theirs.requires_grad_(linear.weight.requires_grad))
    forward = decoder.forward

    def in_block(*args: Any, **kwargs: Any) -> Any:
        with block():
            return forward(*args, **kwargs)

    decoder.forward = in_block
    return model


def with_unsloth(config: Any, job: jobs.Job, device: torch.device) -> Any:
    """It takes a model only from a folder, with a tokenizer."""
    import tokenizers
    from unsloth import FastLanguageModel

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2, "?": 3}, "?"))
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    with tempfile.TemporaryDirectory() as folder:
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
        jobs.random_model(config, dataclasses.replace(job, lora_rank=0), device).save_pretrained(folder)
        gc.collect()
        options = {"load_in_4bit": False, "full_finetuning": not job.lora_rank, "use_gradient_checkpointing": True}
        model, _ = FastLanguageModel.from_pretrained(folder, job.longest, torch.bfloat16, **options)
    return FastLanguageModel.get_peft_model(model, job.lora_rank) if job.lora_rank else model


def frozen(model: Any) -> Any:
    quantize_model_fp8(model)
    return model


PREPARE = {
    "compile": compiled,
    "torchao": with_torchao,
    "transformer_engine": with_transformer_engine,
    "frozen": frozen,
}


class Entrant:
    def __init__(self, work: Workload, who: Contender, device: torch.device, room: Any) -> None:
        warnings.simplefilter("ignore")
        os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
        transformers.AttentionInterface.register("packed", attend_packed)
        self.work, self.who, self.device, self.room = work, who, device, room
        self.job = dataclasses.replace(work.job, checkpointing=work.job.checkpointing and who.recomputes)

    def _set_up(self, **changes: Any) -> tuple[Any, dict[str, Any]]:
        who, config = self.who, transformers.AutoConfig.for_model(**self.work.config() | changes)
        if who.library == "unsloth":
            model = with_unsloth(config, self.job, self.device)
        else:
            attention = "packed" if who.packed else "sdpa"
            model = jobs.random_model(config, self.job, self.device, attn_implementation=attention)
            model = PREPARE[who.library](model) if who.library else model
        callbacks = [] if who.callback is None else [FP8Callback(**who.callback)]
        return model, {
            "callbacks": callbacks,
            "collate": pack if who.packed else jobs.pad,
            "use_liger_kernel": who.liger,
        }

    def prepare(self) -> None:
        """Imports and compiles beside the other processes, on two layers."""
        import peft  # noqa: F401

        with self.room, tempfile.TemporaryDirectory() as folder:
            model, options = self._set_up(num_hidden_layers=2)
            jobs.make_trainer(model, dataclasses.replace(self.job, batch=2), folder, 2, **options).train()
            del model, options
            gc.collect()
            torch.cuda.empty_cache()

    def measure(self, _: object, earlier: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        on_gpu = self.device.type == "cuda"
        if self.who.cap and on_gpu:
            if "gib" not in earlier.get("stock", {}):
                raise ProfileError("a memory cap needs the peak of `stock`; list that first")
            cap = self.who.cap * earlier["stock"]["gib"] * 2**30
            torch.cuda.set_per_process_memory_fraction(min(cap / torch.cuda.mem_get_info()[1], 1.0))
        model, options = self._set_up()
        row: dict[str, Any] = jobs.time_job(model, self.job, kernels=on_gpu, **options)
        return run.device_name(self.device), row | (
            {"features": summary(model).features} if options["callbacks"] else {}
        )
