"""A sample of benchmarks/engines.py: vLLM's own loader reads the exports."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import ROOT

VLLM = Path(sys.prefix, "vllm")
SAMPLE = [
    *("LlamaForCausalLM", "Qwen3MoeForCausalLM", "FalconH1ForCausalLM", "BloomForCausalLM", "Zamba2ForCausalLM"),
    *("Gemma3ForConditionalGeneration", "Glm4vForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration"),
]
# Two mistakes that vLLM itself takes without a word.
SPOILED = """
import json, pathlib, sys
import engines, families, safetensors.torch as files
export = families.export
def spoiled(model, scheme, folder, **options):
    count = export(model, scheme, folder, **options)
    tensors, name = files.load_file(path := folder / "model.safetensors"), "model.layers.0.mlp.up_proj.weight_scale"
    others = {key: one.clone() for key, one in tensors.items() if key != name}
    files.save_file(others | ({name: tensors[name].flip(0)} if scheme == "rowwise" else {}), path)
    return count
families.export = spoiled
engines.main(["--only", "LlamaForCausalLM", "--schemes", "static", "rowwise", "--out", sys.argv[1]])
families.export = export
engines.main(["--only", *sys.argv[3:], "--out", sys.argv[2]])
"""


@pytest.mark.skipif(not VLLM.exists(), reason="run `.ci/install_vllm $VIRTUAL_ENV/vllm`")
def test_vllm_holds_the_weights_that_it_holds_in_bf16(tmp_path):
    paths = os.pathsep.join(map(str, (VLLM, ROOT, ROOT / "benchmarks")))
    command = [sys.executable, "-c", SPOILED, tmp_path / "spoiled", tmp_path / "sample", *SAMPLE]
    child = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-2000:]

    def outcomes(name):
        rows = json.loads((tmp_path / name).read_bytes())["families"]
        return {family: [one["outcome"] for one in row.values()] for family, row in rows.items()}

    assert outcomes("spoiled") == {"LlamaForCausalLM": ["wrong"] * 2}
    assert outcomes("sample") == dict.fromkeys(SAMPLE, ["agrees"] * 3), child.stdout


def test_the_committed_sweep_has_no_misread_export_and_loads_nine_in_ten():
    rows = json.loads((ROOT / "benchmarks/results/engines.json").read_bytes())["families"].values()
    outcomes = [one["outcome"] for row in rows if "no_control" not in row for one in row.values()]
    assert set(outcomes) <= {"agrees", "refused"} and outcomes.count("agrees") >= 0.9 * len(outcomes)
