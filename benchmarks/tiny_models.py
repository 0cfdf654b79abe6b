"""A tiny model of any family in transformers, made by shrinking the family's default config."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

WIDTH, VOCABULARY, MAX_WEIGHTS = 128, 320, 30_000_000
KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "vision-language": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
# The first pattern that matches a setting's whole name gives its largest value.
LIMITS = {
    r"index_topk|mamba_chunk_size|chunk_size": 16,
    r".*(per_tok|per_token|top_?k|moe_k|experts_top_k)": 2,
    r"n(um)?_group|topk_group|.*n_groups|.*shared_experts?|first_k_dense_replace|num_dense_layers|o_groups": 1,
    r".*experts|moe_num_.*|zero_expert_num": 4,
    r".*vocab(_size.*)?": VOCABULARY,
    r".*codebook_size|num_embeddings|(base|latent)_channels": 32,
    r".*(heads?|query_groups|attention_groups)": 1,
    r".*(layers?|blocks|depth|layers_per_.*)": 2,
    r"qk_(rope|nope)_head_dim": WIDTH // 2,
    r"max_.*positions?(_embeddings)?|n_positions|max_seq_len": 256,
    r".*(hidden|embed|embedding|intermediate|ffn|mlp|model|lru|projection|proj|output|out|input)_?(size|dim|width|dims).*"
    r"|d_(model|ff|kv|inner)|n_(embd|inner)|.*_rank|.*head_(dim|size)|.*_dim|dim|kv_channels|dff|.*_d_ssm|width": WIDTH,
}
DEPTH = "num_hidden_layers"
# What the rules above do not get right, by model type.
_MAMBA = {"mamba_n_heads": 2, "mamba_d_head": WIDTH, "mamba_d_state": 16}
_HYBRID = {"layer_types": ["sliding_attention", "full_attention"]}
_GLM_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 24, 24]}}
_IMAGE_TOKENS = {"vocabulary_map": {"<image>": 300, "<|extra_200|>": 301}}
_ROPE_BY_LAYER = {"rope_parameters": {"full_attention": _GLM_ROPE["rope_parameters"]}}
_ZAMBA = {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 2 * WIDTH}
_TWO_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
SETTINGS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["bamba", "granitemoehybrid"], _MAMBA),
    **dict.fromkeys(["chameleon", "emu3"], _IMAGE_TOKENS),
    **dict.fromkeys(["glm4v_text", "glm_ocr_text"], _GLM_ROPE),
    **dict.fromkeys(["gemma4_text", "gemma4_unified_text"], _HYBRID | {"hidden_size_per_layer_input": 0}),
    "diffllama": _TWO_HEADS,
    "bailing_hybrid": {"n_group": 1, "num_local_experts": 8, "num_experts": 8},
    "cohere_compass_text": _ROPE_BY_LAYER,
    "diffusion_gemma_text": _HYBRID | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": WIDTH},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "hunyuan_vl_text": _GLM_ROPE,
    "mimo_v2_flash": _TWO_HEADS | {"num_key_value_heads": 1},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 1, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 2 * WIDTH},
    "florence_vision": {
        "depths": [1, 1, 1, 1],
        "embed_dim": [32, 32, 64, WIDTH],
        "num_heads": [1] * 4,
        "num_groups": [1] * 4,
    },
    "gemma3n_text": _HYBRID | {"num_kv_shared_layers": 0},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "molmo2_adapter": {"vision_feature_layer": [0, 1]},
    "molmo3_adapter": {"vision_feature_layer": [0, 1]},
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": [WIDTH // 2] * 2},
    "step3p5": {"sliding_window": 64},
    "xlnet": {"d_head": WIDTH},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA | {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "zamba2": _ZAMBA | {"mamba_headdim": 2 * WIDTH},
}
# For settings that a default config leaves open, though the model needs them.
UNSET = {
    "head_dim": WIDTH,
    "num_key_value_heads": 1,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
}


class DisagreementError(Exception):
    """FP8 gave something other than the original model did, beyond rounding."""


def families() -> dict[str, str]:
    """The kind of each class. A family's class for images and its class for text are both there."""
    found = {}
    for kind, names in KINDS.items():
        for value in names.values():
            found[value if isinstance(value, str) else value[0]] = kind
    return dict(sorted(found.items(), key=lambda item: item[0].lower()))


def _shrunk_value(name: str, value: Any, depth: int | None) -> Any:
    if isinstance(value, dict):
        return _shrunk(value) if "model_type" in value or name.endswith("config") else value
    if isinstance(value, (list, tuple)) and len(value) == depth and depth > 2:
        kinds = list(dict.fromkeys(map(repr, value)))
        other = next(one for one in value if repr(one) == kinds[-1])
        return [_shrunk_value(name, one, None) for one in (value[0], other)]
    if isinstance(value, bool) or not isinstance(value, int):
        return value
    if re.fullmatch(r".*(token_id|token_index|_index|_id)", name):
        return value if value < VOCABULARY else VOCABULARY - 1 - value % 50
    return min(value, next((limit for pattern, limit in LIMITS.items() if re.fullmatch(pattern, name)), value))


def _shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    depth = settings.get(DEPTH, settings.get("num_layers"))
    result = {name: _shrunk_value(name, value, depth) for name, value in settings.items() if isinstance(name, str)}
    return result | copy.deepcopy(SETTINGS.get(settings.get("model_type"), {}))


def _derived_again(settings: dict[str, Any]) -> dict[str, Any]:
    """Without the lists that a config fills in from its other settings."""
    lists = [name for name, one in settings.items() if isinstance(one, list) and re.search("layer|block", name)]
    kept = {name: one for name, one in settings.items() if name not in (*lists, "per_layer_config")}
    kept |= {name: value for name, value in UNSET.items() if kept.get(name, value) is None}
    kept |= copy.deepcopy(SETTINGS.get(settings.get("model_type"), {}))
    return {name: _derived_again(one) if isinstance(one, dict) else one for name, one in kept.items()}


def _attempts(kind: Any) -> Iterator[dict[str, Any]]:
    own = SETTINGS.get(kind.config_class.model_type, {})
    try:
        settings = _shrunk(kind.config_class().to_dict())
    except Exception:  # it has no defaults
        settings = _shrunk(kind.config_class(**copy.deepcopy(own)).to_dict())
    yield settings
    yield _derived_again(settings)


def _built(kind: Any, settings: dict[str, Any]) -> Any:
    config = kind.config_class.from_dict(copy.deepcopy(settings) | {"dtype": "float32"})
    with torch.device("meta"):
        if (size := kind(copy.deepcopy(config)).num_parameters()) > MAX_WEIGHTS:
            raise ValueError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    model = kind(config).eval()
    for weight in model.parameters():
        if weight.dim() > 1 and weight.is_floating_point() and not 1e-4 < weight.detach().std() < 10:
            torch.nn.init.normal_(weight, std=0.02)  # zeros would hide a mistake
    return model


def tokens() -> torch.Tensor:
    return torch.randint(5, 200, (2, 16), generator=torch.Generator().manual_seed(0))


def call(model: Any, **more: Any) -> Any:
    torch.manual_seed(0)  # a diffusion model draws its own input
    decoder = {"decoder_input_ids": tokens()} if model.config.is_encoder_decoder else {}
    return model(input_ids=tokens(), use_cache=False, **decoder, **more)


@torch.no_grad()
def logits(model: Any) -> torch.Tensor:
    return call(model).logits


def tiny(name: str) -> tuple[Any, torch.Tensor | None]:
    """The model, and its logits if it runs on text alone."""
    kind, models, failure = getattr(transformers, name), [], None
    for settings in _attempts(kind):
        try:
            models.append(_built(kind, settings))
        except Exception as error:
            failure = error
            continue
        with contextlib.suppress(Exception):
            if (result := logits(copy.deepcopy(models[-1]))).isfinite().all():
                return models[-1], result
    if not models:
        raise ValueError(f"{type(failure).__name__}: {failure}")
    return models[0], None
