"""The studies on a pretrained model, on a tiny one that shows only that their parts work."""

import importlib
import json

import pytest
import torch

from tests.support.language_models import llama, saved_with_a_tokenizer

pytest.importorskip("peft")
finetuning, guard, pretrained, task = map(importlib.import_module, ("finetuning", "guard", "pretrained", "task"))


def results_of(study, folder, device, *options):
    model = saved_with_a_tokenizer(llama(num_hidden_layers=1), folder / "model")
    study.main([f"--model={model}", f"--device={device.type}", f"--out={folder / 'out.json'}", *options])
    return json.loads((folder / "out.json").read_text())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_quick_gemms_are_the_exact_ones_rounded_once(dtype):
    left, right = torch.randint(-100, 100, (2, 64, 64), generator=torch.Generator().manual_seed(0))
    with pretrained.quick_cpu_gemms():
        product = left.to(dtype) @ right.to(dtype)
    assert product.dtype == dtype and torch.equal(product, (left @ right).to(dtype))


def test_every_variant_learns_and_only_those_in_fp8_differ(tmp_path, device):
    runs = results_of(finetuning, tmp_path, device, "--length=64", "--steps=10", "--held-out=4")["runs"]
    assert all(sum(run["after"]) < sum(run["before"]) for run in runs.values())
    assert runs["full"]["before"] == runs["full_bf16"]["before"] != runs["lora_frozen"]["before"]
    for name in ("full", "lora", "lora_frozen"):
        ours, baseline = runs[name], runs[finetuning.VARIANTS[name].baseline]
        assert ours["training"] != baseline["training"] and ours["after"] == pytest.approx(baseline["after"], rel=0.01)


def test_the_guard_study_sees_a_missing_scale(tmp_path, device):
    events = results_of(guard, tmp_path, device, "--length=64", "--steps=2")["events"]
    for event in guard.EVENTS:
        errors = {name: steps[0] for name, steps in events[event.name]["errors"].items()}
        assert 0.02 < errors["guarded"] < 1.5 * errors["current"] < 0.5
        if event.fresh_state:  # the guard then takes each scale from the tensor itself
            assert errors["guarded"] == errors["current"] != errors["unguarded"]
    sparse = events["4 supervised tokens a sequence"]
    assert sparse["stale"] > 0 and sparse["errors"]["unguarded"][0] > 2 * sparse["errors"]["guarded"][0]


def test_each_variant_of_the_task_learns_in_a_way_of_its_own(tmp_path, device, monkeypatch):
    monkeypatch.setitem(task.VARIANTS, "all_tail", task.Variant("no step in FP8", "bf16", share_in_fp8=0))
    sizes = "--steps=10", "--batch=4", "--held-out=16", "--seeds=1"
    report = results_of(task, tmp_path, device, *sizes)
    losses = {name: rows[0]["loss"] for name, rows in report["runs"].items()}
    assert losses.pop("all_tail") == losses["bf16"]
    assert max(losses.values()) < report["before"]["loss"] and len(set(losses.values())) == len(losses)


def test_centring_leaves_a_layer_and_its_gradients_as_they_are():
    layer, inputs = torch.nn.Linear(8, 4), 3 + torch.randn(2, 5, 8)
    expected = torch.autograd.grad(layer(inputs[1]).square().sum(), layer.weight)[0]
    task.centre_inputs(layer)
    seen = []
    layer.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    y = [layer(x) for x in inputs][-1]
    torch.testing.assert_close(seen[-1], inputs[1] - inputs[0].mean(0))
    torch.testing.assert_close(torch.autograd.grad(y.square().sum(), layer.weight)[0], expected, rtol=1e-4, atol=1e-3)
