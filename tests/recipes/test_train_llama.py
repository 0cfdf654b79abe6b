"""recipes/train_llama.py, as its users run it."""

import codecs
import gzip
import importlib
import re
import signal

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.layer_steps import assert_same
from tests.support.paths import ROOT

pytest.importorskip("transformers")
corpus, training, train_llama = map(importlib.import_module, ("corpus", "training", "train_llama"))

TINY = "--width", 64, "--layers", 1, "--context", 32, "--batch", 4, "--lr", 4e-3
CPU = torch.device("cpu")


@pytest.fixture
def run(capsys):
    def run(*arguments, device="cpu", status=0):
        arguments = (
            "--device",
            device,
            *(() if "--resume" in arguments else (*TINY, "--text", ROOT / "LICENSE")),
            *arguments,
        )
        assert train_llama.main(list(map(str, arguments))) == status, capsys.readouterr().err
        output = capsys.readouterr()
        return output.out + output.err

    return run


def held_out_losses(output):
    return [float(loss) for loss in re.findall(r"Held-out loss at step \d+: (\S+)", output)]


def weights(folder):
    return torch.load(folder / "checkpoint.pt", "cpu")["model"]


def test_the_loss_falls_as_in_bf16(run, device):
    outputs = [run("--steps", 30, "--precision", precision, device=device) for precision in ("bf16", "fp8")]
    (first, bf16), (same_first, ours) = map(held_out_losses, outputs)
    assert first == same_first == pytest.approx(np.log(256), abs=0.1)
    assert bf16 < 3.7 and ours != bf16 and ours == pytest.approx(bf16, rel=0.02)
    assert ["Back end: " in output for output in outputs] == [False, True] and "tokens/s" in outputs[1]


def test_a_mixture_of_experts_learns_as_in_bf16(run, device):
    outputs = [run("--experts", 4, "--steps", 40, "--precision", one, device=device.type) for one in ("fp8", "bf16")]
    ours, plain = (held_out_losses(output)[-1] for output in outputs)
    assert ours < 3.5 and ours == pytest.approx(plain, rel=0.03) and re.search(r"for [89]\d\.\d% of matrix", outputs[0])


def test_the_default_text_is_the_standard_library(capsys):
    assert train_llama.main([*map(str, TINY), "--steps", "1"]) == 0
    assert int(re.search(r"([\d,]+) bytes of text", capsys.readouterr().out)[1].replace(",", "")) > 4e6


def test_eight_bit_adamw_learns_as_adamw_does_and_resumes(run, tmp_path, device):
    pytest.importorskip("torchao")
    options, device = ("--steps", 20, "--optimizer", "adamw8bit"), device.type
    with torch.compiler.set_stance("force_eager" if device == "cpu" else "default"):  # it compiles for each shape
        ours = run(*options, "--save", tmp_path / "whole", device=device)
        run(*options, "--save", tmp_path / "half", "--stop-at", 17, device=device)
        run("--resume", tmp_path / "half", device=device)
    plain = run("--steps", 20, device=device)
    assert held_out_losses(ours)[-1] == pytest.approx(held_out_losses(plain)[-1], rel=0.02)
    saved = torch.load(tmp_path / "whole/checkpoint.pt", "cpu")
    assert saved["optimizer"][0]["exp_avg"].codes.dtype == torch.uint8
    assert {weight.dtype for weight in saved["model"].values()} == {torch.bfloat16}
    torch.testing.assert_close(weights(tmp_path / "half"), saved["model"], rtol=0, atol=0)
    assert "the saved model has adamw8bit" in run("--resume", tmp_path / "half", "--optimizer", "adamw", status=1)


@pytest.mark.parametrize("precision", ["fp8", "bf16"])
def test_resuming_changes_no_bit(run, tmp_path, precision):
    options = "--steps", 8, "--precision", precision, "--accumulate", 2
    run(*options, "--save", tmp_path / "whole")
    run(*options, "--save", tmp_path / "parts", "--save-every", 2, "--stop-at", 5)
    assert "at step 5" in run("--resume", tmp_path / "parts")
    torch.testing.assert_close(weights(tmp_path / "parts"), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert len(list((tmp_path / "parts").iterdir())) == 1 + (precision == "fp8")
    if precision == "fp8":
        assert_same(*(np.load(tmp_path / name / "fp8_meta_8.npz") for name in ("parts", "whole")))


def test_ctrl_c_finishes_the_step_and_saves(run, tmp_path, monkeypatch):
    def interrupting(step, *rest):
        if step == 2:
            signal.raise_signal(signal.SIGINT)
        return training.learning_rate(step, *rest)

    monkeypatch.setattr(train_llama, "learning_rate", interrupting)
    assert "Saved step 3" in run("--steps", 6, "--save", tmp_path, status=130)
    assert "Saved step 6" in run("--resume", tmp_path, "--precision", "bf16")


def test_a_diverged_run_does_not_replace_the_saved_one(run, tmp_path, monkeypatch):
    run("--steps", 6, "--stop-at", 2, "--save", tmp_path)
    before = (tmp_path / "checkpoint.pt").read_bytes()
    monkeypatch.setattr(train_llama, "learning_rate", lambda *_: float("inf"))
    assert "not finite" in run("--resume", tmp_path, "--stop-at", 3, status=1)
    assert "loss is nan" in run("--resume", tmp_path, status=1)
    assert (tmp_path / "checkpoint.pt").read_bytes() == before


def test_checkpointing_changes_no_bit(run, tmp_path):
    for name, options in (("plain", ()), ("recomputed", ("--checkpointing",))):
        run("--steps", 4, "--accumulate", 2, "--save", tmp_path / name, *options)
    torch.testing.assert_close(weights(tmp_path / "recomputed"), weights(tmp_path / "plain"), rtol=0, atol=0)


def test_accumulating_gives_the_gradient_of_the_whole_batch():
    batch, gradients = torch.randint(256, (4, 17), dtype=torch.uint8), []
    for parts in (1, 2):
        trainer = training.Trainer(training.build_llama(training.Size(64, 1, 16, 4), 0, CPU), None, accumulate=parts)
        loss = trainer.step(batch, 1e-3)
        gradients.append(torch.cat([master.grad.flatten() for master in trainer.masters]))
        assert loss.item() == pytest.approx(np.log(256), abs=0.1)
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[0].norm()


def test_all_options_combine(run, device):
    options = "--steps", 12, "--accumulate", 2, "--layers", 2
    extras = "--compile", "--checkpointing", *["--cuda-graph"] * (device.type == "cuda")
    plain, combined = (held_out_losses(run(*options, *more, device=device))[1] for more in ((), extras))
    assert plain < 4.6 and combined == pytest.approx(plain, rel=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [(), ("--precision", "bf16"), ("--accumulate", 2, "--checkpointing")])
def test_a_graphed_run_ends_like_an_eager_one_and_resumes(run, tmp_path, options):
    eager = run("--steps", 20, *options, device="cuda")
    run("--steps", 20, *options, "--cuda-graph", "--save", tmp_path, "--stop-at", 10, device="cuda")
    graphed = run("--resume", tmp_path, "--cuda-graph", device="cuda")
    assert held_out_losses(graphed)[1] == pytest.approx(held_out_losses(eager)[1], rel=0.005)


def test_the_model_is_causal_and_reads_nothing_on_the_host():
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.add(op.name())
            return op(*args, **(kwargs or {}))

    model, tokens, names = training.build_llama(training.Size(64, 1, 16, 4), 0, CPU), torch.arange(16)[None], set()
    with Ops():
        whole = model(tokens).logits
    torch.testing.assert_close(whole[:, :8], model(tokens[:, :8]).logits)
    assert not names & {"aten::_local_scalar_dense", "aten::lift_fresh", "aten::nonzero"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cuda-graph"], "needs a GPU"),
        (["--width", 100], "multiple of 64"),
        (["--precision", "bf16", "--recipe", "rowwise"], "no effect"),
        (["--recipe", "nope"], "pass one of"),
        (["--save-every", 5], "needs --save"),
        (["--save", ROOT / "LICENSE"], "LICENSE"),
        (["--context", 4096], "lower --context"),
        (["--text", "absent\x1b.txt"], r"absent\x1b.txt"),
        (["--text", ROOT], "directory"),
        (["--encoding", "klingon"], "klingon"),
        (["--resume", ROOT], "There is no"),
    ],
)
def test_what_cannot_work_is_refused(run, arguments, message):
    assert message in run(*arguments, status=1)


def test_a_saved_run_is_protected(run, tmp_path):
    run("--steps", 1, "--save", tmp_path)
    assert "already holds a run" in run("--save", tmp_path, status=1)
    assert "saved model has 64" in run("--resume", tmp_path, "--width", 128, status=1)
    path = tmp_path / "checkpoint.pt"
    for data in (path.read_bytes()[:5000], b"", b"hello"):
        path.write_bytes(data)
        assert "damaged" in run("--resume", tmp_path, status=1)


TEXT = "Café “quoted”, 5 €\nsecond line\n"
SAVED = {
    "utf-8 with a mark": TEXT.encode("utf-8-sig"),
    "windows": TEXT.replace("\n", "\r\n").encode("cp1252"),
    "old mac": TEXT.replace("\n", "\r").encode(),
    "notepad's unicode": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-16 without a mark": TEXT.encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, form):
    (tmp_path / "text").write_bytes(SAVED[form])
    assert corpus.read_text(tmp_path / "text") == TEXT.encode()


def test_utf_16_without_a_mark_may_begin_with_any_character(tmp_path):
    (tmp_path / "text").write_bytes(f"“…”{TEXT}".encode("utf-16-be"))
    assert corpus.read_text(tmp_path / "text") == f"“…”{TEXT}".encode()


def test_another_encoding_can_be_named(tmp_path):
    (tmp_path / "text").write_bytes("日本語\n".encode("shift_jis"))
    assert corpus.read_text(tmp_path / "text", "shift_jis") == "日本語\n".encode()


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "empty"), (b"\xef\xbb\xbf\r\n", "empty"), (gzip.compress(b"text"), "not plain text"), (b"a" * 101, "limit")],
    ids=["empty", "blank", "packed", "long"],
)
def test_what_is_not_text_is_refused(tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(corpus.Refusal, match=message):
        corpus.read_text(tmp_path / "text", limit=100)


def test_whole_documents_are_held_out_and_repeats_are_dropped():
    documents = [bytes([number]) * (100 + number) for number in range(100)]
    train, held_out = corpus.split(documents * 2)
    assert not set(train) & set(held_out) and sorted(train + held_out) == sorted(b"".join(documents))
    assert 0.04 < len(held_out) / len(train) < 0.06
    assert corpus.split([b"a" * 95 + b"b" * 5]) == (b"a" * 95, b"b" * 5)


def test_each_pass_takes_every_row_once():
    batches = training.Batches(torch.arange(12), 4, seed=0)
    first, second = (torch.cat([batches[step] for step in steps]).tolist() for steps in (range(3), range(3, 6)))
    assert sorted(first) == sorted(second) == list(range(12)) and first != second
    assert batches[1].tolist() == first[4:8]
