"""torchao and Transformer Engine, each set up as its own users would. Imported only on use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from .workloads import FEED_FORWARD, LINEAR, LN_LINEAR, Workload

_GATED: dict[str, Any] = {"activation": "swiglu", "normalization": "RMSNorm", "bias": False}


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
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        import transformer_engine.pytorch as te

        self.mlp = te.LayerNormMLP(workload.width, workload.hidden, params_dtype=torch.bfloat16, **_GATED)
        self.norm = te.RMSNorm(workload.width, dtype=torch.bfloat16)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.mlp(x))


class TELlama(nn.Module):
    """A Llama's layers and last norm."""

    def __init__(
        self, width: int, hidden: int, heads: int, kv_heads: int, layers: int, tokens: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        import transformer_engine.pytorch as te
        from transformer_engine.pytorch.attention import RotaryPositionEmbedding

        settings = _GATED | {"attention_dropout": 0, "hidden_dropout": 0, "attn_input_format": "bshd"}
        settings |= {"fuse_qkv_params": True, "num_gqa_groups": kv_heads, "params_dtype": dtype}
        self.layers = nn.ModuleList(te.TransformerLayer(width, hidden, heads, **settings) for _ in range(layers))
        self.norm = te.RMSNorm(width, dtype=dtype)
        self.angles = RotaryPositionEmbedding(width // heads)(max_seq_len=tokens).cuda()
        self.call_layer: Callable[..., Tensor] = nn.Module.__call__  # or a checkpoint

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = self.call_layer(layer, x, rotary_pos_emb=self.angles)
        return self.norm(x)


def rebuilt_in_te(work: Workload) -> nn.Module:
    """The workload's mathematics in Transformer Engine's fused layers, with weights of their own."""
    import transformer_engine.pytorch as te

    if work.kind in (LINEAR, LN_LINEAR):
        kind = te.Linear if work.kind == LINEAR else te.LayerNormLinear
        return kind(work.width, work.hidden, params_dtype=torch.bfloat16, bias=False)
    if work.kind == FEED_FORWARD:
        return _TEFeedForward(work)
    return TELlama(work.width, work.hidden, work.heads, work.kv_heads, work.layers, work.tokens, torch.bfloat16)
