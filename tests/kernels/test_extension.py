"""Which GPUs and which builds of torch the CUDA library serves."""

import json
import warnings

import pytest
import torch

from fp8autocast.kernels import extension
from tests.support.gpus import pretend_gpus

DEFAULT = {"cuda": [13, 0], "archs": [89, 90, 100, 120], "ptx": [120]}


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """The first GPU's back end, and the warning. A library that is accepted is then not really loaded."""

    def choose(capabilities, cuda="13.0", **facts):
        library, loaded = tmp_path / "_cuda.so", []
        if facts.pop("built", True):
            library.write_bytes(b"\0FP8AUTOCAST_BUILD" + json.dumps(DEFAULT | facts).encode() + b"\0")
        with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            pretend_gpus(patch, capabilities)
            patch.setattr(extension, "LIBRARY", library)
            patch.setattr(torch.version, "cuda", cuda)
            patch.setattr(extension.ctypes, "CDLL", lambda *_, **__: None)
            patch.setattr(type(torch.ops), "load_library", lambda _, path: loaded.append(path))
            name = extension.backend(torch.device("cuda", 0)).name
        assert bool(loaded) == (name == extension.CUDA) == (not caught)
        return name, "".join(str(one.message) for one in caught)

    return choose


@pytest.mark.parametrize("capability", [(8, 9), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1), (13, 0)])
def test_the_default_build_serves(choose, capability):
    assert choose([capability])[0] == extension.CUDA


@pytest.mark.parametrize("capability", [(10, 1), (11, 0)], ids=["CUDA 12", "CUDA 13"])
def test_thor_needs_a_build_of_its_own(choose, capability):
    arch = int("{}{}".format(*capability))
    assert f"FP8AUTOCAST_ARCHS={arch} " in choose([capability])[1]
    assert choose([capability], archs=[arch], ptx=[arch])[0] == extension.CUDA


def test_later_generations_need_ptx(choose):
    assert choose([(12, 0)], archs=[100], ptx=[100])[0] == extension.CUDA
    assert choose([(10, 0)], archs=[90], ptx=[])[0] == choose([(9, 0)], archs=[100], ptx=[100])[0] == extension.TORCH


def test_it_is_not_loaded_beside_a_gpu_that_it_would_fail_on(choose):
    name, warning = choose([(9, 0), (8, 9)], archs=[90], ptx=[])
    assert name == extension.TORCH
    assert all(part in warning for part in ("cuda:1", "FP8AUTOCAST_ARCHS=89,90", "CUDA_VISIBLE_DEVICES"))
    assert choose([(9, 0), (8, 0)], archs=[90], ptx=[])[0] == extension.CUDA  # FP8 layers refuse the second


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("cuda", ["12.6", "12.8"])
def test_an_older_cuda_needs_another_torch_and_no_rebuild(choose, cuda, built):
    warning = choose([(9, 0)], cuda, built=built)[1]
    assert "install a torch built for CUDA 12.9 or later" in warning and "nvcc" not in warning


def test_another_major_version_names_the_compiler(choose):
    assert "nvcc 12.9 on PATH" in choose([(9, 0)], "12.9")[1]
