"""One contender on one workload, set up as that library's users would, which whole_step.py keeps in a process."""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from turns import kernel_times, median_time
from whole_step_plan import Contender, Workload

import fp8autocast as fp8
from fp8autocast.profiler import peers, run


def shifted_loss(logits: Tensor, labels: Tensor, *_: object, **__: object) -> Tensor:
    targets = labels.roll(-1, 1)
    targets[:, -1] = -100
    return F.cross_entropy(logits.float().view(-1, logits.shape[-1]), targets.view(-1))


def hugging_face_model(work: Workload, device: torch.device) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": work.width, "intermediate_size": work.hidden, "vocab_size": work.vocabulary}
    sizes |= {"num_attention_heads": work.heads, "num_key_value_heads": work.kv_heads}
    sizes |= {"num_hidden_layers": work.layers, "max_position_embeddings": work.length}
    config = AutoConfig.for_model(work.family, use_cache=False, **sizes, **work.config)
    dtype = torch.float32 if work.float32_weights else torch.bfloat16
    options = {"experts_implementation": "grouped_mm"} if "num_experts" in work.config else {}
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa", **options).train()
    if work.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if work.lora:
        import peft

        peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"), autocast_adapter_dtype=False)
    return model


class RebuiltLlama(nn.Module):
    """Transformer Engine's fused layers, between a Llama's own embedding and head."""

    def __init__(self, llama: Any, work: Workload) -> None:
        super().__init__()
        import transformer_engine.pytorch as te

        self.embedding, self.head = llama.get_input_embeddings(), llama.get_output_embeddings()
        del llama.model.layers
        self.stack = peers.TELlama(work.width, work.hidden, work.heads, work.kv_heads, work.layers, work.length,
                                   self.head.weight.dtype)  # fmt: skip
        if work.checkpointing:
            self.stack.call_layer = functools.partial(te.checkpoint, use_reentrant=False)
        self.loss = torch.compile(shifted_loss, dynamic=False)

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": self.loss(self.head(self.stack(self.embedding(input_ids))), labels)}


def _shard(model: Any, device: torch.device) -> None:
    import torch.distributed as dist
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if not dist.is_initialized():
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for layer in model.model.layers:
        fully_shard(layer, mp_policy=policy)
    fully_shard(model, mp_policy=policy)


class Trainer:
    """A call is one optimizer step. With `only_one_layer`, it compiles what the whole model will need."""

    def __init__(self, work: Workload, who: Contender, device: torch.device, only_one_layer: bool = False) -> None:
        torch.manual_seed(0)
        self.work, self.who, self.device = work, who, device
        self.block: Any = contextlib.nullcontext
        self.precompute_scales: Any = None
        self.model = getattr(self, f"_with_{who.library}")(hugging_face_model(work, device))
        layers = (self.model.stack if isinstance(self.model, RebuiltLlama) else self.model.model).layers
        if only_one_layer:
            del layers[1 + work.lora :]  # the first one's input then needs no gradient, so it has its own graph
        if who.compile:
            for layer in layers:
                layer.compile(dynamic=False)
            if who.library != "fp8autocast":
                self.model.loss_function = torch.compile(shifted_loss, dynamic=False)
        if work.fsdp:
            _shard(self.model, device)
        self.optimizer = torch.optim.AdamW(
            [one for one in self.model.parameters() if one.requires_grad], lr=1e-5, fused=True
        )

    def _with_torch(self, model: Any) -> Any:
        return model

    def _with_liger(self, model: Any) -> Any:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model)
        return model

    def _with_torchao(self, model: Any) -> Any:
        from torchao import float8

        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=self.work.fsdp)
        float8.convert_to_float8_training(model.model, config=config)
        self.precompute_scales = float8.precompute_float8_dynamic_scale_for_fsdp if self.work.fsdp else None
        return model

    def _with_transformer_engine(self, model: Any) -> Any:
        if self.work.family != "llama" or self.work.fsdp:
            raise NotImplementedError("only an unsharded Llama is rebuilt")
        self.block = peers.te_block("DelayedScaling")
        return RebuiltLlama(model, self.work)

    def _with_fp8autocast(self, model: Any) -> Any:
        self.block = functools.partial(fp8.fp8_autocast, fp8.DelayedScaling(guard=self.who.guard))
        if self.who.fp8_base:
            fp8.quantize_model_fp8(model)
        fp8.convert(model, fuse_loss=True, low_memory=self.who.low_memory, cuda_graphs=self.who.cuda_graphs)
        if self.work.fsdp and self.who.fp8_all_gather:
            from fp8autocast.distributed import enable_fp8_all_gather

            enable_fp8_all_gather(model)
            self.precompute_scales = fp8.precompute_fp8_scales_for_fsdp
        return model

    def __call__(self) -> None:
        work = self.work
        for index in range(work.micro_batches):
            ids = torch.randint(work.vocabulary, (work.sequences, work.length), device=self.device)
            block = self.block(is_first_microbatch=index == 0) if self.who.keeps_weights else self.block()
            with torch.autocast(self.device.type, torch.bfloat16, work.float32_weights and not work.fsdp), block:
                loss = self.model(input_ids=ids, labels=ids)["loss"]
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.precompute_scales is not None:
            self.precompute_scales(self.model)
        self.loss = loss.detach()


class Entrant:
    def __init__(self, work: Workload, who: Contender, device: torch.device, room: Any) -> None:
        warnings.simplefilter("ignore")
        self.case, self.device, self.room = (work, who, device), device, room

    def prepare(self) -> None:
        """Runs beside the other processes, as many at a time as `room` admits."""
        import torch._inductor.compile_fx
        import transformers.modeling_utils  # noqa: F401

        with self.room:
            try:
                Trainer(*self.case, only_one_layer=True)()
            finally:
                gc.collect()
                torch.cuda.empty_cache()

    def measure(self, args: Any, _: object) -> tuple[str, dict[str, Any]]:
        """Runs alone. Gives the device's name, and the figures."""
        device, step = self.device, Trainer(*self.case)
        row = median_time(step, device, args.rounds, args.seconds) | {"loss": step.loss.item()}
        return run.device_name(device), row | kernel_times(step, device)
