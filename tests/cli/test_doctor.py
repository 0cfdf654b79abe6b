"""`fp8autocast doctor`."""

import importlib.metadata

import pytest
import torch

import fp8autocast as fp8
from fp8autocast.cli import doctor, main
from fp8autocast.kernels import extension
from tests.support.gpus import pretend_gpus


def test_it_shows_versions_the_back_end_and_a_self_check(capsys):
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in (fp8.__version__, torch.__version__, "reference: CPU tensors", "passed"))


@pytest.mark.gpu
def test_it_names_the_card_and_its_back_end(capsys):
    backend = extension.backend(torch.device("cuda", 0)).name
    assert main(["doctor", "--require-cuda"]) == (backend != "cuda")
    text = capsys.readouterr().out.partition("cuda:0")[2]
    assert torch.cuda.get_device_name(0) in text and f"{backend}: " in text and "passed" in text


def test_it_says_what_is_missing(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(extension, "LIBRARY", tmp_path / "absent.so")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (main(["doctor"]), main(["doctor", "--require-cuda"])) == (0, 1)
    text = capsys.readouterr().out
    assert "not built (nvcc is not on PATH)" in text and "pip install" in text and "sees no GPU" in text


def report_for(monkeypatch, capsys, name, capability):
    with monkeypatch.context() as patch:
        pretend_gpus(patch, [capability], name)
        patch.setattr(doctor, "_self_check", lambda device: True)
        patch.setattr(doctor, "why_one_by_one", lambda device: None)
        assert main(["doctor"]) == 0
    return capsys.readouterr().out


def test_an_older_gpu_is_explained(capsys, monkeypatch):
    assert "needs 8.9. Set FP8AUTOCAST_EMULATE=1" in report_for(monkeypatch, capsys, "A100", (8, 0))


@pytest.mark.parametrize(
    ("name", "cublas", "noted"),
    [("GeForce RTX 4090", (13, 1, 0), True), ("GeForce RTX 4090", (13, 4, 3), False), ("L40S", (13, 1, 0), False)],
)
def test_it_notes_the_faults_of_cublas_13_1(capsys, monkeypatch, tmp_path, name, cublas, noted):
    monkeypatch.setattr(extension, "LIBRARY", tmp_path / "absent.so")
    monkeypatch.setattr(doctor, "_cublas", lambda: cublas)
    assert ("known faults" in report_for(monkeypatch, capsys, name, (8, 9))) == noted


@pytest.mark.skipif(not (torch.version.cuda or "").startswith("13"), reason="needs a torch for CUDA 13")
def test_it_shows_the_libraries_that_torch_has_loaded(capsys):
    main(["doctor"])
    cublas, cudnn = (
        importlib.metadata.version(name).rpartition(".")[0] for name in ("nvidia-cublas", "nvidia-cudnn-cu13")
    )
    assert f"cuBLAS {cublas}, cuDNN {cudnn}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "fault",
    [
        lambda layer, x: layer(x) * 1.2,
        lambda layer, x: layer(x) * torch.nan,
        lambda layer, x: x @ layer.__self__.weight.T + 0 * layer(x),
        lambda layer, x: 1 / 0,
    ],
    ids=["wrong", "not finite", "not in FP8", "raises"],
)
def test_the_self_check_can_fail(capsys, monkeypatch, fault):
    class Faulty(fp8.Linear):
        def forward(self, x):
            return fault(super().forward, x)

    monkeypatch.setattr(doctor, "Linear", Faulty)
    assert main(["doctor"]) == 1 and "FAILED" in capsys.readouterr().out
