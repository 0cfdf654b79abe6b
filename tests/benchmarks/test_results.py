import importlib
import json

import pytest

from tests.support.paths import ROOT


@pytest.mark.parametrize("name", ["whole_step", "experts", "speed", "kernel_times", "inference", "finetuning", "guard"])
def test_the_docs_show_the_committed_run(name):
    pytest.importorskip("transformers")
    script = importlib.import_module(f"{name}_render" if name in ("whole_step", "speed") else name)
    report = json.loads((ROOT / "benchmarks/results" / f"{name}.json").read_text())
    assert script.markdown(report) in (ROOT / "docs/results.md").read_text(encoding="utf-8")
