"""torchtitan 0.4's debug models through its own training engine, on two gloo ranks."""

import importlib
import importlib.metadata
import os
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

import fp8autocast as fp8
from fp8autocast.nn.layers import scaled_weights
from fp8autocast.saving import meta_of
from tests.support.ranks import Ranks
from tests.support.zoo import error

pytest.importorskip("torchtitan")
if importlib.metadata.version("torchtitan") < "0.4":
    pytest.skip("needs torchtitan 0.4", allow_module_level=True)

from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import transform_model_config_
from torchtitan.models.common.attention.attention import InnerAttention

from fp8autocast.integrations.torchtitan import FP8CheckpointManager, FP8Converter

TOKENS = 32


class PlainAttention(InnerAttention):
    """torchtitan's own have no backward pass on the CPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        def build_attention_metadata(self, *_, **__):
            return None

    def __init__(self, config):
        super().__init__()

    def forward(self, q_THK, k_THK, v_THV, **_):
        heads_first = (one.transpose(0, 1)[None].float() for one in (q_THK, k_THK, v_THV))
        y = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
        return y[0].transpose(0, 1).to(q_THK.dtype)


def debug_model(family, *converters, parallelism=None):
    flavors = importlib.import_module(f"torchtitan.models.{family}.flavors")
    config = flavors.build_model_config(
        "debugmodel_moe" if family == "qwen3" else "debugmodel",
        parallelism=parallelism or ParallelismConfig(),
        seq_len=TOKENS,
        converters=list(converters),
    )
    del config.layers[1:]
    config.local_compile_regions = []
    attention = config.layers[0].attention
    attention.inner_attention = PlainAttention.Config(sharding_config=attention.inner_attention.sharding_config)
    return config


def built(config):
    with torch.device("meta"):
        return config.build()


def in_fp8(model):
    return {layer.name.removeprefix("layers.0.") for layer in fp8.summary(model).layers if layer.fp8}


def engine_for(model, parallelism, folder, in_fp8, **options):
    from torchtitan.components.loss import CrossEntropyLoss
    from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
    from torchtitan.config import DebugConfig, TrainingConfig
    from torchtitan.training_engine import TrainingEngine

    training = {"steps": 4, "max_context_length": TOKENS, "num_tokens_per_microbatch_per_dp_rank": TOKENS}
    config = TrainingEngine.Config(
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-3)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=1),
        ),
        training=TrainingConfig(disable_cuda_graphs=True, **training),
        parallelism=parallelism,
        checkpointer=FP8CheckpointManager.Config(interval=2, keep_latest_k=0, **options) if in_fp8 else None,
        debug=DebugConfig(seed=0),
    )
    engine = TrainingEngine(config, model_config=model, max_num_documents=None, output_dir=str(folder))
    engine.initialize(hf_assets_path=str(folder))
    for module in engine.model_parts[0].modules():
        if hasattr(module, "set_force_sum_reduction_for_comms"):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no other
    return engine


def train(engine):
    """Up to step 4; saves step 2. Returns the losses, and the first step's gradients."""
    from torchtitan.components.data.types import TokenizedTrainingMicrobatch

    engine.load_checkpoint()
    losses, grads, count = [], None, torch.tensor([TOKENS])
    while (step := engine.num_completed_steps) < 4:
        seed = 0 if engine.parallelism_context.tp_enabled else dist.get_rank()
        tokens = torch.randint(32, (TOKENS + 1,), generator=torch.Generator().manual_seed(100 * seed + step))
        batch = TokenizedTrainingMicrobatch(
            input=tokens[:-1],
            labels=tokens[1:],
            positions=torch.arange(TOKENS),
            padding_mask=torch.zeros(TOKENS, dtype=torch.bool),
            loss_token_counts=count[0],
            routing_token_counts=count,
        )
        counts = {"global_loss_token_counts": TOKENS, "global_routing_token_counts": count}
        losses.append(engine.forward_backward(microbatch_groups=[[batch]], **counts).loss.item())
        grads = grads or [one.weight.grad.to_local().clone() for one in layers_with_weights(engine.model_parts[0])]
        engine.optim_step()
        if step == 1:
            engine.save_checkpoint()
    engine.close()
    return losses, grads


def layers_with_weights(model):
    return [one for name, one in model.named_modules() if name.endswith(("wqkv", "wo", "w13", "w2"))]


def histories(model):
    return {name: [one["amax_history"].tolist() for one in meta.values()] for name, meta in meta_of(model).items()}


def engine_case(_device, folder, family, degrees):
    os.environ["LOCAL_RANK"] = "0"
    parallelism = ParallelismConfig(**degrees)

    def run(*converters, **options):
        _clear_sharding_prop_cache()  # or DTensors come back with an earlier engine's mesh
        model = debug_model(family, *converters, parallelism=parallelism)
        engine = engine_for(model, parallelism, folder, bool(converters), **options)
        return *train(engine), engine.model_parts[0]

    with (
        mock.patch.multiple("torchtitan.tools.utils", device_type="cpu", device_module=torch.cpu),
        mock.patch("torchtitan.distributed.parallelism_context.device_type", "cpu"),
        mock.patch("torchtitan.training_engine.build_device_memory_monitor"),
    ):
        (losses, grads, whole), (plain, exact, _) = run(FP8Converter.Config()), run()
        rest, _, resumed = run(FP8Converter.Config(), load_only=True)
    assert losses == pytest.approx(plain, rel=0.03) and losses[-1] < losses[0], (losses, plain)
    errors = [error(ours, theirs) for ours, theirs in zip(grads, exact, strict=True)]
    assert len(errors) == len(in_fp8(whole)) == 4 and all(0.01 < one < 0.35 for one in errors), errors
    # Recomputation, which the engine turns on by default, records nothing twice.
    assert {int(meta["scaling_fwd"]["casts"][0]) for meta in meta_of(whole).values()} == {4}
    assert rest == losses[2:] and histories(resumed) == histories(whole)


@pytest.fixture(scope="module")
def ranks():
    yield (two := Ranks(2))
    two.stop()


@pytest.mark.parametrize(
    ("family", "degrees"),
    [
        ("llama3", {"data_parallel_shard_degree": 2}),
        ("llama3", {"tensor_parallel_degree": 2}),
        ("qwen3", {"data_parallel_shard_degree": 2}),
        ("qwen3", {"data_parallel_shard_degree": 2, "expert_parallel_degree": 2}),
    ],
    ids=["dense_fsdp", "dense_tensor_parallel", "moe_fsdp", "moe_expert_parallel"],
)
def test_trains_in_fp8_and_resumes(ranks, tmp_path, family, degrees):
    ranks.run(engine_case, tmp_path, family, degrees)


def test_the_head_the_router_and_filtered_layers_are_left():
    model = built(debug_model("qwen3", FP8Converter.Config(filter_fqns=["experts.w2"])))
    reasons = {layer.name.removeprefix("layers.0."): layer.reason for layer in fp8.summary(model).layers}
    assert len(scaled_weights(model)) == len(in_fp8(model)) == 3
    assert sorted(filter(None, reasons.values())) == [
        "MoE router",
        "filter_fqns has 'experts.w2'",
        "language-model head",
    ]
    for filters in (["layers"], ["auto_filter_small_kn"]):
        with pytest.raises(fp8.ConversionError, match="no layer"):
            built(debug_model("llama3", FP8Converter.Config(filter_fqns=filters)))


def test_lora_stays_on_top_of_the_fp8_gemm():
    from torchtitan.config.transform.lora import LoRATransform

    config = transform_model_config_(debug_model("llama3", FP8Converter.Config()), [LoRATransform()])
    model = config.build()
    layer, x = model.layers["0"].feed_forward.w13, torch.randn(8, config.dim)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    exact = layer(x)
    with fp8.fp8_autocast():
        rounded = layer(x)
    base = torch.einsum("ti,noi->tno", x, layer.weight)
    assert len(in_fp8(model)) == 4 and 0.005 < error(rounded, exact) < 0.05 and error(base, exact) > 0.2
