"""Exports a tiny model of every family that both transformers and vLLM have, and reads it with vLLM's loader.

.ci/install_vllm FOLDER
PYTHONPATH=FOLDER python benchmarks/engines.py --out benchmarks/results/engines.json
PYTHONPATH=FOLDER python benchmarks/engines.py --only MixtralForCausalLM --schemes rowwise

`families.py --render` shows the results.
"""

from __future__ import annotations

import vllm_loader  # isort: skip

import argparse
import copy
import json
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import families
import tiny_models
import torch
import transformers
from families import AGREES, FAILS, REFUSED, WRONG
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping

import fp8autocast as fp8
from fp8autocast.checkpoints.layout import MANIFEST
from fp8autocast.inference.choice import LayerName
from fp8autocast.tensor.encoding import SCHEMES

# By model type: settings that published configs have and transformers' defaults lack, and sizes that vLLM assumes.
_NO_AUX = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "first_k_dense_replace": 1}
_HEAD = {"head_dim": tiny_models.WIDTH}
_HALF_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12], "partial_rotary_factor": 0.5}
_SMALL_TOWER = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 1}
FOR_VLLM: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa"], _NO_AUX),
    "hy_v3": _NO_AUX | {"expert_hidden_dim": 128, "route_norm": True, "qk_norm": True},
    **dict.fromkeys(["glm4v_text", "glm4v_moe_text"], _HEAD | {"rope_parameters": _HALF_ROPE, "use_qk_norm": False}),
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "falcon": {"ffn_hidden_size": 4 * tiny_models.WIDTH},
    "gemma4": {"vision_config": _SMALL_TOWER | _HEAD | {"num_key_value_heads": 1}},
    "glm4_moe": _HEAD,
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity"},
    "siglip2_vision_model": {"vision_use_head": False},
    "glm_ocr_text": {"rope_parameters": _HALF_ROPE},
    "lfm2": {"block_dim": 128, "block_ff_dim": 128, "block_auto_adjust_ff_dim": False, "conv_dim": 128},
    "llama4_text": {"moe_layers": [0, 1]},
    "minimax_m2": {"rotary_dim": 128, "scoring_func": "sigmoid", "use_routing_bias": True},
    "qwen3_vl_moe_text": {"norm_topk_prob": True, "moe_intermediate_size": 256},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "hybrid_layer_ids": [1], "use_shared_attention_adapter": True},
}


def with_uneven_weights(model: Any) -> Any:
    """Each row and each run of 128 gets its own size, so that a scale in the wrong place shows."""
    for weight in model.parameters():
        if weight.dim() > 1 and weight.is_floating_point():
            rows = weight.shape[:-1].numel()
            exponents = torch.rand(rows) + torch.randn(rows).repeat_interleave(128)[:rows].clamp(-1, 1)
            weight.data *= 2 ** exponents.view(*weight.shape[:-1], 1) / 2
    return model


def save_as_on_the_hub(model: Any, folder: Path) -> None:
    """transformers drops the `vision_model.` in a tower's names as it loads, and restores it only if it was there."""
    table = get_model_conversion_mapping(model, add_legacy=False)
    model = copy.copy(model)
    model._weight_conversions = [
        one for one in table if getattr(one, "prefix_to_remove", "vision_model") == "vision_model"
    ]
    state = model.state_dict()
    if model.config.model_type == "qwen3_vl_moe":  # transformers transposes these as it loads, and not as it saves
        model._weight_conversions = []
        state |= {name: one.mT.contiguous() for name, one in state.items() if ".experts." in name}
    model.save_pretrained(folder, state_dict=state)


def misread(found: dict[str, Tensor], control: dict[str, Tensor]) -> str | None:
    for name, expected in control.items():
        if name not in found or found[name].shape != expected.shape:
            return f"it has no {name} of that shape"
        if not torch.equal(found[name].isnan(), expected.isnan()):
            return f"{name} or its scale is not filled"
        if not families.error_of(found[name].nan_to_num(), expected.nan_to_num()) < families.WEIGHT_ERROR:
            return f"{name} has other values"
    return None


def check(model: Any, scheme: str, control: dict[str, Tensor], folder: Path, **options: Any) -> dict[str, Any]:
    try:
        count = families.export(model, scheme, folder, **options)
    except fp8.FP8Error as refusal:
        return {"outcome": REFUSED, "why": families.short(refusal)}
    try:
        loaded = vllm_loader.load(folder)
    except Exception as error:
        return {"outcome": FAILS, "why": f"{type(error).__name__}: {families.short(error)}"}
    try:
        why = misread(vllm_loader.values_of(loaded), control)
    except ValueError as error:
        why = str(error)
    return {"outcome": WRONG, "why": why} if why else {"outcome": AGREES, "layers": int(count)}


def check_with_skips(model: Any, scheme: str, control: dict[str, Tensor], scratch: Path) -> dict[str, Any]:
    """Also with all but one layer skipped, since vLLM takes for FP8 whatever it does not find in the list of those."""
    result = check(model, scheme, control, scratch / scheme)
    if result["outcome"] == AGREES and scheme != "static":  # which has the same list as rowwise
        *others, _ = json.loads((scratch / scheme / MANIFEST).read_bytes())["layers"]
        sparse = check(model, scheme, control, scratch / f"{scheme}-skips", skip=[*map(LayerName, others)])
        if sparse["outcome"] in (FAILS, WRONG):
            return sparse | {"why": f"with layers skipped, {sparse['why']}"}
    return result


def sweep_family(name: str, schemes: Sequence[str], scratch: Path) -> dict[str, Any]:
    try:
        model, logits = tiny_models.tiny(name)
        save_as_on_the_hub(with_uneven_weights(model).bfloat16(), scratch / "bf16")
        model = type(model).from_pretrained(scratch / "bf16", dtype=torch.float32)
        control = vllm_loader.values_of(vllm_loader.load(scratch / "bf16"))
    except Exception as error:
        return {"no_control": f"{type(error).__name__}: {families.short(error)}"}
    possible = [scheme for scheme in schemes if scheme != "static" or logits is not None]
    return {scheme: check_with_skips(model, scheme, control, scratch) for scheme in possible}


def main(argv: Sequence[str] | None = None) -> None:
    names = [name for name in tiny_models.families() if name in vllm_loader.architectures()]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, help="write the results here")
    parser.add_argument("--only", nargs="+", choices=names, metavar="CLASS", help="the other rows of --out stay")
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    args = parser.parse_args(argv)
    for kind, settings in FOR_VLLM.items():
        tiny_models.SETTINGS[kind] = tiny_models.SETTINGS.get(kind, {}) | settings
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    rows = json.loads(args.out.read_bytes())["families"] if args.only and args.out and args.out.exists() else {}
    for name in args.only or names:
        with tempfile.TemporaryDirectory() as scratch:
            rows[name] = sweep_family(name, args.schemes, Path(scratch))
        print(f"{name}: {json.dumps(rows[name])}", flush=True)
        if args.out:
            ordered = {one: rows[one] for one in names if one in rows}
            families.save(args.out, ordered, args.schemes, ("torch", "transformers", "vllm"))


if __name__ == "__main__":
    main()
