"""torchao and Transformer Engine, each set up as its own users would. Imported only on use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from .workloads import FEED_FORWARD, LINEAR, LN_LINEAR, Workload


def with_torchao(model: nn.Module, layers: Collection[str], recipe: str) -> nn.Module:
    from torchao import float8

    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    return float8.convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name in layers)


def te_block(recipe_class: str) -> Callable[[], AbstractContextManager[Any]]:
    import transformer_engine.common.recipe as recipes
    import transformer_engine.pytorch as te

    return functools.partial(te.autocast, enabled=True, recipe=getattr(recipes, recipe_class)())


def _te_linear(layer: nn.Linear) -> nn.Module:
    import transformer_engine.pytorch as te

    weight, has_bias = layer.weight, layer.bias is not None
    twin = te.Linear(
        layer.in_features, layer.out_features, bias=has_bias, params_dtype=weight.dtype, device=weight.device
    )
    for name, parameter in layer.named_parameters():
        getattr(twin, name).requires_grad_(parameter.requires_grad).detach().copy_(parameter.detach())
    return twin


def with_te_linears(model: nn.Module, layers: Collection[str]) -> nn.Module:
    for name in layers:
        layer = model.get_submodule(name)
        if isinstance(layer, nn.Linear):
            if not name:
                return _te_linear(layer)
            model.set_submodule(name, _te_linear(layer))
    return model


class _TEFeedForward(nn.Module):
    def __init__(self, workload: Workload, **settings: Any) -> None:
        super().__init__()
        import transformer_engine.pytorch as te

        self.mlp = te.LayerNormMLP(workload.width, workload.hidden, **settings)
        self.norm = te.RMSNorm(workload.width, dtype=torch.bfloat16)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.mlp(x))


class _TELlama(nn.Module):
    def __init__(self, workload: Workload, **settings: Any) -> None:
        super().__init__()
        import transformer_engine.pytorch as te
        from transformer_engine.pytorch.attention import RotaryPositionEmbedding

        settings |= {"attention_dropout": 0, "hidden_dropout": 0, "attn_input_format": "bshd"}
        settings |= {"fuse_qkv_params": True, "num_gqa_groups": workload.kv_heads}
        sizes = workload.width, workload.hidden, workload.heads
        self.layers = nn.ModuleList(te.TransformerLayer(*sizes, **settings) for _ in range(workload.layers))
        self.norm = te.RMSNorm(workload.width, dtype=torch.bfloat16)
        self.angles = RotaryPositionEmbedding(workload.width // workload.heads)(max_seq_len=workload.tokens).cuda()

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=self.angles)
        return self.norm(x)


def rebuilt_in_te(workload: Workload) -> nn.Module:
    """The workload's mathematics in Transformer Engine's fused layers, with weights of their own."""
    import transformer_engine.pytorch as te

    settings: dict[str, Any] = {"params_dtype": torch.bfloat16, "bias": False}
    if workload.kind in (LINEAR, LN_LINEAR):
        return (te.Linear if workload.kind == LINEAR else te.LayerNormLinear)(
            workload.width, workload.hidden, **settings
        )
    kind = _TEFeedForward if workload.kind == FEED_FORWARD else _TELlama
    return kind(workload, activation="swiglu", normalization="RMSNorm", **settings)
