"""Exports whose names on disk are not the modules': MoEs, vision-language and diffusion models, and engines' needs."""

import copy
import json
import re
import time

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import fp8autocast as fp8
from tests.support.checkpoints import config_in, dequantised, ignores, mixture, tensors_in, vision_language, wan
from tests.support.language_models import chain, in_transformers, llama, saved_with_a_tokenizer, tokens
from tests.support.paths import ROOT
from tests.support.zoo import error

transformers = pytest.importorskip("transformers")
FP8 = torch.float8_e4m3fn


def ready(model, scheme):
    return fp8.calibrate(model, [tokens()], progress=False) if scheme == "static" else model


@pytest.mark.parametrize(
    ("kind", "scheme"), [("Mixtral", "rowwise"), ("Qwen3Moe", "static"), ("Qwen3Moe", "blockwise")]
)
@torch.no_grad()
def test_experts_are_written_in_fp8_under_the_names_of_save_pretrained(kind, scheme, device, tmp_path):
    model, ids = ready(mixture(kind), scheme), tokens(device=device)
    model.save_pretrained(tmp_path / "plain")
    assert fp8.export(model, tmp_path / "first", scheme, max_shard_bytes=100_000) == 5
    original, written = tensors_in(tmp_path / "plain"), dequantised(tmp_path / "first")
    assert written.keys() == original.keys() and all(error(written[name], one) < 0.03 for name, one in original.items())
    assert {
        one.dtype for name, one in tensors_in(tmp_path / "first").items() if re.search(r"experts.*weight$", name)
    } == {FP8}
    loaded = fp8.load(tmp_path / "first", device=device)
    fp8.quantize_model_fp8(model, scheme)
    assert torch.equal(loaded(ids).logits, model.to(device)(ids).logits)
    theirs = in_transformers(tmp_path / "first").model.layers[0].mlp.experts
    values, ours = theirs.gate_up_proj, loaded.model.layers[0].mlp.experts.gate_up_proj.cpu().clone()
    if values.dtype == FP8:  # beside a GPU, transformers keeps blocks in FP8
        values = values.float() * theirs.gate_up_proj_scale_inv.repeat_interleave(128, 1).repeat_interleave(128, 2)
    torch.testing.assert_close(values, ours.to(values.dtype))  # some releases give bfloat16, whatever is asked for
    fp8.export(loaded, tmp_path / "again")
    assert config_in(tmp_path / "again") == config_in(tmp_path / "first")
    assert all(torch.equal(one, written[name]) for name, one in dequantised(tmp_path / "again").items())


@pytest.mark.parametrize("scheme", ["rowwise", "blockwise"])
def test_one_layers_experts_and_the_routers_are_ignored_under_every_engines_names(scheme, tmp_path):
    fp8.export(mixture("Mixtral", num_hidden_layers=2), tmp_path, scheme, skip="layers.1.mlp.experts")
    moe = "model.layers.{}.block_sparse_moe.{}".format
    for name in ["experts"] if scheme == "blockwise" else ["experts.0.w1", "experts.0.gate_proj"]:
        assert ignores(tmp_path, moe(1, name)) and not ignores(tmp_path, moe(0, name))
    assert ignores(tmp_path, moe(0, "gate")) and not ignores(tmp_path, "model.layers.1.self_attn.o_proj")
    assert tensors_in(tmp_path)[moe(1, "experts.0.w1.weight")].dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "module"), [("DbrxForCausalLM", "ffn.experts.mlp"), ("JetMoeForCausalLM", "input_linear")]
)
def test_experts_of_an_unknown_form_are_listed_as_kept(name, module, tmp_path):
    import tiny_models

    model, _ = tiny_models.tiny(name)
    for count in (fp8.export(model, tmp_path, "rowwise"), fp8.quantize_model_fp8(model)):
        assert any(one.endswith(module) and "experts" in why for one, why in count.kept.items()), count.kept


def test_frozen_experts_that_engines_cannot_read_are_written_with_their_values(tmp_path):
    model = llama("GptOss", num_local_experts=2, num_experts_per_tok=1, num_hidden_layers=1)
    fp8.quantize_model_fp8(model)
    with pytest.warns(fp8.FP8Warning, match="experts.*written dequantised"):
        fp8.export(model, tmp_path)
    stored = tensors_in(tmp_path)["model.layers.0.mlp.experts.gate_up_proj"]
    assert torch.equal(stored, model.model.layers[0].mlp.experts.gate_up_proj.clone())


@torch.no_grad()
def test_a_vision_tower_stays_in_high_precision_unless_a_filter_says_otherwise(tmp_path):
    model = vision_language()
    count = fp8.export(ready(model, "static"), tmp_path / "default")
    in_fp8 = [name for name, one in tensors_in(tmp_path / "default").items() if one.dtype == FP8]
    assert count == len(in_fp8) == 7 and all(name.startswith("language_model.model.") for name in in_fp8)
    assert ignores(tmp_path / "default", "language_model.lm_head") and ignores(tmp_path / "default", "lm_head")
    assert fp8.export(model, tmp_path / "all", "rowwise", filter_fn=lambda _, name: "layers" in name) == 13


@torch.no_grad()
def test_a_state_dict_with_more_layers_in_fp8_keeps_their_scales():
    old, new, pixels = vision_language(), vision_language(), torch.randn(1, 3, 16, 16)
    fp8.quantize_model_fp8(old, filter_fn=lambda _, name: "layers" in name)
    fp8.quantize_model_fp8(new)
    new.load_state_dict(old.state_dict())
    assert torch.equal(new.model.vision_tower(pixels)[0], old.model.vision_tower(pixels)[0])


def test_an_export_keeps_the_layers_that_a_frozen_or_loaded_model_has(tmp_path):
    model = llama()
    assert fp8.quantize_model_fp8(model, skip="down_proj") == fp8.export(model, tmp_path / "first") == 12
    assert fp8.export(fp8.load(tmp_path / "first"), tmp_path / "second") == 12


@torch.no_grad()
def test_part_of_a_block_is_kept_from_loaders_even_if_it_is_frozen(tmp_path):
    model = llama(hidden_size=128, intermediate_size=192, num_key_value_heads=2, head_dim=64, num_hidden_layers=1)
    assert (
        "192 is no multiple of 128"
        in fp8.export(model, tmp_path / "kept", "blockwise").kept["model.layers.0.mlp.up_proj"]
    )
    assert fp8.quantize_model_fp8(model, "blockwise") == 7
    with pytest.warns(fp8.FP8Warning, match="192 is no multiple of 128"):
        fp8.export(model, tmp_path / "frozen")
    up, name = model.model.layers[0].mlp.up_proj.weight, "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(tensors_in(tmp_path / "frozen")[name], up.clone())


def test_engines_own_limits_are_kept_to_or_named(tmp_path):
    mamba = dict(mamba_n_heads=2, mamba_d_head=16, mamba_d_ssm=32, mamba_d_state=16, mamba_chunk_size=8)
    kept = fp8.export(llama("FalconH1", num_hidden_layers=1, **mamba), tmp_path / "falcon", "rowwise").kept
    assert "SGLang" in kept["model.layers.0.mamba.out_proj"]
    assert all(ignores(tmp_path / "falcon", f"model.{name}.out_proj") for name in ("layers.0.mamba", "1.mixer"))
    with pytest.warns(fp8.FP8Warning, match="SGLang is not known to read KV-cache scales for qwen2"):
        fp8.export(
            fp8.calibrate(llama("Qwen2"), [tokens()], kv_cache=True, progress=False), tmp_path / "q", kv_cache=True
        )


def test_a_models_own_code_goes_with_it(tmp_path):
    llama().save_pretrained(source := tmp_path / "source")
    (source / "mine.py").write_text(
        "import transformers\nclass MyLlamaForCausalLM(transformers.LlamaForCausalLM): pass\n"
    )
    named = {"AutoModelForCausalLM": "mine.MyLlamaForCausalLM"}
    (source / "config.json").write_text(json.dumps(config_in(source) | {"auto_map": named}))
    for folder, trusted in ((tmp_path / "own", True), (tmp_path / "stock", False)):
        fp8.export(
            transformers.AutoModelForCausalLM.from_pretrained(source, trust_remote_code=trusted), folder, "rowwise"
        )
        assert (folder / "mine.py").exists() == trusted and config_in(folder).get("auto_map") == (
            named if trusted else None
        )


def test_a_tokenizer_that_cannot_be_written_leaves_no_folder(tmp_path):
    class Full:
        def save_pretrained(self, _):
            raise Exception("No space left on device")

    with pytest.raises(fp8.CheckpointError, match="No space left"):
        fp8.export(chain(16, 16), tmp_path / "out", "rowwise", tokenizer=Full())
    assert not list(tmp_path.iterdir())


def flux():
    sizes = dict(in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2)
    sizes |= dict(joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(4, 4, 8))
    inputs = dict(
        hidden_states=torch.randn(1, 8, 16), encoder_hidden_states=torch.randn(1, 4, 32), timestep=torch.rand(1)
    )
    inputs |= dict(pooled_projections=torch.randn(1, 32), img_ids=torch.rand(8, 3), txt_ids=torch.zeros(4, 3))
    return pytest.importorskip("diffusers").FluxTransformer2DModel(**sizes).eval(), inputs


@pytest.mark.parametrize("make", [wan, flux])
@torch.no_grad()
def test_a_diffusion_transformer_loads_from_its_folder_and_gains_from_blocks_only(make, tmp_path):
    model, inputs = make()
    exact, everything = model(**inputs).sample, copy.deepcopy(model)
    assert "blocks_only" in fp8.export(model, tmp_path / "full", "rowwise", blocks_only=True).kept["proj_out"]
    fp8.export(copy.deepcopy(model).bfloat16(), tmp_path / "half", "rowwise")
    fp8.quantize_model_fp8(model, blocks_only=True)
    fp8.quantize_model_fp8(everything)
    assert torch.equal(fp8.load(tmp_path / "full")(**inputs).sample, model(**inputs).sample)
    assert 0 < error(model(**inputs).sample, exact) < error(everything(**inputs).sample, exact) / 2
    assert fp8.load(tmp_path / "half").proj_out.weight.dtype == torch.bfloat16


@torch.no_grad()
def test_experts_in_a_model_of_ones_own_stay_stacked(tmp_path):
    def build():
        return nn.ModuleDict(
            {"inner": llama("GptOss", num_local_experts=2, num_experts_per_tok=1, num_hidden_layers=1)}
        )

    model = build()
    assert fp8.export(model, tmp_path, "rowwise") == fp8.quantize_model_fp8(model) == 5
    assert torch.equal(fp8.load(tmp_path, build()).inner(tokens()).logits, model.inner(tokens()).logits)


def test_ten_times_the_layers_take_about_ten_times_as_long(tmp_path):
    def seconds(count):
        model, start = nn.ModuleList(nn.Linear(16, 16) for _ in range(count)), time.process_time()
        fp8.export(model, tmp_path / str(count), "rowwise")
        fp8.load(tmp_path / str(count), model)
        return time.process_time() - start

    seconds(2)
    assert seconds(400) < 20 * seconds(40)


@pytest.mark.parametrize("name", ["GPTNeoXForCausalLM", "Llama4ForCausalLM", "Qwen2_5_VLForConditionalGeneration"])
def test_a_sample_of_the_sweep(name):
    pytest.importorskip("compressed_tensors")
    import families

    row = families.sweep_family(name, ["rowwise"])
    assert row["rowwise"]["outcome"] == "agrees" and not row["rowwise"].get("experts_kept"), row
    assert row["training"]["outcome"] == "agrees" and "norm" in row["training"]["fused"], row


def test_a_family_that_transformers_could_not_read_back_is_refused():
    pytest.importorskip("compressed_tensors")
    import families

    row = families.sweep_family("HrmTextForCausalLM", ["rowwise", "blockwise"])
    assert row["rowwise"]["outcome"] == "agrees" and "transformers splits" in row["blockwise"]["why"]


def test_the_sweep_sees_a_misplaced_matrix(monkeypatch):
    pytest.importorskip("compressed_tensors")
    import families

    take = fp8.checkpoints.rows.Rows.take
    monkeypatch.setattr(fp8.checkpoints.rows.Rows, "take", lambda self, rows: take(self, rows.flip(-1)))
    assert families.check(mixture("Mixtral"), None, "rowwise")["outcome"] == "wrong"


def test_the_sweep_sees_a_lost_gradient(monkeypatch):
    import families

    weight_grad = fp8.functional.linear.weight_grad
    monkeypatch.setattr(fp8.functional.linear, "weight_grad", lambda *args: weight_grad(*args) * 0)
    assert families.check_training(llama(initializer_range=0.02, vocab_size=200))["outcome"] == "wrong"


def test_the_docs_show_the_committed_sweep():
    import families

    report = json.loads((ROOT / "benchmarks/results/families.json").read_text())
    assert families.markdown(report) in (ROOT / "docs/models.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("tower", ["vision_tower.", "vision_tower.vision_model."])
def test_names_are_those_that_save_pretrained_would_write(tower, tmp_path):
    from safetensors.torch import save_file

    (model := vision_language()).save_pretrained(tmp_path / "hub")
    stored = {name.replace("vision_tower.", tower): one.clone() for name, one in tensors_in(tmp_path / "hub").items()}
    save_file(stored, tmp_path / "hub/model.safetensors")
    fp8.export(type(model).from_pretrained(tmp_path / "hub"), tmp_path / "first", "rowwise")
    fp8.export(fp8.load(tmp_path / "first"), tmp_path / "again")
    for folder in (tmp_path / "first", tmp_path / "again"):
        assert dequantised(folder).keys() == stored.keys() and ignores(folder, f"{tower}encoder.layers.0.mlp.fc1")


@pytest.mark.parametrize("hook", [lambda one: prune.l1_unstructured(one, "weight", 0.5), nn.utils.spectral_norm])
def test_a_weight_that_a_hook_computes_stays_in_high_precision(hook, tmp_path):
    model = chain(32, 32, 32).eval()
    hook(model[0])
    assert fp8.export(model, tmp_path, "rowwise").kept == {"0": "a hook computes its weight"}
    assert fp8.quantize_model_fp8(model).kept.keys() == {"0"}


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_sentence_transformer_is_exported_with_its_modules(is_frozen, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    pytest.importorskip("compressed_tensors")
    model = library.SentenceTransformer(str(saved_with_a_tokenizer(llama().model, tmp_path / "base")), device="cpu")
    model.append(library.base.modules.Dense(32, 16))
    model.tokenizer.pad_token = model.tokenizer.convert_ids_to_tokens(0)
    expected = model.encode("Eight bits.", convert_to_tensor=True)
    if is_frozen:
        fp8.quantize_model_fp8(model, filter_fn=lambda *_: True)
    assert fp8.export(model, tmp_path / "out", "rowwise") == 14
    found = library.SentenceTransformer(str(tmp_path / "out"), device="cpu").encode(
        "Eight bits.", convert_to_tensor=True
    )
    assert 0 < (found - expected).norm() < 0.2 * expected.norm()
