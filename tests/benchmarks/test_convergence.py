"""benchmarks/convergence.py, at a size that shows only that its parts work."""

import contextlib
import importlib
import json

import pytest

from tests.support.paths import ROOT

pytest.importorskip("transformers")
convergence = importlib.import_module("convergence")

SIZES = {"width": 64, "layers": 1, "context": 16, "batch": 4, "experts": 0, "held_out_tokens": 256}
TINY = [f"--{name.replace('_', '-')}={value}" for name, value in (SIZES | {"text_megabytes": 0.1}).items()]


def test_a_study_trains_saves_and_reports(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    out = tmp_path / "results.json"
    arguments = "--device=cpu", "--variants", "delayed", "--seeds=2", "--steps=20", f"--out={out}"
    assert convergence.main([*TINY, *arguments]) == 0
    first, shocked, second = json.loads(out.read_text())["runs"]
    assert first["training_curve"][:9] == shocked["training_curve"][:9]
    assert first["training_curve"][9] != shocked["training_curve"][9]
    assert first["start"] != second["start"] and first["loss"] < first["held_out_curve"][0][1]
    assert first["after_warm_up"]["input"]["casts"] == 7 * 16  # layers, and steps after the first four
    assert "FP8, with shocks" in capsys.readouterr().out


@pytest.mark.parametrize("experts", [0, 4])
def test_a_seed_starts_every_variant_alike(experts, tmp_path, device):
    worker = importlib.import_module("convergence_worker")
    for name in ("code.train", "code.held_out", "prose.train", "prose.held_out"):
        (tmp_path / name).write_bytes((ROOT / "LICENSE").read_bytes())
    settings = SIZES | {"device": device.type, "lr": 3e-3, "experts": experts, "compile": False}
    variants = ["bf16", "fuse_loss"] if experts else convergence.VARIANTS
    runs = [worker.Run(worker.Bench(tmp_path, settings, name), 1, False, 10).finish() for name in variants]
    assert len({run["start"] for run in runs}) == 1 and len({run["loss"] for run in runs}) == len(runs)
    assert runs[1]["loss"] == pytest.approx(runs[0]["loss"], rel=0.02) and runs[0]["loss"] < 5


def test_runs_that_do_not_fit_are_left_out_and_listed(tmp_path, capsys):
    assert convergence.main([*TINY, "--variants=bf16", "--seconds=0.001", f"--out={tmp_path / 'out.json'}"]) == 1
    text = capsys.readouterr().out
    assert text.count("Missing: bf16") == 4 and "Missing: bf16, seed 0: out of time" in text


def test_a_dead_process_costs_only_its_own_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    arguments = "--device=cpu", "--variants", "bf16", "tensorwise", "--seeds=1", f"--out={tmp_path / 'out.json'}"
    (tmp_path / "text").mkdir()
    with contextlib.ExitStack() as stack:
        study = convergence.Study(convergence.parse([*TINY, *arguments]), stack)
        study.workers["bf16"].stop()
        study.start(tmp_path / "text", "a command")
        assert study.choose_steps() >= convergence.FEWEST_STEPS
        study.run_all(convergence.FEWEST_STEPS)
    results = json.loads((tmp_path / "out.json").read_text())
    assert [run["variant"] for run in results["runs"]] == ["tensorwise"]
    assert [(one["variant"], one["reason"]) for one in results["missing"]] == [("bf16", "its process died")] * 2
    assert results["machine"]["command"] == "a command" and results["machine"]["device"] == "CPU"


def test_the_report_compares_only_seeds_that_both_finished(tmp_path, capsys):
    pytest.importorskip("matplotlib")

    def run(variant, seed, loss, shocks=False):
        counts = {} if variant == "bf16" else {"input": {"casts": 400, "overflows": 1, "underflows": 2}}
        curves = {"held_out_curve": [[5, 3], [10, loss]], "training_curve": [[5, 3], [9, 2]], "events": {"prose": 0.7}}
        fields = {"variant": variant, "seed": seed, "shocks": shocks, "loss": loss, "loss_in_fp8": loss + 0.02}
        return fields | curves | {"after_warm_up": counts, "weights": 10**6}

    runs = [run("bf16", 0, 2.0), run("bf16", 1, 2.2), run("delayed", 0, 2.01), run("delayed", 0, float("nan"), True)]
    machine = {"device": "GPU", "torch": "2", "backend": "cuda", "command": "a command"}
    results = {"settings": SIZES | {"steps": 10}, "machine": machine, "runs": runs, "missing": []}
    (tmp_path / "in.json").write_text(json.dumps(results))
    assert convergence.main([f"--report={tmp_path / 'in.json'}", f"--chart={tmp_path / 'chart.png'}"]) == 0
    text = capsys.readouterr().out
    assert "| bf16 | 2.1000 | 2.0000, 2.2000 | 6.73% |" in text and "| +0.50% | +1.50% | 0.75% |" in text
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
