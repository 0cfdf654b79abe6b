"""The two studies on a pretrained model, on a tiny one that shows only that their parts work."""

import importlib
import json

import pytest
import torch

from tests.support.language_models import llama, saved_with_a_tokenizer

pytest.importorskip("peft")
finetuning, guard, pretrained = map(importlib.import_module, ("finetuning", "guard", "pretrained"))


def results_of(study, folder, device, *options):
    model = saved_with_a_tokenizer(llama(num_hidden_layers=1), folder / "model")
    study.main([f"--model={model}", f"--device={device.type}", "--length=64", f"--out={folder / 'out.json'}", *options])
    return json.loads((folder / "out.json").read_text())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_quick_gemms_are_the_exact_ones_rounded_once(dtype):
    left, right = torch.randint(-100, 100, (2, 64, 64), generator=torch.Generator().manual_seed(0))
    with pretrained.quick_cpu_gemms():
        product = left.to(dtype) @ right.to(dtype)
    assert product.dtype == dtype and torch.equal(product, (left @ right).to(dtype))


def test_every_variant_learns_and_only_those_in_fp8_differ(tmp_path, device):
    runs = results_of(finetuning, tmp_path, device, "--steps=10", "--held-out=4")["runs"]
    assert all(sum(run["after"]) < sum(run["before"]) for run in runs.values())
    assert runs["full"]["before"] == runs["full_bf16"]["before"] != runs["lora_frozen"]["before"]
    for name in ("full", "lora", "lora_frozen"):
        ours, baseline = runs[name], runs[finetuning.VARIANTS[name].baseline]
        assert ours["training"] != baseline["training"] and ours["after"] == pytest.approx(baseline["after"], rel=0.01)


def test_the_guard_study_sees_a_missing_scale(tmp_path, device):
    events = results_of(guard, tmp_path, device, "--steps=2")["events"]
    for event in guard.EVENTS:
        errors = {name: steps[0] for name, steps in events[event.name]["errors"].items()}
        assert 0.02 < errors["guarded"] < 1.5 * errors["current"] < 0.5
        if event.fresh_state:  # the guard then takes each scale from the tensor itself
            assert errors["guarded"] == errors["current"] != errors["unguarded"]
    sparse = events["4 supervised tokens a sequence"]
    assert sparse["stale"] > 0 and sparse["errors"]["unguarded"][0] > 2 * sparse["errors"]["guarded"][0]
