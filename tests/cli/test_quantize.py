import json
import math
import os
import re
import runpy
import shutil
import subprocess
import sys

import pytest
import torch

import fp8autocast as fp8
from fp8autocast.cli import main
from tests.support.checkpoints import config_in, edit_config, ignores, mixture, tensors_in, vision_language, wan
from tests.support.language_models import gpt2, llama, saved_with_a_tokenizer
from tests.support.paths import FIXTURES, ROOT

transformers = pytest.importorskip("transformers")
TEXT = FIXTURES / "export_text.txt"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    torch.manual_seed(0)
    return saved_with_a_tokenizer(llama().bfloat16(), tmp_path_factory.mktemp("source"))


def quantize(source, text, out, *options):
    return main(["quantize", str(source), "--text", str(text), "--out", str(out), "--tokens", "512", *options])


@pytest.mark.parametrize("options", [[], ["--scheme", "rowwise", "--keep", "0.2", "--kv-cache", "--skip", "o_proj"]])
def test_it_exports_with_the_tokenizer_and_prints_true_figures(options, source, device, tmp_path, capsys):
    assert quantize(source, TEXT, tmp_path, "--device", device.type, *options) == 0
    printed, model = capsys.readouterr().out, fp8.load(tmp_path)
    assert model.dtype == torch.bfloat16
    assert ("ranked as sensitive" in printed) == ("skip pattern" in printed) == bool(options)
    held_out = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        TEXT.read_text()[384:512], return_tensors="pt"
    ).input_ids
    models = transformers.AutoModelForCausalLM.from_pretrained(source), model
    expected = [math.exp(one.float()(held_out, labels=held_out).loss.item()) for one in models]
    figures = re.search(r"perplexity \(128 held-out tokens\) +(\S+) +(\S+)", printed).groups()
    assert list(map(float, figures)) == pytest.approx(expected, rel=1e-4 if device.type == "cpu" else 0.03)
    assert re.search(r"size \(MB\).* -\d\d", printed)


def test_rounding_changes_only_the_fp8_values(source, tmp_path):
    for name, options in (("nearest", []), ("rounded", ["--round-weights"])):
        assert quantize(source, TEXT, tmp_path / name, "--skip", "k_proj", *options) == 0
    nearest, rounded = tensors_in(tmp_path / "nearest"), tensors_in(tmp_path / "rounded")
    changed = {name for name, one in nearest.items() if not torch.equal(one.float(), rounded[name].float())}
    assert changed == {name for name, one in nearest.items() if one.itemsize == 1} and len(changed) == 2 * 4


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        (b"", [], "is empty"),
        (b"\xef\xbb\xbf \r\n\r\n", [], "is empty"),
        (b"A few words.", [], "too short: it has 12 tokens"),
        (b'{"body": "words"}', [], "Line 1 .* no field 'text', only 'body'"),
        (b'{"body": "words"}\n\n{"body": 3}', ["--field", "body"], "Line 3 .* int"),
        (b'{"text": "words"}\n{"text": "wo', [], "Line 2 .* not valid JSON"),
        ("café ".encode("latin-1") * 50, ["--encoding", "utf-8"], "pass the right --encoding"),
        (b'{"messages": [{"role": "user", "content": "words"}]}', [], "Line 1 .* no chat template"),
        (b'{"messages": [{"by": "human"}]}', [], "Line 1 .* list in 'messages'"),
        (b"PAR1\x15\0\0\0" * 50, [], "not plain text"),
        (None, [], "Cannot read"),
        (b"words " * 50, ["--skip", "nowhere"], "matches no linear layer"),
        (b"words " * 50, ["--device", "abacus"], "not a device"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(contents, options, message, source, tmp_path, capsys):
    if contents is not None:
        (tmp_path / "text").write_bytes(contents)
    assert quantize(source, tmp_path / "text", tmp_path / "out", *options) == 1
    assert re.search(message, capsys.readouterr().err)
    assert {path.name for path in tmp_path.iterdir()} <= {"text"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (None, "safetensors weights"),
        ({"num_hidden_layers": 3}, "they would be random"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantised"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}, "no remote code"),
    ],
)
def test_unusable_models_are_refused(changes, message, source, tmp_path, capsys):
    folder = shutil.copytree(source, tmp_path / "model")
    (folder / "custom.py").write_text("raise SystemExit('it ran')")
    if changes is None:
        (folder / "model.safetensors").unlink()
        torch.save(llama().state_dict(), folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | (changes or {})))
    assert quantize(folder, TEXT, tmp_path / "out") == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_an_architecture_that_cannot_be_exported_is_refused_before_calibrating(source, tmp_path, capsys):
    folder = shutil.copytree(source, tmp_path / "model")
    gpt2().save_pretrained(folder)
    assert quantize(folder, TEXT, tmp_path / "out") == 1
    printed = capsys.readouterr().err
    assert "Conv1D" in printed and "calibrating" not in printed


@pytest.mark.parametrize("kind", ["Qwen2", "Gemma2"])
def test_a_folder_without_a_tokenizer_is_not_blamed_on_the_text(kind, tmp_path, capsys):
    llama(kind).save_pretrained(tmp_path / "model")
    assert quantize(tmp_path / "model", TEXT, tmp_path / "out") == 1
    assert "tokenizer" in capsys.readouterr().err.replace(str(tmp_path), "")


def test_a_full_output_folder_is_refused_before_any_work(source, capsys):
    assert quantize(source / "absent", TEXT, source) == 1
    assert "not an empty folder" in capsys.readouterr().err


def test_chats_go_through_the_chat_template(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for one in messages %}<{{ one.role }}>{{ one.content }}{% endfor %}"
    )
    chat = [{"role": "user", "content": "One plus seven?"}, {"role": "assistant", "content": "Eight."}]
    (tmp_path / "chats").write_text((json.dumps({"messages": chat}) + "\n") * 20)
    (tmp_path / "plain").write_text("<user>One plus seven?<assistant>Eight." * 20)
    for name in ("chats", "plain"):
        assert quantize(folder, tmp_path / name, tmp_path / f"{name}-fp8") == 0
    assert len({(tmp_path / f"{name}-fp8/model.safetensors").read_bytes() for name in ("chats", "plain")}) == 1
    assert (tmp_path / "chats-fp8/chat_template.jinja").exists()


@pytest.mark.parametrize(
    ("make", "scheme", "saving"),
    [
        (lambda: mixture("Mixtral").bfloat16(), "blockwise", {"max_shard_size": 100_000}),
        (mixture, "rowwise", {"save_original_format": False}),
        (vision_language, "rowwise", {}),
        (lambda: wan()[0], "rowwise", {}),
    ],
    ids=["sharded", "stacked", "vision", "diffusion"],
)
def test_without_text_it_writes_what_export_does(make, scheme, saving, device, tmp_path):
    model = make()
    model.save_pretrained(tmp_path / "model", **saving)
    (tmp_path / "model/preprocessor_config.json").write_text("{}")
    fp8.export(model.to(device), tmp_path / "expected", scheme)
    arguments = [tmp_path / "model", "--out", tmp_path / "out", "--scheme", scheme, "--device", device]
    assert main(["quantize", *map(str, arguments)]) == 0
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "expected"), rtol=0, atol=0)
    assert config_in(tmp_path / "out")["quantization_config"] == config_in(tmp_path / "expected")["quantization_config"]
    assert type(fp8.load(tmp_path / "out")).__name__ == type(model).__name__
    assert (tmp_path / "out/preprocessor_config.json").exists()


def test_no_part_of_a_checkpoint_is_dropped(source, tmp_path, capsys):
    from safetensors.torch import save_file

    folder, extra = shutil.copytree(source, tmp_path / "model"), {"mtp.fc.weight": torch.randn(16, 16)}
    vision_language().save_pretrained(folder)
    save_file(
        before := {name: one.clone() for name, one in (tensors_in(folder) | extra).items()},
        folder / "model.safetensors",
    )
    assert quantize(folder, TEXT, tmp_path / "out") == 0
    assert before.keys() <= tensors_in(tmp_path / "out").keys() and "mtp.fc.weight" in capsys.readouterr().out
    assert "mtp.fc" in config_in(tmp_path / "out")["quantization_config"]["ignore"]


def test_copied_experts_are_ignored_without_the_models_own(tmp_path):
    from safetensors.torch import save_file

    mixture().save_pretrained(folder := tmp_path / "model")
    tensors = tensors_in(folder) | {"mtp.layers.0.mlp.experts.0.up_proj.weight": torch.randn(16, 16)}
    save_file({name: one.clone() for name, one in tensors.items()}, folder / "model.safetensors")
    edit_config(folder, architectures=None)
    assert main(["quantize", str(folder), "--out", str(tmp_path / "out")]) == 0
    assert [ignores(tmp_path / "out", f"{one}.layers.0.mlp.experts.0.up_proj") for one in ("mtp", "model")] == [
        True,
        False,
    ]


def test_fp8_weights_are_not_taken_for_their_values(source, tmp_path, capsys):
    from safetensors.torch import save_file

    folder = shutil.copytree(source, tmp_path / "model")
    save_file(
        {name: one.to(torch.float8_e4m3fn) for name, one in tensors_in(source).items()}, folder / "model.safetensors"
    )
    assert quantize(folder, TEXT, tmp_path / "out") == 1 and "already quantised" in capsys.readouterr().err


@pytest.mark.parametrize("option", [["--scheme", "static"], ["--keep", "0.1"], ["--kv-cache"]])
def test_options_that_need_text_say_so(option, source, tmp_path, capsys):
    assert main(["quantize", str(source), "--out", str(tmp_path), *option]) == 1
    assert "needs text" in capsys.readouterr().err


PEAK = """
import re, sys, pathlib
from fp8autocast.cli import main
def megabytes(name):
    return int(re.search(name + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) / 1e3
def quantize(name):
    assert main(["quantize", name, "--out", name + "-fp8", "--scheme", "blockwise", "--device", "cpu"]) == 0
quantize("small")  # imports all that it needs
before = megabytes("VmRSS")
quantize("large")
print(megabytes("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_without_text_it_needs_less_memory_than_two_shards(tmp_path):
    mixture().save_pretrained(tmp_path / "small")
    with torch.device("meta"):
        large = mixture(hidden_size=1024, moe_intermediate_size=4096, num_hidden_layers=2).bfloat16()
    for weight in large.to_empty(device="cpu").parameters():
        weight.data.fill_(1)
    large.save_pretrained(tmp_path / "large", max_shard_size="26MB")  # a layer's experts take three
    code = f"import sys; sys.path[:0] = {[str(ROOT)]!r}\n{PEAK}"
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}  # or malloc keeps freed blocks, a varying number of them
    child = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-2000:]
    shards = [path.stat().st_size / 1e6 for path in (tmp_path / "large").glob("*.safetensors")]
    print(peak := float(child.stdout.split()[-1]), shards)
    assert peak < 2 * max(shards) < sum(shards) / 2


def test_the_recipe_runs(source, tmp_path, monkeypatch, capsys):
    options = f"--model {source} --out {tmp_path} --length 32 --calibration 2 --held-out 2 --keep 0 0.2"
    monkeypatch.setattr("sys.argv", ["recipe", *options.split()])
    runpy.run_path(str(ROOT / "recipes" / "calibrate_export.py"), run_name="__main__")
    assert "static, 20% of weights kept" in capsys.readouterr().out and (tmp_path / "tokenizer.json").exists()
