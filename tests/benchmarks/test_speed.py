import importlib
import json
from pathlib import Path

import pytest
import torch

from fp8autocast.profiler.workloads import WORKLOADS


@pytest.fixture
def speed(monkeypatch):
    for variable, value in (
        ("TORCHINDUCTOR_COMPILE_THREADS", "1"),
        ("OMP_NUM_THREADS", "1"),
        ("KINETO_LOG_LEVEL", "6"),
    ):
        monkeypatch.setenv(variable, value)
    return importlib.import_module("speed")


def test_every_contender_is_dealt_once_and_has_a_row_in_the_tables(speed):
    dealt = set()
    for workload in WORKLOADS:
        names = speed.lineup(workload)
        assert sorted(name for team in speed.deal(workload, names) for name in team) == sorted(names)
        dealt.update(names)
    assert dealt == set(speed.CONTENDERS) == {*speed.speed_render.TITLES, *speed.speed_render.RECIPE_TITLES}
    assert speed.parse(["ln_linear:ours_rowwise"]).pairs == [("ln_linear", "ours_rowwise")]


def test_a_run_writes_json_that_renders(speed, tmp_path, capsys):
    out = str(tmp_path / "speed.json")
    arguments = "linear:bf16_eager,ours_eager,gemm_floor --kernels ours_eager --shrink 128 --seconds 0 --out"
    assert speed.main([*arguments.split(), out]) == 0
    rows = json.loads(Path(out).read_text())["workloads"]["linear"]
    assert {name: "kernels" in row for name, row in rows.items()} == {
        "bf16_eager": False,
        "ours_eager": True,
        "gemm_floor": False,
    }
    capsys.readouterr()
    assert speed.main(["--render", out]) == 0
    text = capsys.readouterr().out
    assert f"| fp8autocast, eager | {rows['ours_eager']['ms']:.2f} |" in text and str(tmp_path) not in text


def test_a_dead_process_fails_only_its_own_contenders(speed):
    worker = speed.turns.Worker(speed.Team, WORKLOADS["linear"], ["ours_eager"], torch.device("cpu"), None)
    worker.stop()
    rows = dict(speed.in_rounds({worker: ["ours_eager"]}, speed.parse([]), {}, {}))
    assert rows == {"ours_eager": {"error": "its process died"}}


def test_tables_compare_the_fastest_forms_and_show_failures(speed, tmp_path):
    times = {"bf16_eager": 9, "bf16_compile": 12, "ours_eager": 8, "ours_compile": 6, "ours_graph": 1}
    times |= {"te_swap_delayed": 10, "te_fused_delayed": 3, "ours_rowwise": 7}
    rows = {name: {"ms": ms, "spread": 0.01, "peak_mb": 1000 * ms} for name, ms in times.items()}
    rows["torchao_compile"] = {"error": "no memory"}
    report = {"command": "x", "device": "a card", "versions": {}, "rounds": 5, "shrink": 1, "workloads": {"w": rows}}
    text = speed.speed_render.markdown(report)
    for line in (
        "| over the faster bf16 | 1.50x |",
        "| over Transformer Engine's fastest | 0.50x |",
        "| in eager mode, over its Linear swap | 1.25x |",
        "| torchao, compiled | failed |",
        "| `rowwise` | fp8autocast | 7.00 | 7,000 |",
        "`torchao_compile` failed on `w`: no memory",
    ):
        assert line in text
    pytest.importorskip("matplotlib")
    speed.speed_render.chart(report, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "arguments", ["linaer", "linear:our_eager", "--rounds 0", "--chart x.png", "--render absent.json"]
)
def test_mistakes_are_refused_before_anything_runs(speed, arguments, capsys):
    assert speed.main(arguments.split()) == 1
    assert "speed.py: " in capsys.readouterr().err
