"""Reads checkpoints without the package, and builds the models that their tests share."""

import json
import re

import pytest
import torch

from tests.support.language_models import llama


def tensors_in(folder):
    load_file = pytest.importorskip("safetensors.torch").load_file
    return {name: one for path in folder.glob("*.safetensors") for name, one in load_file(path).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_in(folder) | changes))


def dequantised(folder):
    """Each weight times its scales, in float64."""
    tensors, weights = tensors_in(folder), {}
    for name, values in tensors.items():
        scale = tensors.get(f"{name}_scale", tensors.get(f"{name}_scale_inv", torch.ones(1))).double()
        if scale.dim() > 1 and scale.shape[-2] != values.shape[-2]:
            blocks = torch.kron(scale.contiguous(), torch.ones(128, 128).double())
            scale = blocks[..., : values.shape[-2], : values.shape[-1]]
        if not re.search("_(scale|scale_inv|zero_point)$", name):
            weights[name] = values.double() * scale
    return weights


def ignores(folder, layer):
    """As engines match a layer's name."""
    settings = config_in(folder)["quantization_config"]
    listed = settings.get("ignore", settings.get("modules_to_not_convert"))
    return any(re.match(one[3:], layer) if one.startswith("re:") else one == layer for one in listed)


def mixture(kind="Qwen3Moe", **changes):
    """Wide enough for blocks of 128."""
    sizes = dict(hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_key_value_heads=2, head_dim=64)
    experts = {"num_local_experts": 3} if kind == "Mixtral" else {"num_experts": 3, "moe_intermediate_size": 256}
    model = llama(kind, **sizes | experts | {"num_experts_per_tok": 2, "initializer_range": 0.05} | changes)
    for name, weight in model.named_parameters():
        if "experts" in name:  # so that every block needs its own scale
            weight.data *= 2 ** torch.randn(3, weight.shape[1] // 16, 1).repeat_interleave(16, 1)
    return model


def vision_language():
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    text, vision = dict(vocab_size=96, num_key_value_heads=1, head_dim=16), dict(image_size=16, patch_size=8)
    config = transformers.Gemma3Config(
        text_config=sizes | text, vision_config=sizes | vision | {"vision_use_head": False}, mm_tokens_per_image=4
    )
    return transformers.Gemma3ForConditionalGeneration(config).eval()


def wan():
    sizes = dict(
        num_attention_heads=2, attention_head_dim=32, in_channels=16, out_channels=16, text_dim=64, freq_dim=32
    )
    model = pytest.importorskip("diffusers").WanTransformer3DModel(
        **sizes, ffn_dim=128, num_layers=1, rope_max_seq_len=32
    )
    inputs = dict(hidden_states=torch.randn(1, 16, 2, 8, 8), encoder_hidden_states=torch.randn(1, 8, 64))
    return model.eval(), inputs | {"timestep": torch.tensor([500])}
