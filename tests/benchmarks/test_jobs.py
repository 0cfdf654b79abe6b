import json

import pytest
import torch

from tests.support.paths import ROOT

pytest.importorskip("peft")
import jobs
from jobs_plan import CONTENDERS, WORKLOADS
from jobs_worker import Entrant


def test_packed_peers_and_ours_train_the_stock_job():
    work, cpu = WORKLOADS["llama_8b_lora"].shrunk(2), torch.device("cpu")
    rows = [Entrant(work, CONTENDERS[name], cpu, None).measure(None, {})[1] for name in ("stock", "packed", "ours")]
    assert [row["loss"] for row in rows[1:]] == pytest.approx([rows[0]["loss"]] * 2, rel=2e-3)
    assert rows[2]["features"]["unpad"] == "on"


def test_a_run_is_saved_and_rendered(tmp_path, capsys):
    out = tmp_path / "jobs.json"
    assert jobs.main(["qwen3_0.6b:ours", "--out", str(out)]) == 0
    ms = json.loads(out.read_text())["workloads"]["qwen3_0.6b"]["ours"]["ms"]
    assert jobs.main(["--render", str(out)]) == 0
    assert f"`FP8Callback()` | {ms:.0f} |" in capsys.readouterr().out


def test_the_chart_needs_only_the_saved_run(tmp_path):
    pytest.importorskip("matplotlib")
    assert jobs.main([f"--render={ROOT / 'benchmarks/results/jobs.json'}", f"--chart={tmp_path / 'jobs.png'}"]) == 0
    assert (tmp_path / "jobs.png").read_bytes().startswith(b"\x89PNG")
