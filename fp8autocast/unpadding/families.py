"""The decoders for which a packed row gives what the padded batch does. tests/unpadding/test_families.py shows each."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..nn.class_swap import original_class
from .attention import serve_attention

# By the config's `model_type`. Their tokens meet only in causal attention.
_NAMES = """
afmoe apertus arcee aria_text axk1 bitnet cohere cohere2 cohere2_moe cwm deepseek_v2 deepseek_v3 diffllama dots1
ernie4_5 ernie4_5_moe exaone4 exaone_moe flex_olmo gemma gemma3_text glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode
gpt_neox granite granitemoe granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax jais2 jetmoe
laguna llama mellum minicpm3 minimax_m2 ministral ministral3 mistral mixtral modernbert-decoder nanochat nemotron olmo
olmo2 olmo3 olmoe persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe seed_oss smollm3 solar_open starcoder2 youtu
"""
FAMILIES = frozenset(_NAMES.split())
WINDOW_ONLY_IN_MASK = frozenset(["phimoe", "qwen2_moe"])  # the others also pass it to the attention function
_CAUSAL_LAYERS = {"full_attention", "sliding_attention"}
# Settings with which attention does more than the packed one.
_OTHER_ATTENTION = (
    "attn_logit_softcapping",
    "use_bidirectional_attention",
    "attention_chunk_size",
    "add_cross_attention",
)


def is_known_decoder(module: nn.Module) -> bool:
    family = getattr(getattr(module, "config", None), "model_type", None)
    is_stock = original_class(module).__module__.startswith(("transformers.models.", "torch.distributed.fsdp"))
    is_base = getattr(module, "base_model", None) is module and getattr(module, "_supports_attention_backend", False)
    return family in FAMILIES and is_stock and is_base


def why_keeps_padding(decoder: Any) -> str | None:
    """From its class and its config alone."""
    config = getattr(decoder, "config", None)
    if not is_known_decoder(decoder):
        return f"{type(decoder).__name__} is not among the decoders that are known to allow it"
    if name := next((name for name in _OTHER_ATTENTION if getattr(config, name, None)), None):
        return f"its config sets {name}"
    layer_types = set(getattr(config, "layer_types", None) or ())
    if getattr(config, "is_causal", True) is False or not layer_types <= _CAUSAL_LAYERS:
        return "not all of its layers have causal attention"
    if decoder.config.model_type in WINDOW_ONLY_IN_MASK and decoder.config.sliding_window:
        return "its sliding window is only in its mask"
    if not serve_attention(name := decoder.config._attn_implementation):
        return f"its attention is {name!r}, and not transformers' own SDPA or FlashAttention"
    return None
