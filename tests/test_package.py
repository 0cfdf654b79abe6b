"""What importing the package costs, and the build's switches. .ci/check_packages.py checks the installs."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

HEAVY = [
    "transformers",
    "accelerate",
    "peft",
    "lightning",
    "safetensors",
    "torchao",
    "torchtitan",
    "transformer_engine",
    "matplotlib",
]
IMPORT = """
import sys, torch
before = set(sys.modules)
import fp8autocast
print(torch.cuda.is_initialized(), *set(sys.modules) - before)
"""


def test_importing_loads_nothing_optional_and_leaves_cuda_alone():
    child = subprocess.run([sys.executable, "-c", IMPORT], cwd=ROOT, capture_output=True, text=True, check=True)
    initialised, *modules = child.stdout.split()
    assert initialised == "False" and "fp8autocast.autocast" in modules
    assert not {*HEAVY, "torch._dynamo", "torch.distributed.tensor"} & set(modules)


OLD_NVCC = "#!/bin/sh\necho 'TOP=/nowhere\n-D__CUDACC_VER_MAJOR__=12 -D__CUDACC_VER_MINOR__=4' >&2\n"


@pytest.mark.skipif(sys.platform != "linux", reason="the extension builds only on Linux")
@pytest.mark.parametrize(
    ("nvcc", "variables", "status", "message"),
    [
        (None, {}, 0, "without the CUDA extension: nvcc is not on PATH"),
        (OLD_NVCC, {}, 0, "without the CUDA extension: nvcc is 12.4"),
        ("#!/bin/sh\necho no gcc >&2; exit 1\n", {}, 0, "does not run: no gcc"),
        (None, {"FP8AUTOCAST_CUDA": "1"}, 1, "cannot build"),
        (None, {"FP8AUTOCAST_CUDA": "no"}, 1, "'no' is not valid"),
        (None, {"FP8AUTOCAST_ARCHS": "8.0;9.0"}, 1, "from 89 on"),
    ],
    ids=["no nvcc", "old nvcc", "broken nvcc", "required", "wrong switch", "wrong architecture"],
)
def test_the_build_says_what_is_wrong_with_the_toolchain(tmp_path, nvcc, variables, status, message):
    pytest.importorskip("setuptools", minversion="77")
    shutil.copy(ROOT / "setup.py", tmp_path)
    if nvcc:
        (tmp_path / "nvcc").write_text(nvcc)
        (tmp_path / "nvcc").chmod(0o755)
    variables = {name: value for name, value in os.environ.items() if "CUDA" not in name} | variables
    command, variables["PATH"] = [sys.executable, "setup.py", "build_ext"], str(tmp_path)
    child = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert child.returncode == status and message in child.stdout + child.stderr


ARCHS_OF_THE_BUILD = """
import runpy, setuptools
setuptools.setup = lambda **_: None
print(*runpy.run_path("setup.py")["ARCHS"])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the extension builds only on Linux")
@pytest.mark.parametrize(
    ("answer", "chosen", "archs"),
    [
        ("9.0\n9.0", "", "90"),
        ("12.0\n7.5\n8.9", "", "89 120"),
        ("9.0", "89,100", "89 100"),
        ("8.0", "", "89 90 100 120"),
        ("9.0\n13.0", "", "89 90 100 120"),
        ("NVIDIA-SMI has failed", "", "89 90 100 120"),
        (None, "", "89 90 100 120"),
    ],
)
def test_the_build_is_for_the_gpus_of_the_machine(tmp_path, answer, chosen, archs):
    pytest.importorskip("setuptools", minversion="77")
    if answer:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    variables = os.environ | {"PATH": str(tmp_path), "FP8AUTOCAST_ARCHS": chosen, "FP8AUTOCAST_CUDA": "0"}
    output = subprocess.check_output([sys.executable, "-c", ARCHS_OF_THE_BUILD], cwd=ROOT, env=variables, text=True)
    assert output.splitlines()[-1] == archs


UNTOUCHED = """
import torch, torch.utils.checkpoint as c
from torch.optim import optimizer
def look():
    return {**vars(c.CheckpointFunction), **vars(c._checkpoint_hook), **optimizer._global_optimizer_post_hooks}
before = look()
import fp8autocast
print(look() == before)
fp8autocast.Linear(16, 16)
print(look() == before)
"""


def test_torch_is_left_alone_until_there_is_an_fp8_layer():
    child = subprocess.run([sys.executable, "-c", UNTOUCHED], cwd=ROOT, capture_output=True, text=True, check=True)
    assert child.stdout.split() == ["True", "False"]
