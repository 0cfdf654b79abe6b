"""The workloads and contenders of breadth.py. Models have random weights, and most are cut to a few layers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Case(NamedTuple):
    model: nn.Module
    blocks: Any  # what its users compile
    call: Callable[[], Tensor]


@dataclass(frozen=True)
class Size:
    """`batch` multiplies the tokens of a call. `tiny` is for a trial without a GPU."""

    batch: float = 1.0
    tiny: bool = False

    def width(self, real: int, tiny: int) -> int:
        return tiny if self.tiny else real

    def count(self, real: int, tiny: int) -> int:
        return max(round(self.width(real, tiny) * self.batch), 1)


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def generation(size: Size, sequences: int, layers: int, **options: Any) -> Case:
    """Llama 8B's layers and an eighth of its vocabulary. 128 tokens of prompt, and 16 new ones."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    widths = {"hidden_size": size.width(4096, 64), "intermediate_size": size.width(14336, 128)}
    heads = {"num_attention_heads": size.width(32, 4), "num_key_value_heads": size.width(8, 2)}
    config = LlamaConfig(num_hidden_layers=size.width(layers, 1), vocab_size=size.width(16032, 256), **widths, **heads)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ids = torch.randint(3, 200, (size.count(sequences, 2), size.width(128, 8)))
    options |= {"attention_mask": torch.ones_like(ids), "min_new_tokens": 16, "max_new_tokens": 16, "pad_token_id": 0}
    return Case(model, (), lambda: model.generate(ids, **options))


def wan(size: Size) -> Case:
    """Wan 14B's blocks, on 7,800 tokens of video."""
    from diffusers import WanTransformer3DModel

    model = WanTransformer3DModel(num_attention_heads=size.width(40, 1), ffn_dim=size.width(13824, 128), num_layers=2)
    video = _noise(1, 16, size.width(5, 1), 2 * size.count(30, 2), size.width(104, 4))
    timestep, text = torch.tensor([500]), _noise(1, size.width(512, 8), 4096)
    return Case(model, model.blocks, lambda: model(video, timestep, text).sample)


def flux(size: Size, lora: bool = False) -> Case:
    """One double-stream and two single-stream blocks, on 4,096 tokens of image and 512 of text."""
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(num_layers=1, num_single_layers=2, num_attention_heads=size.width(24, 1))
    if lora:
        from peft import LoraConfig

        torch.backends.cuda.enable_cudnn_sdp(False)  # its backward crashes here in torch 2.11, in bf16 too
        targets = ["to_q", "to_k", "to_v", "to_out.0", "proj_mlp", "net.0.proj", "net.2"]
        model.requires_grad_(False).add_adapter(LoraConfig(r=16, target_modules=targets))
    image, text = size.count(4096, 16), size.width(512, 8)
    inputs = _noise(1, image, 64), _noise(1, text, 4096), _noise(1, 768), _noise(1), _noise(image, 3), _noise(text, 3)
    return Case(model, [*model.transformer_blocks, *model.single_transformer_blocks], lambda: model(*inputs).sample)


def vision_transformer(size: Size) -> Case:
    import timm

    model = timm.create_model("vit_huge_patch14_224", depth=4, embed_dim=size.width(1280, 64))
    images = _noise(size.count(128, 1), 3, 224, 224)
    return Case(model, model.blocks, lambda: model(images))


def bert(size: Size) -> Case:
    from transformers import BertConfig, BertModel

    widths = {"hidden_size": size.width(1024, 64), "intermediate_size": size.width(4096, 128)}
    model = BertModel(BertConfig(num_attention_heads=16, num_hidden_layers=size.width(6, 1), **widths))
    ids = torch.randint(3, 200, (size.count(64, 2), size.width(512, 16)))
    return Case(model, model.encoder.layer, lambda: model(ids).last_hidden_state)


class HandWrittenBlock(nn.Module):
    """Norms without weights, one projection for q, k and v, and a squared ReLU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(F.rms_norm(x, x.shape[-1:])).unflatten(-1, (3, -1, 128))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.relu(self.up(F.rms_norm(x, x.shape[-1:]))).square())


def hand_written_gpt(size: Size) -> Case:
    model = nn.Sequential(*[HandWrittenBlock(size.width(2048, 128)) for _ in range(4)])
    x = _noise(size.count(16, 1), size.width(2048, 16), size.width(2048, 128))
    return Case(model, model, lambda: model(x))


class Workload(NamedTuple):
    build: Callable[[Size], Case]
    trains: bool  # forward and backward; otherwise ours is frozen
    contenders: tuple[str, ...] = ("bf16_eager", "bf16", "torchao", "ours_eager", "ours")


class Contender(NamedTuple):
    title: str
    library: str
    compiles: bool


CONTENDERS = {
    "bf16_eager": Contender("bf16, eager", "torch", False),
    "bf16": Contender("bf16, compiled", "torch", True),
    "torchao": Contender("torchao, compiled", "torchao", True),
    "ours_eager": Contender("fp8autocast, eager", "fp8autocast", False),
    "ours": Contender("fp8autocast, compiled", "fp8autocast", True),
}
_EAGER, _STATIC = ("bf16_eager", "ours_eager"), ("bf16", "ours_eager")  # on a static cache, transformers compiles
WORKLOADS = {
    "generate_1": Workload(lambda size: generation(size, 1, 4), False, _EAGER),
    "generate_32": Workload(lambda size: generation(size, 32, 4), False, _EAGER),
    "static_1": Workload(lambda size: generation(size, 1, 32, cache_implementation="static"), False, _STATIC),
    "static_32": Workload(lambda size: generation(size, 32, 32, cache_implementation="static"), False, _STATIC),
    "wan_14b": Workload(wan, False),
    "flux": Workload(flux, False),
    "flux_lora": Workload(lambda size: flux(size, lora=True), True),
    "vit_huge": Workload(vision_transformer, True),
    "bert_large": Workload(bert, True),
    "own_gpt": Workload(hand_written_gpt, True),
}
