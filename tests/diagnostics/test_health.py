import base64
import copy
import io
import json
import math
import re
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from torch import nn

import fp8autocast as fp8
from fp8autocast.cli import main
from fp8autocast.diagnostics import ReportError, health
from fp8autocast.diagnostics.pictures import DIVERGING
from fp8autocast.profiler.workloads import SwiGLU
from fp8autocast.scaling.archive import write_archive
from tests.support.language_models import llama, tokens

HOSTILE = "<script>alert(1)</script>\"'><img src=x onerror=y>&amp;\x1b[31m\u202e\nend"


class Branches(nn.Module):
    """Independent layers, so that each meets exactly the values that a test gives it."""

    def __init__(self, *names):
        super().__init__()
        for name in names:
            self.add_module(name, nn.Linear(16, 16))

    def step(self, inputs, gradient=1.0, recipe=None):
        device = next(self.parameters()).device
        pattern = torch.linspace(-1, 1, 256, device=device).view(16, 16)
        with fp8.fp8_autocast(recipe):
            outputs = [getattr(self, name)(pattern * amax) for name, amax in inputs.items()]
        torch.autograd.backward(outputs, [pattern * gradient] * len(outputs))


def trained(device="cpu", recipe=None, **amaxes):
    model = fp8.convert(Branches(*amaxes).to(device))
    for values in zip(*amaxes.values(), strict=True):
        model.step(dict(zip(amaxes, values, strict=True)), recipe=recipe)
    return model


def row(report, layer, tensor="input"):
    (found,) = [one for one in report.rows() if (one["layer"], one["tensor"]) == (layer, tensor)]
    return found


def prose(report):
    return " ".join(str(report).split())


class Page(HTMLParser):
    def __init__(self, report, folder):
        super().__init__()
        self.tags, self.text = [], ""
        report.save_html(folder / "page.html")
        self.source = (folder / "page.html").read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, tag):
        return [attributes for name, attributes in self.tags if name == tag]

    def pixels(self, alt):
        image = pytest.importorskip("PIL.Image")
        (source,) = [one["src"] for one in self.all("img") if one["alt"].startswith(alt)]
        return np.asarray(image.open(io.BytesIO(base64.b64decode(source.split(",")[1]))).convert("RGBA"))


@pytest.mark.parametrize("guard", [True, False])
def test_each_event_is_counted_once_for_its_own_layer(device, guard):
    events = {"calm": [2, 2, 2], "jump": [2, 2, 200], "drop": [2, 2, 1e-5], "nan": [2, math.nan, 2]}
    report = health(trained(device, fp8.DelayedScaling(guard=guard), **events))
    counts = {name: [row(report, name)[key] for key in ("overflows", "underflows", "nonfinite")] for name in events}
    assert counts == {"calm": [0, 0, 0], "jump": [1, 0, 0], "drop": [0, 1, 0], "nan": [0, 0, 1]}
    assert [row(report, name)["amax"] for name in events] == pytest.approx([2, 200, 1e-5, 2])
    assert [row(report, name)["scale"] for name in events] == pytest.approx([224, 2.24, 224, 224])
    assert {one["casts"] for one in report.rows()} == {3}


def test_rows_are_plain_and_in_the_models_order():
    model = trained(b=[1], a=[1])
    model.step({"a": 1}, gradient=50.0)
    rows = health(model).rows()
    assert [(one["layer"], one["tensor"]) for one in rows] == [
        (layer, tensor) for layer in "ba" for tensor in ("input", "weight", "grad_output")
    ]
    assert (rows[5]["amax"], rows[5]["overflows"]) == (50, 1)  # a gradient shows before its update
    assert rows[4]["amax"] == model.a.weight.abs().max().item()
    assert json.loads(json.dumps(rows)) == rows


def test_asking_changes_nothing_and_a_report_does_not_move():
    model = trained(a=[1, 3])
    twin, report = copy.deepcopy(model), health(model)
    before = report.rows()
    for one in (model, twin):
        one.step({"a": 9})
    assert report.rows() == before != health(model).rows() == health(twin).rows()


def test_a_history_of_one_still_has_an_amax(tmp_path):
    report = health(trained(recipe=fp8.DelayedScaling(amax_history_len=1, margin=2), a=[1, 8]))
    assert row(report, "a")["amax"] == pytest.approx(8)
    assert "nan" not in re.sub(r'src="[^"]*"', "", Page(report, tmp_path).source)


def test_low_memory_adds_the_kept_pre_activation():
    model = fp8.convert(SwiGLU(16, 32), low_memory=True)
    with fp8.fp8_autocast():
        model(torch.randn(16, 16)).sum().backward()
    assert [one["layer"] for one in health(model).rows() if one["tensor"] == "output"] == ["w1", "w3"]


def test_every_tensor_of_experts_has_a_row_in_a_heat_map_under_its_whole_name(tmp_path):
    model = fp8.convert(llama("Qwen3Moe", num_experts=2, num_experts_per_tok=2, moe_intermediate_size=16))
    with fp8.fp8_autocast():
        model(input_ids=tokens(), labels=tokens()).loss.backward()
    page, rows = Page(health(model), tmp_path), health(model).rows()
    for tensor in ("input", "weight", "grad_output", "weighted_grad"):
        assert len(page.pixels(f"relative amax of each {tensor} ")) == sum(one["tensor"] == tensor for one in rows)
    assert "…" not in page.text


def test_a_single_large_swing_is_named():
    assert "the input of b, at 300,000x" in prose(health(trained(a=[1, 1, 2000], b=[1, 3e5, 1])))
    assert "its median" not in prose(health(trained(a=[1, 1, 500])))


def test_the_table_is_worst_first_with_advice_for_each_fault():
    steps = range(8)
    model = trained(
        calm=[1] * 8,
        once=[1] * 7 + [9],
        huge=[1e4] * 8,
        growing=[2.0**i for i in steps],
        flushed=[1, 1, 1] + [1e-6] * 5,
        broken=[1] * 7 + [math.inf],
    )
    report = health(model)
    assert [line.split()[0] for line in str(report).splitlines()[3:7]] == ["broken", "growing", "flushed", "once"]
    for words in (
        "model's order is the input of broken",
        "the input of growing, at 87.5%",
        "margin=1",
        "the input of flushed, at 62.5%",
        "shorter amax_history_len",
        "the largest is that of huge",
        "3 more tensors",
    ):
        assert words in prose(report)
    assert "Healthy" not in prose(report) and "more tensors" not in report.text(None)


def test_only_a_model_that_recorded_is_called_healthy(tmp_path):
    assert "Healthy" in prose(health(trained(a=[1, 1])))
    for model in (fp8.convert(Branches("a")), trained(recipe="rowwise", a=[1, 1])):
        report = health(model)
        for text in (prose(report), Page(report, tmp_path).text):
            assert "Nothing has been recorded" in text and "Healthy" not in text


def test_idle_layers_and_bad_gradients_are_named():
    model = fp8.convert(Branches("first", "idle", "last"))
    model.step({"first": 1, "last": 1}, gradient=math.inf)
    assert "1 layer recorded nothing; the first is idle" in prose(health(model))
    assert "nearest to the loss is the grad_output of last" in prose(health(model))


def test_scalars_are_flat_floats_that_add_up():
    report = health(trained(a=[1, 4, 4], b=[1, 4, 16]))
    flat = report.scalars()
    assert (flat["fp8/casts"], flat["fp8/overflows"], flat["fp8/input/amax"]) == (18, 3, 16)
    assert (flat["fp8/repair_rate"], flat["fp8/input/repair_rate"]) == (3 / 18, 3 / 6)
    detailed = report.scalars("train", per_layer=True)
    assert detailed["train/layers/b/input/overflows"] == 2
    assert all(type(value) is float for value in detailed.values())


def test_names_stay_text_and_the_page_loads_nothing(tmp_path):
    report = health(trained(**{HOSTILE: [2.0**i for i in range(7)] + [math.nan]}))
    page = Page(report, tmp_path)
    assert report.rows()[0]["layer"] == HOSTILE
    for text in (report.text(None), page.text):
        assert "<script>alert(1)</script>" in text and "&amp;\\x1b[31m\\u202e\\nend" in text
        assert not re.search("[\x1b\u202e]", text)
    assert not page.all("script") and not page.all("link") and "url(" not in page.source
    assert not [key for _, attributes in page.tags for key in attributes if key.startswith("on") or key == "href"]
    assert [one["src"][:15] for one in page.all("img")] == ["data:image/png;"] * 6


def test_the_heat_map_shows_a_spike_where_it_was(tmp_path):
    model = trained(a=[1] * 6, b=[1, 1, 50, 1, 1, 1], c=[1] * 6)
    fp8.convert(model.add_module("late", nn.Linear(16, 16)) or model)
    page = Page(health(model), tmp_path)
    pixels = page.pixels("relative amax of each input")
    assert pixels.shape[:2] == (4, 6)
    assert np.argwhere((pixels[..., :3] == DIVERGING[-1]).all(-1)).tolist() == [[1, 2]]
    assert pixels[..., 3].min(1).tolist() == pixels[..., 3].max(1).tolist() == [255, 255, 255, 0]
    heights = [float(point.split(",")[1]) for point in page.all("polyline")[0]["points"].split()]
    assert len(heights) == 6 and np.argmin(heights) == 2


def test_a_large_file_gives_a_small_page_that_keeps_single_spikes(tmp_path):
    blank = fp8.Linear(16, 16).fp8_meta

    def meta(slots):
        history = np.random.default_rng(slots).uniform(1, 1.5, (1024, slots)).astype(np.float32)
        return blank["scaling_fwd" if slots == 3 else "scaling_bwd"].to_numpy() | {"amax_history": history}

    contents = {f"layers.{i}": {"scaling_fwd": meta(3), "scaling_bwd": meta(2)} for i in range(300)}
    contents["layers.123"]["scaling_bwd"]["amax_history"][402, 0] = 1e30
    write_archive(contents, tmp_path / "meta.npz")
    report = health(tmp_path / "meta.npz")
    page = Page(report, tmp_path)
    hot = (page.pixels("relative amax of each grad_output")[..., :3] == DIVERGING[-1]).all(-1)
    assert np.argwhere(hot).tolist() == [[123, 100]]
    assert len(page.source) < 600_000
    assert str(report).splitlines()[3].split()[:2] == ["layers.123", "grad_output"]


def test_the_command_gives_what_the_model_gives(tmp_path, capsys):
    model = trained(a=[1, 4, 2], b=[1, 1e-6, math.nan])
    meta, html, rows = (str(tmp_path / name) for name in ("meta.npz", "out.html", "rows.json"))
    fp8.save_meta(model, meta)
    assert main(["report", meta, "--html", html, "--json", rows]) == 0
    report = health(model)
    assert capsys.readouterr().out == f"{report}\n"
    assert (tmp_path / "out.html").read_text(encoding="utf-8") == Page(report, tmp_path).source
    assert json.loads((tmp_path / "rows.json").read_text()) == report.rows()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("absent.npz", "No such file"),
        ("cut.npz", "cut short"),
        ("empty.npz", "holds no layer"),
        ("meta.npz --top -1", "top=-1"),
        ("meta.npz --html ./meta.npz", "named twice"),
        ("meta.npz --html absent/page.html", "Cannot write"),
    ],
)
def test_the_command_refuses_clearly(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    fp8.save_meta(trained(a=[1]), "meta.npz")
    whole = (tmp_path / "meta.npz").read_bytes()
    (tmp_path / "cut.npz").write_bytes(whole[: len(whole) // 2])
    write_archive({}, "empty.npz")
    assert main(["report", *arguments.split()]) == 1
    assert words in capsys.readouterr().err
    assert (tmp_path / "meta.npz").read_bytes() == whole


def test_bad_arguments():
    with pytest.raises(fp8.MetaError, match="convert"):
        health(Branches("a"))
    with pytest.raises(fp8.FP8Error, match="got dict"):
        health({})
    with pytest.raises(ReportError, match="path=None"):
        health(trained(a=[1])).save_html(None)
