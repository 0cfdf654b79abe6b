"""transformers' expert layers alone, with a routing to run them on."""

import copy
import importlib

import pytest
import torch

import fp8autocast as fp8

# For each family: its module, its class of experts, its config, and that config's names for their count and width.
FAMILIES = {
    "Qwen3Moe": ("qwen3_moe", "Qwen3MoeExperts", "Qwen3MoeConfig", "num_experts", "moe_intermediate_size"),
    "GptOss": ("gpt_oss", "GptOssExperts", "GptOssConfig", "num_local_experts", "intermediate_size"),
    "NemotronH": ("nemotron_h", "NemotronHExperts", "NemotronHConfig", "n_routed_experts", "moe_intermediate_size"),
}


def experts(family="Qwen3Moe", count=4, width=128, hidden=128, device="cpu", dtype=torch.float32, **changes):
    transformers = pytest.importorskip("transformers")
    package, kind, config, count_name, hidden_name = FAMILIES[family]
    if not hasattr(transformers, config):
        pytest.skip(f"this transformers has no {family}")
    config = getattr(transformers, config)(hidden_size=width, **{count_name: count, hidden_name: hidden}, **changes)
    config._experts_implementation = "eager"
    module = getattr(importlib.import_module(f"transformers.models.{package}.modeling_{package}"), kind)(config)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=width**-0.5)
    return module.to(device, dtype)


def routed(tokens=96, count=4, choices=2, width=128, device="cpu", dtype=torch.float32, odds=None):
    """The input, the indices and the weights."""
    odds = torch.ones(count) if odds is None else odds
    indices = torch.multinomial(odds.expand(tokens, count), choices) if tokens else torch.zeros(0, choices).long()
    x, weights = torch.randn(tokens, width), torch.rand(tokens, choices) + 0.1
    return x.to(device, dtype), indices.to(device), weights.to(device, dtype)


def outcome(module, inputs, recipe=None, run=None, **block):
    """The output and every gradient, by name."""
    dtype, (x, indices, weights) = next(module.parameters()).dtype, inputs
    x, weights = (one.detach().to(dtype).requires_grad_() for one in (x, weights))
    module.zero_grad()
    with fp8.fp8_autocast(recipe, enabled=dtype != torch.float64, **block):
        y = (module if run is None else run)(x, indices, weights)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    y.backward(dy.to(y))
    grads = {name: one.grad for name, one in module.named_parameters() if one.requires_grad}
    return {"y": y.detach(), "x": x.grad, "weights": weights.grad} | grads


def exact(module, inputs):
    """transformers' own loop in float64."""
    return outcome(copy.deepcopy(module).double(), inputs)
