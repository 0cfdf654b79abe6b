"""`fp8autocast profile MODEL`."""

import json

import pytest
import torch

from fp8autocast.cli import main
from tests.support.language_models import llama

transformers = pytest.importorskip("transformers")
from fp8autocast.profiler.verdict import _verdict  # noqa: E402


@pytest.fixture
def folder(tmp_path):
    llama().config.save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.parametrize("options", ["", "--lora --uneven --checkpoint --accumulate 2"])
def test_both_sides_train_and_get_a_verdict(folder, tmp_path, device, options, capsys):
    pytest.importorskip("peft")
    sizes = ["--batch", "2", "--tokens", "40", "--device", device.type, "--json", str(out := tmp_path / "out.json")]
    assert main(["profile", folder, *sizes, *options.split()]) == 0
    report, printed = json.loads(out.read_text()), capsys.readouterr().out
    assert 0 < abs(report["fp8"]["loss"] / report["bf16"]["loss"] - 1) < 0.02
    assert printed.count("unpad: on") == 1 and printed.endswith(report["verdict"] + "\n")
    assert report["job"]["lora_rank"] == (16 if options else 0)


@pytest.mark.parametrize(
    ("bf16", "fp8", "words"),
    [(200, 100, "Use FP8: it is 2.00"), (102, 100, "no faster"), (100, 150, "takes 1.50"), (0, 1, "Only FP8 fits")],
)
def test_verdicts(bf16, fp8, words):
    assert words in _verdict(*({"ms": ms} if ms else {} for ms in (bf16, fp8)), torch.device("cuda"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("{} --tokens 129", "128 positions"),
        ("{} --batch 0", "batch=0"),
        ("{} --compile", "--compile"),
        ("{}/missing/folder", "Cannot read the config"),
        ("64x64x64 --lora", "--lora"),
    ],
)
def test_bad_input_is_named(folder, arguments, words, capsys):
    assert main(["profile", *arguments.format(folder).split()]) == 1
    assert words in capsys.readouterr().err


def test_a_model_of_another_kind_is_refused(tmp_path, capsys):
    transformers.ViTConfig().save_pretrained(tmp_path)
    assert main(["profile", str(tmp_path)]) == 1 and "no causal language model" in capsys.readouterr().err
