"""What users store since 0.2.0: experts, adapters, the fused loss and block scales. stored.py writes it."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import fp8autocast as fp8
from fp8autocast.distributed import ScalingState
from tests.support.checkpoints import mixture
from tests.support.language_models import frozen, in_transformers, llama, tokens, with_lora

RECIPE = fp8.DelayedScaling(amax_history_len=4)
EXPORTS = "rowwise", "static", "blockwise"
SIZES = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1, use_cache=False)


def small():
    return llama("Qwen3Moe", **SIZES, num_experts=2, num_experts_per_tok=2, moe_intermediate_size=16)


def step(model, seed=9):
    model.zero_grad()
    with fp8.fp8_autocast(RECIPE):
        loss = model(input_ids=tokens(seed), labels=tokens(seed)).loss
    loss.backward()
    return [loss.detach(), *(one.grad.clone() for one in model.parameters() if one.grad is not None)]


def trained(model):
    for seed in range(2):
        step(model, seed)
    model.zero_grad()
    return model


MODELS = {
    "experts": lambda: trained(fp8.convert(small(), fuse_loss=True)),
    "frozen_experts": lambda: frozen(small(), "rowwise", None),
    "adapters": lambda: trained(fp8.convert(with_lora(frozen(llama(**SIZES), "rowwise", None)))),
    "packed": lambda: trained(fp8.always_fp8(llama(**SIZES), RECIPE, unpad=True)),
    "adapters_on_experts": lambda: with_lora(
        frozen(small(), "rowwise", None), [], target_parameters=["experts.gate_up_proj", "experts.down_proj"]
    ),
}


def versions():
    """Of the libraries whose objects the pickles hold."""
    return [pytest.importorskip(name).__version__ for name in ("transformers", "peft")]


def write(folder):
    """Returns what each must compute. For an export, that is what transformers made of it."""
    expected = {"versions": versions()}
    for name, make in MODELS.items():
        torch.manual_seed(0)
        model = make()
        torch.save(model, folder / f"{name}.pt")
        if name == "experts":
            fp8.save_meta(model, folder / "experts.npz")
            dcp.save({"model": model, "fp8": ScalingState(model)}, checkpoint_id=folder / "distributed_experts")
            metas = model.model.layers[0].mlp.experts.fp8_meta
            expected["histories"] = {key: meta.amax_history.clone() for key, meta in metas.items()}
        if name == "frozen_experts":
            torch.save(model.state_dict(), folder / "frozen_experts_state_dict.pt")
        expected[name] = step(model)
    for scheme in EXPORTS:
        torch.manual_seed(0)
        narrow = dict(num_experts=3, moe_intermediate_size=128, num_experts_per_tok=3)
        model = mixture(**narrow) if scheme == "blockwise" else small()
        fp8.export(frozen(model, scheme, tokens()), folder / f"export_{scheme}")
        with torch.no_grad():
            expected[f"export_{scheme}"] = in_transformers(folder / f"export_{scheme}")(tokens()).logits
    return expected
