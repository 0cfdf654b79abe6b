"""Published forms of FP8 checkpoints, each written here by hand and judged by its decoded weights."""

import json

import pytest
import torch

import fp8autocast as fp8
from tests.support.checkpoints import edit_config, mixture, tensors_in, wan
from tests.support.language_models import llama, tokens
from tests.support.zoo import error

save_file = pytest.importorskip("safetensors.torch").save_file
E4M3, STATIC_FP8 = torch.float8_e4m3fn, {"quant_method": "fp8", "activation_scheme": "static"}
WHOLE, BY_ROW, BY_ROW_FLAT = (), (-1, 1), (-1,)
# The settings, the shape and name of the weight's scale, the input's scale, and the scheme that results.
FORMS = {
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, WHOLE, "weight_scale", "input_scale", "static"),
    "modelopt's own file": ({"quant_algo": "FP8"}, WHOLE, "weight_scale", "input_scale", "static"),
    "modelopt by row": ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, BY_ROW_FLAT, "weight_scale", None, "rowwise"),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, BY_ROW, "weight_scale", None, "rowwise"),
    "mistral": (STATIC_FP8, WHOLE, "weight_scale_inv", "activation_scale", "static"),
    "vllm": (STATIC_FP8, WHOLE, "weight_scale", "input_scale", "static"),
    "vllm, dynamic": ({"quant_method": "fp8", "fmt": "float8_e4m3fn"}, WHOLE, "weight_scale", None, "rowwise"),
}


def quantised(tensors, chosen, shape, weight_scale, input_scale):
    """What is stored, and what that stands for."""
    stored, decoded = ({name: one.clone() for name, one in tensors.items()} for _ in range(2))
    for name in filter(chosen, tensors):
        weight, layer = tensors[name], name.removesuffix("weight")
        scale = (weight.abs().amax(1, keepdim=True) if shape else weight.abs().max()) / 448
        stored[name], stored[layer + weight_scale] = (weight / scale).to(E4M3), scale.view(shape)
        stored |= {layer + input_scale: torch.tensor(16 / 448)} if input_scale else {}
        decoded[name] = stored[name].float() * scale
    return stored, decoded


@pytest.mark.parametrize("make", [llama, mixture])
@pytest.mark.parametrize("form", FORMS)
def test_the_weights_stay_in_fp8_with_the_same_values(form, make, tmp_path):
    (settings, *names, scheme), model = FORMS[form], make()
    model.save_pretrained(tmp_path)
    stored, decoded = quantised(tensors_in(tmp_path), lambda name: name.endswith("_proj.weight"), *names)
    oracle = type(model).from_pretrained(None, config=model.config, state_dict=decoded)
    save_file(stored, tmp_path / "model.safetensors")
    if form == "modelopt's own file":
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    else:
        edit_config(tmp_path, quantization_config=settings)
    loaded = fp8.load(tmp_path)
    assert loaded.model.layers[0].self_attn.o_proj.scheme == scheme
    assert all(error(loaded.get_parameter(name).clone(), one) < 1e-6 for name, one in oracle.named_parameters())
    ours, exact = (one(tokens()).logits for one in (loaded, oracle))
    assert 0 < ((ours - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < 0.15


@pytest.mark.parametrize("declared", [0, 1])
def test_a_layer_after_the_last_is_passed_over_only_if_the_config_declares_it(declared, tmp_path):
    llama(num_hidden_layers=3).save_pretrained(tmp_path)
    stored, _ = quantised(tensors_in(tmp_path), lambda name: "_proj" in name, BY_ROW, "weight_scale", None)
    save_file(stored, tmp_path / "model.safetensors")
    edit_config(
        tmp_path, num_hidden_layers=2, num_nextn_predict_layers=declared, quantization_config=FORMS["fbgemm"][0]
    )
    if declared:
        assert len(fp8.load(tmp_path).model.layers) == 2
    else:
        with pytest.raises(fp8.CheckpointError, match=r"no linear layer 'model.layers.2"):
            fp8.load(tmp_path)


def as_comfyui(tensors, path, prefix=""):
    def is_chosen(name):
        return "blocks" in name and name.endswith("weight") and tensors[name].dim() == 2

    stored, decoded = quantised(tensors, is_chosen, WHOLE, "scale_weight", "scale_input")
    stored["scaled_fp8"] = torch.zeros(0, dtype=E4M3)
    save_file({prefix + name: one for name, one in stored.items()}, path)
    return decoded


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("names", [{}, {"attn1.to_": "self_attn.", "ffn.net.0.proj": "ffn.0", "ffn.net.2": "ffn.2"}])
def test_comfyuis_file_under_diffusers_names_or_the_authors(names, prefix, tmp_path):
    def renamed(name):
        for ours, theirs in names.items():
            name = name.replace("attn1.to_out.0", "self_attn.o").replace(ours, theirs)
        return name.replace("norm2", "norm3") if names else name

    source, inputs = wan()
    decoded = as_comfyui({renamed(key): one for key, one in source.state_dict().items()}, tmp_path / "a.sft", prefix)
    loaded = fp8.load(tmp_path / "a.sft", wan()[0])
    for name, one in loaded.named_parameters():
        torch.testing.assert_close(one.detach().clone(), decoded[renamed(name)], msg=name)
    assert loaded.blocks[0].attn1.to_q.scheme == "rowwise"
    assert error(loaded(**inputs).sample, source(**inputs).sample) < 0.1


def test_a_single_file_needs_its_mark_and_a_model(tmp_path):
    as_comfyui(wan()[0].state_dict(), tmp_path / "a.safetensors")
    with pytest.raises(fp8.CheckpointError, match="build the model"):
        fp8.load(tmp_path / "a.safetensors")
    save_file(wan()[0].state_dict(), tmp_path / "b.safetensors")
    with pytest.raises(fp8.CheckpointError, match="0 tensors called 'scaled_fp8'"):
        fp8.load(tmp_path / "b.safetensors", wan()[0])


def test_a_matrix_that_diffusers_splits_keeps_its_scale(tmp_path, monkeypatch):
    """As it does with Flux's q, k and v, at a width too large for a test."""
    (source, _), start = wan(), "blocks.0.attn1."
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    def split(checkpoint, **_):
        parts = checkpoint.pop(f"{start}qkv.weight").chunk(3)
        return checkpoint | {
            f"{start}to_{name}.weight": torch.cat([one]) for name, one in zip("qkv", parts, strict=True)
        }

    monkeypatch.setitem(SINGLE_FILE_LOADABLE_CLASSES, "WanTransformer3DModel", {"checkpoint_mapping_fn": split})
    tensors = source.state_dict()
    tensors[f"{start}qkv.weight"] = torch.cat([tensors.pop(f"{start}to_{name}.weight") for name in "qkv"])
    expected = as_comfyui(tensors, tmp_path / "a.safetensors")[f"{start}qkv.weight"]
    attention = fp8.load(tmp_path / "a.safetensors", wan()[0]).blocks[0].attn1
    layers = attention.to_q, attention.to_k, attention.to_v
    assert torch.equal(torch.cat([one.weight for one in layers]), expected) and attention.to_k.scheme == "rowwise"
