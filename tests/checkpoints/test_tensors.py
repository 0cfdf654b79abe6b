"""`export_tensors`, exports of models with adapters, and `load` for training."""

import copy

import pytest
import torch

import fp8autocast as fp8
from tests.support.language_models import frozen, llama, snapshot, tokens
from tests.support.zoo import error

peft = pytest.importorskip("peft")
load_file = pytest.importorskip("safetensors.torch").load_file
WIDE = dict(hidden_size=128, intermediate_size=256, head_dim=128)
RECIPES = {"rowwise": fp8.RowwiseScaling(power_of_two=False), "blockwise": fp8.BlockwiseScaling(power_of_two=False)}


@pytest.mark.parametrize("scheme", RECIPES)
@pytest.mark.parametrize("kind", ["Llama", "Mixtral"])
def test_they_have_the_names_shapes_and_types_of_an_export(kind, scheme, tmp_path):
    model = llama(kind, **WIDE)
    before = snapshot(model)
    fp8.export(model, tmp_path / "out", scheme)
    written, got = load_file(tmp_path / "out" / "model.safetensors"), dict(fp8.export_tensors(model, scheme))
    assert {name: (one.shape, one.dtype) for name, one in got.items()} == {
        name: (one.shape, one.dtype) for name, one in written.items()
    }
    assert snapshot(model) == before


@pytest.mark.parametrize("scheme", RECIPES)
def test_a_model_loaded_from_them_computes_the_trainers_bits(scheme, device):
    policy, engine = (llama(**WIDE).to(device, torch.bfloat16) for _ in range(2))
    frozen(engine, scheme, None).load_state_dict(dict(fp8.export_tensors(fp8.convert(policy), scheme)))
    ids = tokens(device=device, shape=(4, 24))
    with fp8.fp8_autocast(RECIPES[scheme]):
        expected = policy(ids).logits
    with torch.no_grad():
        assert torch.equal(engine(ids).logits, expected)


@pytest.mark.parametrize("scheme", RECIPES)
def test_float32_weights_are_rounded_as_in_the_last_call(scheme, device):
    policy, ids = fp8.convert(llama(**WIDE).to(device)), tokens(device=device, shape=(4, 24))
    engine = frozen(llama(**WIDE).to(device), scheme, None)
    for dtype in (torch.bfloat16, None, torch.float16, torch.bfloat16):
        autocast = torch.autocast(device.type, dtype, enabled=dtype is not None)
        with autocast, fp8.fp8_autocast(RECIPES[scheme]):
            expected = policy(ids).logits
        engine.load_state_dict(dict(fp8.export_tensors(policy, scheme)))
        with autocast, torch.no_grad():
            assert torch.equal(engine(ids).logits, expected)


def test_each_by_its_own_layers_call(device):
    policy, ids = fp8.convert(llama(**WIDE).to(device)), tokens(device=device, shape=(4, 24))
    engine = frozen(llama(**WIDE).to(device), "rowwise", None)
    for mlp in (model.model.layers[0].mlp for model in (policy, engine)):
        mlp.forward = torch.autocast(device.type, enabled=False)(mlp.forward)
    with torch.autocast(device.type, torch.bfloat16), torch.no_grad():
        with fp8.fp8_autocast(RECIPES["rowwise"]):
            expected = policy(ids).logits
        engine.load_state_dict(dict(fp8.export_tensors(policy)))
        assert torch.equal(engine(ids).logits, expected)


def test_also_if_that_call_was_compiled_for_another_model():
    models = [fp8.convert(torch.nn.Sequential(torch.nn.Linear(128, 128, False))) for _ in range(2)]
    call = torch.compile(lambda model, x: model(x), backend="eager", fullgraph=True)
    for dtype in (torch.bfloat16, torch.float32):
        for model in models:
            with torch.autocast("cpu", enabled=dtype != torch.float32), fp8.fp8_autocast(RECIPES["rowwise"]):
                call(model, torch.ones(16, 128))
            rounded = torch.nn.Sequential(torch.nn.Linear(128, 128, False))
            rounded[0].weight.data = model[0].weight.data.to(dtype).float()
            torch.testing.assert_close(*(dict(fp8.export_tensors(each)) for each in (model, rounded)), rtol=0, atol=0)


ADAPTERS = {
    "LoRA": ("Llama", dict(target_modules=["q_proj", "down_proj", "embed_tokens"], modules_to_save=["up_proj"])),
    "DoRA": ("Llama", dict(target_modules="all-linear", use_dora=True)),
    "tokens": ("Llama", dict(target_modules=["v_proj"], trainable_token_indices=[3, 9])),
    "experts": ("Mixtral", dict(target_modules="all-linear")),
}


def tuned(case, is_frozen):
    kind, options = ADAPTERS[case]
    base = frozen(llama(kind), "rowwise", None) if is_frozen else llama(kind)
    model = peft.get_peft_model(base, peft.LoraConfig(**options))
    for one in model.parameters():
        if one.requires_grad:
            one.data += 0.03 * torch.randn_like(one)
    return model


@pytest.mark.parametrize("case", ADAPTERS)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_adapters_are_merged_as_peft_would_and_the_model_is_unchanged(case, is_frozen, tmp_path):
    model = tuned(case, is_frozen)
    before, got = snapshot(model), dict(fp8.export_tensors(model))
    fp8.export(model, tmp_path / "out", "rowwise")
    assert snapshot(model) == before
    merged = copy.deepcopy(model).merge_and_unload()
    expected = dict(fp8.export_tensors(merged))
    assert got.keys() == expected.keys() and all(torch.equal(got[name].float(), expected[name].float()) for name in got)
    assert error(fp8.load(tmp_path / "out")(tokens()).logits, frozen(merged, "rowwise", None)(tokens()).logits) < 0.1


def test_what_cannot_be_exported_raises_at_the_call():
    with pytest.raises(fp8.RecipeError, match="int8"):
        fp8.export_tensors(llama(), "int8")
    prompted = peft.get_peft_model(llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(fp8.CheckpointError, match="prompts"):
        fp8.export_tensors(prompted)


@pytest.mark.parametrize("kind", ["Llama", "Mixtral"])
@pytest.mark.parametrize("given", [False, True])
def test_a_trainable_model_is_an_ordinary_one_with_the_decoded_weights(kind, given, tmp_path):
    original = llama(kind).bfloat16()
    fp8.export(original, tmp_path / "out", "rowwise")
    model = fp8.load(tmp_path / "out", llama(kind).bfloat16() if given else None, trainable=True)
    assert list(map(type, model.modules())) == list(map(type, original.modules()))
    for one, stored in zip(model.parameters(), fp8.load(tmp_path / "out").parameters(), strict=True):
        assert type(one) is torch.nn.Parameter and one.requires_grad and torch.equal(one, stored)


def test_a_name_is_looked_up_on_the_hub(tmp_path, monkeypatch):
    fp8.export(llama(), tmp_path / "cached", "rowwise")
    asked = []

    def download(name, **_):
        asked.append(name)
        if name != "owner/model-fp8":
            raise OSError("404")
        return tmp_path / "cached"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert fp8.summary(fp8.load("owner/model-fp8")).coverage > 0.8
    with pytest.raises(fp8.CheckpointError, match="the hub does not give it"):
        fp8.load("owner/other")
    with pytest.raises(fp8.CheckpointError, match="not a folder"):
        fp8.load(str(tmp_path / "absent"))
    assert asked == ["owner/model-fp8", "owner/other"]
