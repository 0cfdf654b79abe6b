"""Reads a checkpoint with vLLM's own config parser, model classes and weight loader, on the CPU.

Nothing is computed, so vLLM's binaries are not needed: whatever chooses a kernel gets a mock. Import this before
transformers, with the folder that `.ci/install_vllm` filled first on PYTHONPATH.
"""

# ruff: noqa: E402
from __future__ import annotations

import logging
import os
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

SCRATCH = tempfile.TemporaryDirectory()
os.environ |= dict.fromkeys(("VLLM_NO_USAGE_STATS", "HF_HUB_OFFLINE", "TORCHDYNAMO_DISABLE"), "1")
os.environ |= dict.fromkeys(("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT"), SCRATCH.name)
os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_LOGGING_LEVEL": "CRITICAL"}
logging.disable(logging.WARNING)
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
sys.modules["torchvision._meta_registrations"] = mock.Mock()  # it describes ops of binaries that are absent

from vllm import config as configs
from vllm import distributed
from vllm.model_executor.kernels import linear as linear_kernels
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.fused_moe.oracle import fp8 as expert_kernels
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import MLAAttentionImpl

TILE = 128
_SCALE_ENDINGS = "_scale", "_scale_inv"


class _NoKernel:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.input_quant_key = lambda: None


def _do_without_kernels() -> None:
    platform, choose_attention = type(current_platform), current_platform.get_attn_backend_cls

    def dense_attention(backend: Any, attn_selector_config: Any, **options: Any) -> str:
        return choose_attention(None, attn_selector_config._replace(use_sparse=False, kv_cache_dtype="auto"), **options)

    platform.get_attn_backend_cls = staticmethod(dense_attention)
    MLAAttentionImpl.is_sparse = True  # the CPU has no sparse attention, and the weights are the same
    platform.check_and_update_config = mock.Mock()
    torch.ops._C = mock.MagicMock()
    torch.cuda.Event = mock.MagicMock()
    registry._run_in_subprocess = lambda inspect: inspect()
    linear_kernels.choose_scaled_mm_linear_kernel = lambda *_, **__: _NoKernel
    expert_kernels.select_fp8_moe_backend.__code__ = (lambda *_, **__: (None, None)).__code__  # imported by name


_do_without_kernels()


def architectures() -> set[str]:
    return set(registry.ModelRegistry.get_supported_archs())


def load(folder: Path) -> nn.Module:
    """With vLLM's default checks. What the file does not fill is NaN."""
    settings = configs.ModelConfig(
        str(folder), skip_tokenizer_init=True, dtype="bfloat16", max_model_len=32, enforce_eager=True
    )
    config = configs.VllmConfig(
        model_config=settings,
        load_config=configs.LoadConfig(use_tqdm_on_load=False),
        cache_config=configs.CacheConfig(enable_prefix_caching=False),
    )
    with configs.set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.no_grad():
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(1, 0, Path(SCRATCH.name, "store").as_uri(), 0, "gloo")
        distributed.destroy_model_parallel()
        distributed.initialize_model_parallel()
        rotary_embedding._ROPE_DICT.clear()
        loader = get_model_loader(config.load_config)
        model = loader.create_model(vllm_config=config, model_config=settings)
        for weight in model.parameters():
            if weight.is_floating_point():
                weight.data.fill_(torch.nan)
        loader.load_weights(model, settings)
    return model


def _spread(scale: Tensor, weight: Tensor) -> Tensor:
    """To the weight's shape."""
    if scale.dim() < weight.dim():
        if not scale.isnan().any() and len(scale.unique()) > 1:
            raise ValueError("the layers that vLLM fuses have different scales, so it would round them again")
        return scale.max()
    if scale.shape[-2] == weight.shape[-2]:
        return scale
    return scale.repeat_interleave(TILE, -2).repeat_interleave(TILE, -1)[..., : weight.shape[-2], : weight.shape[-1]]


def values_of(model: nn.Module) -> dict[str, Tensor]:
    """Each parameter as vLLM's GEMMs would take it: FP8 bytes times their scales."""
    found, held = {}, {name: one.data for name, one in model.named_parameters()}
    for name, weight in held.items():
        found[name] = weight.float()
        if weight.dtype == torch.float8_e4m3fn:
            scale = next(held[name + ending] for ending in _SCALE_ENDINGS if name + ending in held)
            static = held.get(name.removesuffix("weight") + "input_scale", torch.ones(1))
            found[name] *= _spread(scale.float(), weight) * (_spread(static, weight) > 0)
    return found
