import json

import pytest
import torch
import whole_step
from whole_step_plan import CONTENDERS, WORKLOADS
from whole_step_worker import Trainer


def test_contenders_compute_the_same_loss():
    work, losses = WORKLOADS["llama_1b_short"].shrunk(64), []
    for name in ("bf16_eager", "ours_eager", "ours_kept_eager"):
        (trainer := Trainer(work, CONTENDERS[name], torch.device("cpu")))()
        losses.append(trainer.loss.item())
    assert losses[0] != losses[1] and losses[1:] == pytest.approx([losses[0]] * 2, rel=2e-3)


def test_a_run_writes_json_that_renders(tmp_path, capsys, monkeypatch):
    for variable in ("TORCHINDUCTOR_COMPILE_THREADS", "OMP_NUM_THREADS", "KINETO_LOG_LEVEL"):
        monkeypatch.setenv(variable, "1")
    out = tmp_path / "steps.json"
    assert whole_step.main(["llama_1b:ours_eager", "--seconds", "0", "--rounds", "1", "--out", str(out)]) == 0
    row = json.loads(out.read_text())["workloads"]["llama_1b"]["ours_eager"]
    capsys.readouterr()
    assert whole_step.main(["--render", str(out)]) == 0
    assert f"| fp8autocast, eager | {row['ms']:.0f}" in capsys.readouterr().out and row["kernels"]


@pytest.mark.parametrize("arguments", ["lama_1b", "llama_1b:our", "--rounds 0", "--render absent.json"])
def test_mistakes_are_refused_before_anything_runs(arguments, capsys):
    assert whole_step.main(arguments.split()) == 1
    assert "whole_step.py: " in capsys.readouterr().err
