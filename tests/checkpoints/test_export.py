import copy
import pickle
import re
import weakref

import pytest
import torch
from torch import nn

import fp8autocast as fp8
from fp8autocast.checkpoints import shards
from fp8autocast.checkpoints.layout import CheckpointError
from fp8autocast.inference import plan
from fp8autocast.inference.plan import CalibrationError
from tests.support.checkpoints import config_in, edit_config, tensors_in
from tests.support.language_models import SCHEMES, chain, gpt2, in_transformers, llama, snapshot, tokens
from tests.support.zoo import error

pytest.importorskip("safetensors.torch")
both_schemes = pytest.mark.parametrize("scheme", SCHEMES)


def calibrated(model, batch=None, **options):
    return fp8.calibrate(model, [tokens() if batch is None else batch], progress=False, **options)


@both_schemes
@pytest.mark.parametrize(
    ("kind", "tied", "shard"), [("Llama", True, 10**9), ("Qwen2", False, 9000), ("Phi3", False, 1)]
)
@torch.no_grad()
def test_transformers_reads_what_our_own_inference_computes(scheme, kind, tied, shard, tmp_path):
    model, ids, skip = calibrated(llama(kind, tie_word_embeddings=tied)), tokens(), ["layers.1.mlp.down_proj"]
    before, exact = snapshot(model), model(ids).logits
    fp8.export(model, tmp_path, scheme, skip=skip, max_shard_bytes=shard)
    assert snapshot(model) == before
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard < 10**9)
    assert ("lm_head.weight" in tensors_in(tmp_path)) != tied
    loaded = fp8.load(tmp_path)
    fp8.quantize_model_fp8(model, scheme, skip=skip)
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    assert error(in_transformers(tmp_path)(ids).logits, loaded(ids).logits) < error(loaded(ids).logits, exact) / 5


@torch.no_grad()
def test_a_config_that_holds_an_infinity_exports_and_loads(tmp_path):
    mamba = dict(mamba_n_heads=2, mamba_d_head=16, mamba_d_ssm=32, mamba_d_state=16, mamba_chunk_size=8)
    model, ids = llama("FalconH1", num_hidden_layers=1, **mamba), tokens()
    fp8.export(model, tmp_path, "rowwise")
    loaded = fp8.load(tmp_path)
    assert list(loaded.config.time_step_limit) == [0, float("inf")]
    assert error(in_transformers(tmp_path)(ids).logits, loaded(ids).logits) < 0.01


@both_schemes
def test_names_shapes_and_config_are_those_that_vllm_reads(scheme, tmp_path):
    """As read in vLLM 0.35: compressed_tensors.py, schemes/compressed_tensors_w8a8_fp8.py and utils.py."""
    result = fp8.export(calibrated(llama().bfloat16()), tmp_path, scheme, skip="layers.1.self_attn.k_proj")
    config, tensors, static = config_in(tmp_path), tensors_in(tmp_path), scheme == "static"
    assert (config["architectures"], config["dtype"]) == (["LlamaForCausalLM"], "bfloat16")
    config = config["quantization_config"]
    assert (config["quant_method"], config["format"]) == ("compressed-tensors", "float-quantized")
    assert sorted(config["ignore"]) == [
        "lm_head",
        *(f"model.layers.1.self_attn.{one}_proj" for one in ("k", "q", "qkv", "v")),
    ]
    assert result == 11 and "fuse it with" in result.kept["model.layers.1.self_attn.q_proj"]
    (group,) = config["config_groups"].values()
    common = {"num_bits": 8, "type": "float", "symmetric": True}
    assert group == {
        "targets": ["Linear"],
        "weights": common | {"strategy": "tensor" if static else "channel", "dynamic": False},
        "input_activations": common | {"strategy": "tensor" if static else "token", "dynamic": not static},
    }
    prefix = "model.layers.0.mlp.up_proj."
    found = {name.removeprefix(prefix): (one.dtype, *one.shape) for name, one in tensors.items() if prefix in name}
    scales = dict.fromkeys(["weight_scale", "input_scale"], (torch.float32, 1))
    assert found == {"weight": (torch.float8_e4m3fn, 64, 32)} | (
        scales if static else {"weight_scale": (torch.float32, 64, 1)}
    )
    for members in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]) if static else ():
        for field in scales:
            assert len({tensors[f"model.layers.0.{member}_proj.{field}"].item() for member in members}) == 1


@torch.no_grad()
def test_engines_are_told_that_stacked_experts_and_routers_are_not_in_fp8(tmp_path):
    """vLLM 0.35 takes both for FP8 unless `ignore` matches them; see its get_moe_method."""
    ids = tokens()
    fp8.export(llama("GptOss", num_local_experts=4, num_experts_per_tok=2), tmp_path, "rowwise")
    ignore = config_in(tmp_path)["quantization_config"]["ignore"]

    def ignored(name):
        return any(re.match(one[3:], name) if one.startswith("re:") else one == name for one in ignore)

    for layer in ("model.layers.0", "model.layers.1"):
        assert all(ignored(f"{layer}.mlp.experts.0.{name}_proj") for name in ("gate", "up", "down"))
        assert ignored(f"{layer}.mlp.router") and not ignored(f"{layer}.self_attn.o_proj")
    assert error(in_transformers(tmp_path)(ids).logits, fp8.load(tmp_path)(ids).logits) < 0.01


def test_weight_scales_come_from_the_present_weights_and_input_scales_from_training(tmp_path):
    layer = fp8.Linear(16, 32)
    for value in (8.0, 2.0):
        with fp8.fp8_autocast():
            layer(torch.full((4, 16), value)).sum().backward()
    layer.weight.data *= 1.25
    fp8.export(layer, tmp_path)
    tensors = tensors_in(tmp_path)
    assert tensors["input_scale"].item() == pytest.approx(8 / 448)
    assert tensors["weight_scale"].item() == pytest.approx(layer.weight.abs().max().item() / 448)
    assert error(tensors["weight"].double() * tensors["weight_scale"], layer.weight) < 0.03


@torch.no_grad()
def test_a_layer_tied_to_one_that_is_kept_is_kept(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Tied(transformers.LlamaForCausalLM):
        _tied_weights_keys = {"model.layers.1.mlp.up_proj.weight": "model.layers.0.mlp.up_proj.weight"}  # noqa: RUF012

    config, ids = llama(tie_word_embeddings=True).config, tokens()
    kept = fp8.export(Tied(config).eval(), tmp_path, "rowwise", skip="layers.0.mlp.up_proj").kept
    assert "loaders tie" in kept["model.layers.1.mlp.up_proj"] and "model.layers.1.mlp.gate_proj" in kept
    theirs, ours = Tied.from_pretrained(tmp_path), fp8.load(tmp_path, Tied(config).eval())
    assert error(theirs(ids).logits, ours(ids).logits) < 0.01


def test_the_projections_that_vllm_fuses_in_linear_attention_are_kept_together(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=96, hidden_size=32, intermediate_size=64, num_hidden_layers=1, linear_num_value_heads=16)
    model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**sizes))
    kept = fp8.export(model, tmp_path, "rowwise", skip=["in_proj_z", "in_proj_a"]).kept
    assert {name.rpartition(".")[2] for name in kept} == {"lm_head", *(f"in_proj_{one}" for one in ("qkv", *"zab"))}


def test_layers_that_training_left_out_stay_out(tmp_path):
    model = calibrated(fp8.convert(llama(), skip="layers.0"))
    assert fp8.export(torch.compile(model, backend="eager"), tmp_path) == 7


@torch.no_grad()
def test_cache_scales_describe_what_enters_the_cache(tmp_path):
    model, ids = calibrated(llama()), tokens()
    with pytest.raises(CalibrationError, match="kv_cache=True"):
        fp8.export(model, tmp_path, kv_cache=True)
    fp8.export(calibrated(model, kv_cache=True), tmp_path, kv_cache=True)
    output, tensors = model(ids, use_cache=True), tensors_in(tmp_path)
    cache = next(value for value in output.values() if hasattr(value, "layers"))
    for number, layer in enumerate(cache.layers):
        for kind, cached in (("k", layer.keys), ("v", layer.values)):
            scale = tensors[f"model.layers.{number}.self_attn.{kind}_scale"]
            assert scale.item() == pytest.approx(cached.abs().max().item() / 448)
    assert error(fp8.load(tmp_path)(ids).logits, output.logits) < 0.15
    assert error(in_transformers(tmp_path)(ids).logits, output.logits) < 0.15


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([True, False, True]))
        self.register_buffer("empty", torch.zeros(0, 2))
        self.first, self.norm, self.narrow = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Linear(32, 5)
        self.again = self.first

    def forward(self, x):
        return self.narrow(self.norm(self.first(x) + self.again(-x) ** 2))


@both_schemes
@pytest.mark.parametrize("built_on", ["meta", "cpu"])
def test_any_model_exports_for_our_own_loader(scheme, built_on, device, tmp_path):
    model, x = Odd().to(device), torch.randn(9, 16, device=device)
    model(x)
    fp8.export(calibrated(model.eval(), x), tmp_path / "new" / "folder", scheme)
    with torch.device(built_on):
        blank = Odd().eval()
    assert fp8.load(tmp_path / "new" / "folder", blank, device=device) is blank
    fp8.quantize_model_fp8(model, scheme)
    assert torch.equal(blank(x), model(x)) and blank.norm.num_batches_tracked == 1
    with pytest.raises(CheckpointError, match=r"load\(folder, model\)"):
        fp8.load(tmp_path / "new" / "folder")


@both_schemes
def test_a_loaded_model_generates_and_exports_the_same_again(scheme, device, tmp_path):
    model, first, second = calibrated(llama().bfloat16()), tmp_path / "first", tmp_path / "second"
    model.generation_config.max_new_tokens = 3
    fp8.export(model, first, scheme)
    loaded = fp8.load(first, device=device)
    assert loaded.dtype == torch.bfloat16 and not loaded.training
    assert loaded.generate(tokens(device=device)).shape == (2, 27)
    fp8.export(loaded, second, scheme)
    assert (first / "model.safetensors").read_bytes() == (second / "model.safetensors").read_bytes()


def test_one_layer_is_encoded_at_a_time(tmp_path, monkeypatch):
    made, most, encode = [], [], plan.encode_weight

    def watched(*args):
        result = encode(*args)
        made.append(weakref.ref(result.weight))
        most.append(sum(ref() is not None for ref in made))
        return result

    monkeypatch.setattr(plan, "encode_weight", watched)
    fp8.export(llama(), tmp_path, "rowwise")
    assert len(most) == 14 and max(most) <= 2


def unreached():
    model = chain(16, 16, 16)
    return calibrated(model, torch.ones(1, 16), forward=lambda model, x: model[0](x))


def spoiled(name):
    model = calibrated(llama())
    model.get_parameter(name).data[0] = torch.nan
    return model


def resized():
    model = calibrated(llama())
    del model.model.layers[1]
    return model


def rescaled():
    return calibrated(llama("Rwkv", attention_hidden_size=32, rescale_every=1))


@both_schemes
def test_a_layer_left_out_when_freezing_keeps_its_siblings_out_of_the_file(scheme, tmp_path):
    model = calibrated(llama())
    fp8.quantize_model_fp8(model, scheme, skip="k_proj")
    with pytest.warns(fp8.FP8Warning, match="q_proj.*written dequantised: serving engines fuse") as warned:
        assert fp8.export(model, tmp_path, scheme) == 2 * 4  # o_proj and the feed-forward layers
    assert len(warned) == 1
    ours, theirs = (one.model.layers[0].self_attn for one in (model, in_transformers(tmp_path)))
    for name in ("q_proj", "k_proj", "v_proj"):
        assert torch.equal(getattr(theirs, name).weight, getattr(ours, name).weight.clone())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (unreached, "never reached '2'"),
        (llama, "need calibration"),
        (lambda: spoiled("model.layers.1.mlp.up_proj.weight"), r"up_proj' is not finite"),
        (lambda: spoiled("model.norm.weight"), r"'model.norm.weight' is not finite"),
        (lambda: calibrated(gpt2()), "cannot express Conv1D"),
        (resized, "would not load.*layers.1"),
        (rescaled, "would divide them again"),
        (lambda: nn.Linear(3, 3), "nothing to export"),
    ],
)
def test_a_model_that_cannot_be_exported_writes_nothing(make, message, tmp_path):
    model = make()
    before = snapshot(model)
    with pytest.raises(fp8.FP8Error, match=message):
        fp8.export(model, tmp_path / "above" / "out")
    assert not list(tmp_path.iterdir()) and snapshot(model) == before


@pytest.mark.parametrize("name", [".", "mine", "mine/below"])
def test_nothing_is_overwritten(name, tmp_path):
    (tmp_path / "mine").write_text("precious")
    with pytest.raises(CheckpointError, match=r"not an empty folder|not a writable folder"):
        fp8.export(nn.Linear(16, 16), tmp_path / name, "rowwise")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt(), None])
def test_a_failed_or_corrupted_write_leaves_no_folder(fault, tmp_path, monkeypatch):
    def write(tensor):
        assert not (tmp_path / "out").exists()
        if fault is not None:
            raise fault
        return bytes(tensor.nbytes)

    monkeypatch.setattr(shards, "as_bytes", write)
    with pytest.raises((CheckpointError, KeyboardInterrupt), match=r"No space|checksum|^$"):
        fp8.export(nn.Linear(16, 16), tmp_path / "out", "rowwise")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (chain(16, 16, 32), r"'2.weight' is float8_e4m3fn \[16, 16\], but the model needs"),
        (chain(16, 16), "no linear layer '2'"),
        (chain(16, 16, 16, 16), "'4.weight'.*checkpoint lacks"),
        (nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16, bias=False)), "'2.bias', which the model lacks"),
    ],
)
def test_another_model_is_left_untouched(other, message, tmp_path):
    fp8.export(chain(16, 16, 16), tmp_path, "rowwise")
    before = snapshot(other)
    with pytest.raises(CheckpointError, match=message):
        fp8.load(tmp_path, other)
    assert snapshot(other) == before


def test_foreign_folders_are_refused(tmp_path):
    llama().save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="did not write it"):
        fp8.load(tmp_path)
    with pytest.raises(CheckpointError, match="not a folder"):
        fp8.load(tmp_path / "absent")


@pytest.mark.filterwarnings("ignore:.*has changed since")
def test_nothing_is_unpickled_and_no_code_in_the_folder_runs(tmp_path, monkeypatch):
    fp8.export(llama(), tmp_path, "rowwise")
    expected = copy.deepcopy(fp8.load(tmp_path))(tokens()).logits
    (tmp_path / "custom.py").write_text("raise SystemExit('it ran')")
    for module, name in ((torch, "load"), (pickle, "load"), (pickle, "loads")):
        monkeypatch.setattr(module, name, None)
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "custom.Model"}, attn_implementation="not_installed")
    with pytest.warns(fp8.FP8Warning, match="has changed since"):
        assert torch.equal(fp8.load(tmp_path)(tokens()).logits, expected)
    edit_config(tmp_path, architectures=["Model"])
    with pytest.raises(CheckpointError, match="no remote code"):
        fp8.load(tmp_path)


def test_a_mount_point_is_refused_with_a_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr("os.path.ismount", lambda path: path == tmp_path.resolve())
    with pytest.raises(CheckpointError, match="mount point; name a folder inside it"):
        fp8.export(chain(16, 16), tmp_path, "rowwise")
    assert fp8.export(chain(16, 16), tmp_path / "model", "rowwise") == 1
