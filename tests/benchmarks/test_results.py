import importlib
import json

import pytest

from tests.support.paths import ROOT

SCRIPTS = {name: name for name in ("jobs", "experts", "kernel_times", "inference", "finetuning", "guard")}
SCRIPTS |= {"breadth": "breadth", "quantize": "quantize", "task": "task", "real_text": "real_text"}
SCRIPTS |= {"breadth_quarter": "breadth", "breadth_fourfold": "breadth"}
SCRIPTS |= {"whole_step": "whole_step_render", "speed": "speed_render"}
SCRIPTS |= {"breadth_peers": "breadth", "jobs_unsloth": "jobs", "quantize_cpu": "quantize"}
SCRIPTS |= {"convergence": "convergence_report", "convergence_experts": "convergence_report"}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_docs_show_the_committed_run(name):
    pytest.importorskip("transformers")
    report = json.loads((ROOT / "benchmarks/results" / f"{name}.json").read_text())
    assert importlib.import_module(SCRIPTS[name]).markdown(report) in (ROOT / "docs/results.md").read_text(
        encoding="utf-8"
    )
