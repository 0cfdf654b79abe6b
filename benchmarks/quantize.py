"""The time and the peak memory of `fp8autocast quantize`, row-wise, on random Llamas of 1B and 10B weights.

python benchmarks/quantize.py --out quantize.json
python benchmarks/quantize.py 1b --device cpu --llm-compressor PYTHON        (of an environment that has it)
python benchmarks/quantize.py --render quantize.json
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import tables
import torch
import transformers
from safetensors.torch import save_file
from tables import Report

from fp8autocast import is_fp8_available
from fp8autocast.profiler import run

SHARD_BYTES = 5_000_000_000
_SIZES = "num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size", "tie_word_embeddings"
MODELS = {"tiny": (1, 64, 64, 64, True), "1b": (16, 2048, 8192, 128256, True), "10b": (41, 4096, 14336, 128256, False)}
# Its own path for a model that need not fit into memory.
_LLM_COMPRESSOR = (
    "import sys, llmcompressor; llmcompressor.model_free_ptq(*sys.argv[1:3], scheme='FP8_DYNAMIC', "
    "ignore=['lm_head', 're:.*embed_tokens'], device=sys.argv[3])"
)


def write_model(name: str, folder: Path, device: torch.device) -> int:
    """A shard at a time. Returns the number of weights."""
    sizes = dict(zip(_SIZES, MODELS[name], strict=True))
    config = transformers.LlamaConfig(
        num_key_value_heads=8, architectures=["LlamaForCausalLM"], dtype="bfloat16", **sizes
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = dict(transformers.LlamaForCausalLM(config).named_parameters())
    homes, size = {}, 0
    for key, weight in weights.items():
        size += 2 * weight.numel()
        homes[key] = f"model-{size // SHARD_BYTES}.safetensors"
    for home in set(homes.values()):
        own = [key for key in weights if homes[key] == home]
        values = {key: torch.randn(weights[key].shape, dtype=torch.bfloat16, device=device).cpu() for key in own}
        save_file(values, folder / home, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return size // 2


def timed(*command: Any) -> dict[str, float]:
    """Of the whole process, with its imports. Its peak counts the pages of the files that it maps."""
    # Linux starts a child's peak at its parent's, so a small process stands between them.
    measured = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    began = time.perf_counter()
    kilobytes = subprocess.check_output([sys.executable, "-c", measured, *map(str, command)])
    return {"seconds": time.perf_counter() - began, "gb": int(kilobytes) * 1024 / 1e9}


def measure(name: str, device: torch.device, peer: str | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "model"), Path(scratch, "out")
        row: dict[str, Any] = {"weights": write_model(name, source, device)}
        row["shard_gb"] = max(one.stat().st_size for one in source.iterdir()) / 1e9
        row["ours"] = timed(sys.executable, "-m", "fp8autocast", "quantize", source, "--out", out, "--device", device)
        if peer:
            row["peer"] = timed(peer, "-c", _LLM_COMPRESSOR, source, f"{out}-peer", device)
    print(name, json.dumps(row), flush=True)  # at once, since the next model takes minutes
    return row


def markdown(report: Report) -> str:
    def cell(figures: dict[str, float] | None) -> str:
        return f"{figures['seconds']:.0f} s, {figures['gb']:.1f} GB" if figures else "not run"

    body = [
        [f"{row['weights'] / 1e9:.1f}B", f"{row['shard_gb']:.1f} GB", cell(row["ours"]), cell(row.get("peer"))]
        for row in report["models"].values()
    ]
    titles = ["Weights", "Largest shard", "`fp8autocast quantize`", "llm-compressor"]
    return f"{tables.origin(report)} The machine has {report['cores']} cores.\n\n{tables.table(titles, body)}"


def main(argv: list[str]) -> None:
    parser = tables.parser_for(__doc__)
    parser.add_argument("models", nargs="*", choices=[[], *MODELS], metavar="MODEL", help="default: 1b 10b")
    parser.add_argument("--device", type=torch.device, default="cuda" if is_fp8_available()[0] else "cpu")
    parser.add_argument("--llm-compressor", metavar="PYTHON", help="time that too, with this interpreter")
    args = parser.parse_args(argv)

    def measure_all() -> Report:
        rows = {name: measure(name, args.device, args.llm_compressor) for name in args.models or ("1b", "10b")}
        return {"device": run.device_name(args.device), "cores": os.cpu_count(), "models": rows}

    tables.publish(__file__, argv, args, measure_all, markdown)


if __name__ == "__main__":
    main(sys.argv[1:])
