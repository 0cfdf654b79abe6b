import argparse
import json

import pytest
import torch

pytest.importorskip("peft")
import breadth
from breadth_plan import WORKLOADS, Size

import fp8autocast as fp8


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name not in ("generate_32", "static_32")])
def test_each_workload_runs_in_fp8(name, monkeypatch):
    pytest.importorskip("timm" if name == "vit_huge" else "diffusers")
    entrant = breadth.Entrant(name, "ours_eager", Size(tiny=True), torch.device("cpu"), None)
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", lambda _: None)  # it would outlast the test
    _, row = entrant.measure(argparse.Namespace(rounds=1, seconds=0), None)
    assert row["ms"] > 0 and fp8.summary(entrant.case.model).coverage > 0.1


def test_a_run_is_rendered(tmp_path, capsys):
    rows = {"bf16": {"ms": 3.0}, "bf16_eager": {"ms": 4.0}, "ours": {"ms": 2.0}, "torchao": {"error": "no"}}
    report = {"command": "", "device": "", "versions": {}, "rounds": 1, "shrink": 1, "workloads": {"flux": rows}}
    (path := tmp_path / "run.json").write_text(json.dumps(report))
    assert breadth.main(["--render", str(path)]) == 0
    assert "| fp8autocast, compiled | 2.0 (1.50x) |" in capsys.readouterr().out
