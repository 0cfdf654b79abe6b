"""FP8 checkpoints that other tools wrote."""

import copy
import re
import types

import pytest
import torch
from torch import nn

import fp8autocast as fp8
from tests.support.checkpoints import config_in, dequantised, edit_config, mixture, tensors_in
from tests.support.language_models import llama, snapshot, tokens
from tests.support.zoo import error

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
PRESETS = {"static": "FP8", "rowwise": "FP8_DYNAMIC", "blockwise": "FP8_BLOCK"}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}


def dense():
    return llama(
        hidden_size=128,
        intermediate_size=256,
        head_dim=64,
        num_key_value_heads=2,
        num_hidden_layers=1,
        initializer_range=0.05,
    )


def store(folder, tensors):
    safetensors.save_file({name: one.contiguous() for name, one in tensors.items()}, folder / "model.safetensors")


def by_compressed_tensors(model, folder, scheme, dtype=torch.float32):
    """Its compressor works on linear layers, so each matrix on disk becomes one, as in llm-compressor."""
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model.save_pretrained(folder)
    tensors = tensors_in(folder)
    names = [name.removesuffix(".weight") for name in tensors if re.search(r"(_proj|\.w\d)\.weight", name)]
    layers = nn.ModuleList(nn.Linear(*tensors[f"{name}.weight"].shape[::-1], bias=False) for name in names)
    config = quantization.QuantizationConfig(config_groups={PRESETS[scheme]: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(layers, config)
    for name, layer in zip(names, layers, strict=True):
        layer.weight.data = weight = tensors[f"{name}.weight"]
        amaxes = {"static": weight.abs().max()[None], "rowwise": weight.abs().amax(1, keepdim=True)}
        amax = amaxes.get(scheme, nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0])
        layer.weight_scale.data = calculate_qparams(-amax, amax, layer.quantization_scheme.weights)[0].to(dtype)
        if scheme == "static":
            layer.input_scale.data.fill_(16 / 448)
    compressor = ModelCompressor.from_pretrained_model(layers)
    compressor.compress_model(layers)
    compressor.update_config(folder)
    own = {
        f"{name}.{key}": one
        for name, layer in zip(names, layers, strict=True)
        for key, one in layer.state_dict().items()
    }
    store(folder, tensors | own)


def by_transformers(model, folder, scale_fmt="float", **saving):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model.save_pretrained(folder, **saving)
    settings = transformers.FineGrainedFP8Config(scale_fmt=scale_fmt)
    quantize, tensors = Fp8Quantize(types.SimpleNamespace(quantization_config=settings)), tensors_in(folder)
    store(
        folder,
        tensors | quantize.convert({name: one for name, one in tensors.items() if re.search(r"_proj|\.w\d", name)}),
    )
    edit_config(folder, quantization_config=settings.to_dict())


def in_high_precision(folder, kind):
    """Stock transformers on the dequantised weights."""
    config = kind.config_class.from_dict(
        {key: one for key, one in config_in(folder).items() if key != "quantization_config"}
    )
    return kind.from_pretrained(None, config=config, state_dict=dequantised(folder), dtype=torch.float32)


@torch.no_grad()
def check(folder, kind, device="cpu"):
    loaded, oracle = fp8.load(folder, device=device), in_high_precision(folder, kind)
    for name, expected in oracle.named_parameters():
        path, _, attribute = name.rpartition(".")
        torch.testing.assert_close(
            getattr(loaded.get_submodule(path), attribute).cpu().clone(), expected, rtol=1e-6, atol=0
        )
        assert (loaded.state_dict()[name].dtype == torch.float8_e4m3fn) == ("_proj" in name)
    ours, exact = loaded(tokens(device=device)).logits.cpu(), oracle(tokens()).logits
    assert 0 < ((ours - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < 0.1
    return loaded


@pytest.mark.parametrize("scheme", PRESETS)
@pytest.mark.parametrize(("make", "dtype"), [(dense, torch.bfloat16), (mixture, torch.float32)], ids=["dense", "moe"])
def test_what_compressed_tensors_wrote_stays_in_fp8_with_the_same_values(make, dtype, scheme, device, tmp_path):
    by_compressed_tensors(model := make(), tmp_path, scheme, dtype)
    assert check(tmp_path, type(model), device).model.layers[0].self_attn.o_proj.scheme == scheme


@pytest.mark.parametrize(
    ("kind", "options"),
    [("Mixtral", {}), ("Qwen3Moe", {"scale_fmt": "ue8m0"}), ("Qwen3Moe", {"save_original_format": False})],
)
def test_what_transformers_quantiser_wrote_does_too_and_exports_again(kind, options, device, tmp_path):
    by_transformers(model := mixture(kind), tmp_path / "theirs", **options)
    fp8.export(check(tmp_path / "theirs", type(model), device), tmp_path / "ours")
    theirs, ours = (in_high_precision(tmp_path / name, type(model)).state_dict() for name in ("theirs", "ours"))
    assert all(torch.equal(one, ours[name]) for name, one in theirs.items())


@pytest.mark.parametrize(("scheme", "width"), [("blockwise", 192), ("rowwise", 72)])
def test_experts_whose_width_cannot_run_in_fp8_are_refused_by_name(scheme, width, tmp_path):
    by_compressed_tensors(mixture(moe_intermediate_size=width), tmp_path, scheme)
    with pytest.raises(fp8.CheckpointError, match=r"experts.gate_up_proj.*cannot run in FP8 as stored"):
        fp8.load(tmp_path)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    by_compressed_tensors(mixture(), folder := tmp_path_factory.mktemp("static"), "static")
    return config_in(folder), tensors_in(folder)


def refusal(folder, config, tensors):
    (folder / "config.json").write_text("{}")
    edit_config(folder, **config)
    store(folder, tensors)
    model = mixture()
    before = snapshot(model.model.layers[0].self_attn.k_norm), model.lm_head.weight.clone()
    with pytest.raises(fp8.CheckpointError) as caught:
        fp8.load(folder, model)
    assert snapshot(model.model.layers[0].self_attn.k_norm) == before[0] and torch.equal(
        model.lm_head.weight, before[1]
    )
    return str(caught.value)


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        ("", {"quant_method": "gptq"}, "quant_method is 'gptq'"),
        ("", BLOCKS | {"weight_block_size": [64, 64]}, "weight_block_size is [64, 64]"),
        ("", BLOCKS | {"activation_scheme": "static"}, "activation_scheme is 'static'"),
        ("", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo is 'NVFP4'"),
        ("", BLOCKS, "weight_scale', "),
        ("format", "pack-quantized", "format is 'pack-quantized'"),
        ("transform_config", {"config_groups": {"u": {"type": "hadamard"}}}, "hadamard"),
        ("group.weights.type", "int", "type is 'int'"),
        ("group.weights.num_bits", 4, "num_bits is 4"),
        ("group.weights.strategy", "channel", "strategy is 'tensor'"),
        ("group.input_activations", None, "no input_activations"),
    ],
)
def test_any_other_quantisation_is_refused_by_name(path, value, named, written, tmp_path):
    config = holder = copy.deepcopy(written[0])
    *above, last = f"quantization_config.{path}".strip(".").split(".")
    for key in above:
        holder = next(iter(holder["config_groups"].values())) if key == "group" else holder[key]
    holder[last] = value
    assert named in refusal(tmp_path, config, written[1])


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("self_attn.o_proj.weight_scale", None, "o_proj.input_scale"),
        ("self_attn.o_proj.input_scale", None, "needs 'model.layers.0.self_attn.o_proj.weight_scale' [1], 'model"),
        ("mlp.experts.1.up_proj.weight_scale", torch.zeros_like, "finite and positive"),
        ("mlp.experts.1.up_proj.weight_scale", lambda one: one.repeat(2), "up_proj.weight_scale' [2]"),
        ("mlp.experts.1.up_proj.weight", lambda one: one.to(torch.float8_e5m2), "float8_e5m2"),
        ("mlp.experts.1.up_proj.weight", lambda one: one[:128], "cannot convert"),
        ("mlp.gate.weight", lambda one: one.to(torch.float8_e4m3fn), "has no '*weight_scale'"),
        ("self_attn.o_proj.weight", lambda one: one.float(), "which the model lacks"),
    ],
)
def test_fp8_values_are_never_taken_without_their_scales(name, change, named, written, tmp_path):
    tensors = dict(written[1])
    old = tensors.pop(f"model.layers.0.{name}")
    assert named in refusal(tmp_path, written[0], tensors | ({f"model.layers.0.{name}": change(old)} if change else {}))


def test_experts_that_are_numbered_wrongly_are_refused(written, tmp_path):
    tensors = {name.replace("experts.1.up_proj", "experts.7.up_proj"): one for name, one in written[1].items()}
    assert "not the one with the number 1" in refusal(tmp_path, written[0], tensors)


@pytest.mark.parametrize("equal", [True, False])
def test_a_tied_head_that_is_stored_too_keeps_its_values(equal, tmp_path):
    model = dense()
    if equal:
        model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
    by_transformers(model, tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    loaded = fp8.load(tmp_path)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == equal
    assert error(loaded.lm_head.weight, model.lm_head.weight) == 0
    assert error(loaded.model.embed_tokens.weight, model.model.embed_tokens.weight) == 0
