"""Which weights `quantize` takes from a folder, and what else it keeps."""

import filelock
import pytest
import torch

import fp8autocast as fp8
from fp8autocast.cli import main
from tests.support.checkpoints import config_in, edit_config
from tests.support.language_models import llama
from tests.support.zoo import error

transformers = pytest.importorskip("transformers")


def quantize(source, out):
    return main(["quantize", str(source), "--out", str(out), "--device", "cpu"])


def other_llama():
    model = llama()
    for weight in model.parameters():
        weight.data = torch.randn_like(weight)
    return model


def holds(folder, model):
    loaded = fp8.load(folder)
    return all(error(loaded.get_parameter(name).clone(), one) < 0.04 for name, one in model.named_parameters())


@pytest.mark.parametrize("named", [False, True])
def test_it_takes_the_weights_that_transformers_would(named, tmp_path):
    other_llama().save_pretrained(source := tmp_path / "in")
    if named:
        (source / "model.safetensors").rename(source / "ema.safetensors")
    other_llama().save_pretrained(source, max_shard_size="20KB")
    edit_config(source, **{"transformers_weights": "ema.safetensors"} if named else {})
    assert quantize(source, out := tmp_path / "out") == 0
    assert holds(out, transformers.AutoModelForCausalLM.from_pretrained(source))
    assert [one.name for one in out.glob("*.safetensors*")] == ["model.safetensors"]


def test_all_else_is_kept_but_other_forms_of_the_weights(tmp_path, capsys):
    llama().save_pretrained(source := tmp_path / "in")
    edit_config(source, auto_map=(code := {"AutoModelForCausalLM": "mine.Mine"}))
    kept = ["mine.py", "2_Dense/model.safetensors", "2_Dense/config.json", "value_head.safetensors", "sparse.pt"]
    dropped = [
        "pytorch_model.bin",
        "consolidated.safetensors",
        "onnx/model.onnx",
        "checkpoint-5/optimizer.pt",
        ".git/a",
    ]
    for name in kept + dropped:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    assert quantize(source, out := tmp_path / "out") == 0
    assert [(out / name).read_text() for name in kept] == kept and not any((out / name).exists() for name in dropped)
    assert config_in(out)["auto_map"] == code and "consolidated.safetensors" in capsys.readouterr().out
    assert (out / "model.safetensors.index.json").exists()  # or vLLM would read the extra head too


@pytest.mark.parametrize("place", ["base", "adapter"])
def test_an_adapter_is_merged(place, tmp_path, capsys):
    peft = pytest.importorskip("peft")
    llama().save_pretrained(tmp_path / "base")
    settings = peft.LoraConfig(
        target_modules=["q_proj", "up_proj"], init_lora_weights=False, modules_to_save=["lm_head"]
    )
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), settings)
    for weight in (one for one in model.parameters() if one.requires_grad):
        weight.data *= 2
    model.save_pretrained(tmp_path / place)
    assert quantize(tmp_path / place, tmp_path / "out") == 0
    assert holds(tmp_path / "out", model.merge_and_unload()) and not list((tmp_path / "out").glob("adapter*"))
    llama(num_hidden_layers=1).save_pretrained(tmp_path / "base")
    assert quantize(tmp_path / place, tmp_path / "other") == 1
    assert "adapter cannot be merged" in capsys.readouterr().err and not (tmp_path / "other").exists()


def test_what_a_killed_run_left_is_removed_and_a_running_ones_is_not(tmp_path):
    llama().save_pretrained(tmp_path / "in")
    for name in (".out.0000dead.tmp", ".out.0000beef.tmp", ".other.0000dead.tmp"):
        (tmp_path / name / "part").mkdir(parents=True)
    with filelock.FileLock(tmp_path / ".out.0000beef.lock"):
        assert quantize(tmp_path / "in", tmp_path / "out") == 0
        left = {one.name for one in tmp_path.glob(".*")}
    assert left == {".out.0000beef.tmp", ".out.0000beef.lock", ".other.0000dead.tmp"}
