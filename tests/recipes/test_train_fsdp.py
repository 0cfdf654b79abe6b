"""recipes/train_fsdp.py under torchrun, and the docs' table of communication."""

import os
import re
import subprocess
import sys

import pytest
import torch

import fp8autocast as fp8
from tests.support.paths import ROOT

transformers = pytest.importorskip("transformers")

# Left to itself, torchrun listens on every interface. Here it finds a server on a loopback port that is never freed,
# and shares it, as stores with `multi_tenant` do within a process.
LAUNCHER = """
import socket, sys
from torch.distributed import TCPStore, run

listener = socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
store = TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
run.main([f"--master-addr={host}", f"--master-port={port}", *sys.argv[1:]])
"""


def torchrun(ranks, *options):
    command = [sys.executable, "-c", LAUNCHER, f"--nproc-per-node={ranks}", ROOT / "recipes/train_fsdp.py", *options]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | loopback | {"PYTHONPATH": path}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr[-3000:]
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+)  loss (\S+)", result.stdout)}


def options_for(folder, device):
    text = folder / "text.txt"
    text.write_text("".join(f"Line {number} of a short text.\n" for number in range(300)))
    sizes = ["--width=64", "--layers=1", "--context=16", "--steps=8", "--log-every=1", "--lr=4e-3", "--save-every=4"]
    return [*sizes, f"--device={device}", "--text", text, "--checkpoints", folder / "run"]


def test_it_learns_and_resumes_exactly(tmp_path):
    options = options_for(tmp_path, "cpu")
    losses = torchrun(2, *options)
    assert losses[8] < losses[1] - 0.5
    (tmp_path / "run/step-8/.metadata").unlink()  # as if killed while saving
    assert torchrun(2, *options) == {step: losses[step] for step in range(5, 9)}


def test_it_does_not_resume_from_a_deeper_model(tmp_path):
    options = [*options_for(tmp_path, "cpu"), "--recipe=none", "--gather=bf16"]
    torchrun(1, *options, "--layers=2", "--stop-at=1")
    with pytest.raises(AssertionError, match=r"which has model\.model\.layers\.1"):
        torchrun(1, *options)


@pytest.mark.gpu
def test_it_learns_over_nccl(tmp_path):
    losses = torchrun(1, *options_for(tmp_path, "cuda"))
    assert losses[8] < losses[1] - 0.5


@pytest.mark.parametrize("gpus", [8, 512])
def test_the_table_of_communication_follows_from_the_counts(gpus):
    """test_distributed_fsdp.py counts these terms on real ranks."""
    sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    fp8.convert(model, fuse=False)
    in_fp8 = 32 * sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, fp8.Linear))
    block = sum(one.numel() for one in model.model.layers.parameters())
    blocks, root = 32 * block, sum(one.numel() for one in model.parameters()) - block
    bf16 = 2 * (2 * blocks + root)
    volumes = [f"{size * (gpus - 1) / gpus / 1e9:.2f} GB" for size in (bf16, bf16 - 2 * in_fp8, 4 * (blocks + root))]
    assert f"| {gpus} | {' | '.join(volumes)} |" in (ROOT / "docs/distributed.md").read_text()
