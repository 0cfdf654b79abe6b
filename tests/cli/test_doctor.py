"""`fp8autocast doctor`."""

from types import SimpleNamespace

import pytest
import torch

import fp8autocast as fp8
from fp8autocast.cli import doctor, main
from fp8autocast.kernels import extension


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
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (main(["doctor"]), main(["doctor", "--require-cuda"])) == (0, 1)
    text = capsys.readouterr().out
    assert "not built (nvcc is not on PATH)" in text and "pip install" in text and "sees no GPU" in text


def test_an_older_gpu_is_explained(capsys, monkeypatch):
    card = SimpleNamespace(name="A100", major=8, minor=0, total_memory=40 << 30)
    answers = {
        "device_count": 1,
        "get_device_properties": card,
        "get_device_capability": (8, 0),
        "get_device_name": "A100",
    }
    with monkeypatch.context() as patch:
        for name, answer in (answers | {"is_available": True}).items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        patch.setattr(extension, "backend", extension.backend.__wrapped__)
        patch.setattr(doctor, "_self_check", lambda device: device.type == "cpu")
        assert main(["doctor"]) == 0
    assert "needs 8.9. Set FP8AUTOCAST_EMULATE=1" in capsys.readouterr().out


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
