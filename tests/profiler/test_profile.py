import json
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fp8autocast as fp8
from fp8autocast.cli import main
from fp8autocast.diagnostics import health
from fp8autocast.kernels.enums import Stat, Status
from fp8autocast.profiler import ProfileError, profile, timing
from fp8autocast.profiler.contenders import OURS, TORCHAO, Contender
from fp8autocast.profiler.steps import Case
from fp8autocast.profiler.workloads import FEED_FORWARD, LINEAR, LLAMA, WORKLOADS, Workload
from tests.support.experts import experts, routed
from tests.support.language_models import llama, tokens

QUICK = {"rounds": 1, "seconds": 0}
TOKENS, WIDTH, HIDDEN = 48, 32, 64
SIZES = f"--tokens {TOKENS} --width {WIDTH} --hidden {HIDDEN} --rounds 1 --seconds 0"
CPU = torch.device("cpu")
SMALL_LLAMA = Workload(LLAMA, 2, 16, WIDTH, HIDDEN, heads=2, kv_heads=1, layers=2)


@pytest.fixture
def eager_peers(monkeypatch):
    """Compiling torchao for the CPU would take most of a minute."""
    monkeypatch.setattr("fp8autocast.profiler.contenders._compiled", lambda model: model)


def build(kind=FEED_FORWARD, device=CPU):
    return Workload(kind, 1, TOKENS, WIDTH, HIDDEN).build(device)


def total(row, key):
    return sum(kernel[key] for kernel in row["kernels"])


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise", "rowwise"])
@pytest.mark.parametrize("kind", [LINEAR, FEED_FORWARD])
def test_both_sides_do_the_arithmetic_that_torch_counts(device, kind, recipe):
    model, x = build(kind, device)
    results = profile(model, x, recipe=recipe, **QUICK).results
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    for row in results.values():
        assert total(row, "flops") == counter.get_total_flops()
        assert sum(row["categories_ms"].values()) == pytest.approx(total(row, "us") / 1e3)
        assert row["ms"] > 0 and row["peak_mb"] >= row["kept_mb"] > 0
    assert results["bf16"]["categories_ms"]["fp8_overhead"] == 0 < results["fp8"]["categories_ms"]["fp8_overhead"]


def test_a_linear_layer_reads_three_matrices_once_and_writes_each_twice(device):
    row = profile(*build(LINEAR, device), side="fp8", **QUICK).results["fp8"]
    assert total(row, "bytes") == (2 + 1 + 1) * (TOKENS * WIDTH + WIDTH * HIDDEN + TOKENS * HIDDEN)


def test_memory_is_that_of_the_output_and_the_gradients(device):
    row = profile(*build(LINEAR, device), side="bf16", **QUICK).results["bf16"]
    assert row["kept_mb"] * 2**20 == 2 * TOKENS * HIDDEN
    assert row["peak_mb"] * 2**20 >= 2 * (TOKENS * HIDDEN + TOKENS * WIDTH + WIDTH * HIDDEN)


@pytest.mark.parametrize(("mode", "bytes_each"), [("cast", 3), ("cast_both", 4), ("cast_mx", 3)])
def test_cast_modes(device, mode, bytes_each):
    results = profile(*build(LINEAR, device), mode=mode, **QUICK).results
    assert total(results["fp8"], "bytes") == bytes_each * TOKENS * WIDTH
    assert total(results["bf16"], "bytes") == 4 * TOKENS * WIDTH
    assert total(results["fp8"], "flops") == 0
    assert any("line" in kernel["name"] for kernel in results["fp8"]["kernels"]) == (mode == "cast_mx")


def test_forward_and_cast_modes_time_a_scale_that_is_set():
    model, x = build(LINEAR)
    step = Contender(OURS, "delayed").warmed_up(Case(model, (x,), mode="forward"))
    right = 448 / x.abs().max().item()
    assert health(step.model).rows()[0]["scale"] == pytest.approx(right)
    cast = Contender(OURS, "delayed").warmed_up(Case(model, (x,), mode="cast")).run()
    assert cast.matrix.scale[Stat.STATUS] == Status.CLEAN
    for row in profile(model, x, mode="forward", **QUICK).results.values():
        assert total(row, "flops") == 2 * TOKENS * WIDTH * HIDDEN


def test_checkpointing_a_llama_keeps_less_and_computes_more():
    pytest.importorskip("transformers")
    model, x = SMALL_LLAMA.build(CPU)
    plain, recomputed = (profile(model, x, side="fp8", checkpoint=on, **QUICK).results["fp8"] for on in (False, True))
    assert recomputed["kept_mb"] < plain["kept_mb"] / 2
    assert total(recomputed, "flops") > 1.2 * total(plain, "flops")


def test_the_llama_for_capture_computes_the_same():
    pytest.importorskip("transformers")
    model, x = SMALL_LLAMA.build(CPU)
    expected = model(x)
    model.for_capture = True
    assert torch.equal(model(x), expected)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(10, 16), nn.BatchNorm1d(16)
        self.used, self.skipped = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, ids, *, weights):
        hidden = self.used(nn.functional.dropout(self.norm(self.embed(ids))))
        return SimpleNamespace(loss=(self.skipped(hidden) * weights["by"]).sum())


def test_any_module_is_profiled_and_left_as_it_was(eager_peers):
    model, ids, by = Awkward(), torch.arange(16) % 10, torch.ones(16, requires_grad=True)
    model.used.weight.grad = torch.ones(32, 16)
    before, random = {name: one.clone() for name, one in model.state_dict().items()}, torch.get_rng_state()
    options = {"kwargs": {"weights": {"by": by}}, "convert_options": {"skip": "skipped"}}
    results = profile(model, ids, **options, peers=True, **QUICK).results
    assert total(results["fp8"], "flops") == total(results["bf16"], "flops") == 2 * total(results["floor"], "flops")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert type(model.used) is nn.Linear and model.used.weight.grad.eq(1).all()
    assert by.grad is None and model.skipped.weight.grad is None and torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_experts_are_profiled_and_count_in_the_floor(family, eager_peers):
    module, (x, choices, weights) = experts(family, hidden=256), routed()
    results = profile(module, x.requires_grad_(), choices, weights, peers=True, **QUICK).results
    assert results["fp8"]["categories_ms"]["fp8_overhead"] > 0
    shapes = {kernel["work"] for kernel in results["floor"]["kernels"] if kernel["flops"]}
    assert {"192 x 128 x 512", "192 x 256 x 128"} <= shapes
    assert total(results["floor"], "flops") == total(results["bf16"], "flops") == 6 * 192 * 3 * 128 * 256


def test_the_floor_of_a_grouped_linear_has_its_rows(eager_peers):
    x, offsets = torch.randn(48, 32, requires_grad=True), torch.tensor([16, 48], dtype=torch.int32)
    results = profile(fp8.GroupedLinear(2, 32, 64), x, offsets, peers=True, **QUICK).results
    assert total(results["floor"], "flops") == 6 * 48 * 32 * 64


def test_experts_can_be_skipped_in_a_profile(eager_peers):
    options = {"convert_options": {"skip": ["experts"]}, "side": "fp8"}
    model = llama("Qwen3Moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    names = {kernel["name"] for kernel in profile(model, tokens(), **options, **QUICK).results["fp8"]["kernels"]}
    assert "fp8autocast::cast_tensor" in names and "fp8autocast::route" not in names


def test_a_converted_module_keeps_its_scaling_state():
    model, x = build()
    before = health(fp8.convert(model)).rows()
    with torch.no_grad():
        results = profile(model, x, **QUICK).results
    assert results["bf16"]["categories_ms"]["fp8_overhead"] == 0 < results["fp8"]["categories_ms"]["fp8_overhead"]
    assert health(model).rows() == before
    with pytest.raises(ProfileError, match="already converted"):
        profile(model, x, peers=True)


def test_peers_do_the_same_gemms_and_one_failure_sinks_no_other(eager_peers, monkeypatch):
    pytest.importorskip("torchao")
    results = profile(*build(), peers=True, **QUICK).results
    assert len({total(results[name], "flops") for name in ("bf16", "fp8", "torchao", "floor")}) == 1
    model, x = build()
    theirs = Contender(TORCHAO, "tensorwise").warmed_up(Case(model, (x,), convert_options={"skip": "w2"})).model
    assert [type(one).__name__ for one in theirs.feed_forward.children()] == ["Float8Linear", "Float8Linear", "Linear"]
    monkeypatch.setattr("fp8autocast.profiler.peers.with_torchao", lambda *_: 1 / 0)
    report = profile(*build(), peers=True, **QUICK)
    assert "torchao did not run: ZeroDivisionError" in str(report) and "te_swap did not run" in str(report)
    assert report.results["floor"]["ms"] > 0


def test_contenders_take_turns_and_the_median_counts():
    calls, times = [], {"fast": iter([9, 1, 1, 1.0, 50.0, 2.0]), "slow": iter([900, 500, 500, 400, 600])}
    timers = {name: lambda count, name=name: calls.append((name, count)) or next(times[name]) for name in times}
    results = timing.race(timers, rounds=3, seconds=0.1)
    assert calls[-6:] == [("fast", 100), ("slow", 1)] * 3
    assert results == {"fast": {"ms": 2, "spread": 49}, "slow": {"ms": 500, "spread": 0.5}}


def test_the_command_writes_json_traces_and_snapshots(device, tmp_path, monkeypatch, capsys):
    from torch.cuda import _memory_viz

    monkeypatch.chdir(tmp_path)
    files = "--json out/all.json --traces out --snapshots out"
    assert main(f"profile norm_ffn_norm {SIZES} --device {device} --low-memory {files}".split()) == 0
    printed, saved = capsys.readouterr().out, json.loads((tmp_path / "out/all.json").read_text())
    assert all(words in printed for words in ("GB/s", "TFLOP/s", "FP8 overhead", "peak MiB", "low_memory=True"))
    assert f"{saved['results']['bf16']['ms'] / saved['results']['fp8']['ms']:.2f}x" in printed
    for side in ("bf16", "fp8"):
        events = json.loads((tmp_path / f"out/{side}.trace.json").read_text())["traceEvents"]
        assert any(event["name"].startswith("fp8autocast::") for event in events) == (side == "fp8")
        snapshot = pickle.loads((tmp_path / f"out/{side}.snapshot.pickle").read_bytes())
        assert "del " in _memory_viz.trace(snapshot)


def test_compiled_traces_carry_inductors_source(device, tmp_path):
    model, x = build(FEED_FORWARD if device.type == "cuda" else LINEAR, device)
    row = profile(model, x, side="fp8", compile=True, traces=tmp_path, kernel_source=True, **QUICK).results["fp8"]
    assert total(row, "flops") == 6 * TOKENS * sum(one.numel() for one in model.parameters() if one.dim() == 2)
    events = json.loads((tmp_path / "fp8.trace.json").read_text())["traceEvents"]
    sources = {event["cat"]: event["args"]["source"] for event in events if "source" in event.get("args", {})}
    assert "torch.ops.fp8autocast." in sources["python_function"]
    assert device.type == "cpu" or "triton.jit" in sources["kernel"]


@pytest.mark.gpu
def test_a_graphed_step_really_runs_and_leaves_nothing_pinned():
    device = torch.device("cuda", 0)
    model, x = build(device=device)
    assert profile(model, x, cuda_graph=True, **QUICK).results["fp8"]["ms"] > 0
    assert not fp8.FP8State.is_cudagraph_enabled()
    contender = Contender(OURS, "delayed", graph=True)
    step = contender.finished(contender.warmed_up(Case(model, (x,))), device)
    before = health(step.inner.model).scalars()["fp8/casts"]
    step()
    assert health(step.inner.model).scalars()["fp8/casts"] == before + 9


@pytest.mark.parametrize("name", [*WORKLOADS, "7x50x33"])
def test_every_workload_runs_from_the_command(name, capsys):
    if name.startswith("llama"):
        pytest.importorskip("transformers")
    sizes = "--shrink 256" * (name in WORKLOADS) + " --layers 1 --batch 1" * name.startswith("llama")
    assert main(f"profile {name} {sizes} --device cpu --side fp8 --top 99 --rounds 1 --seconds 0".split()) == 0
    assert "TFLOP/s" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("linaer", "norm_ffn_norm"),
        ("0x16x16", "tokens=0"),
        ("9999999x9999999x9999999", "GiB"),
        ("linear --heads 2", "only the Llama"),
        ("llama_1b_x8 --width 100", "twice the 32 heads"),
        ("llama_1b_x8 --kv-heads 5", "divisor"),
        ("linear --shrink 0", "shrink=0"),
        ("linear --cuda-graph", "GPU"),
        ("linear --device tpu", "device='tpu'"),
        ("linear --seconds nan", "seconds=nan"),
        ("linear --rounds 0", "rounds=0"),
        ("linear --kernel-source", "needs traces"),
        ("linear --mode cast --compile", "no effect"),
        ("linear --mode cast --peers", "only our cast"),
        ("linear --mode forward --checkpoint", "no effect"),
        ("linear --json .", "not a folder"),
        ("linear --traces taken/traces", "Cannot create"),
    ],
)
def test_the_command_refuses_clearly(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").touch()
    assert main(["profile", "--device", "cpu", *arguments.split()]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("module", "options", "words"),
    [
        (torch.relu, {}, "torch.nn.Module"),
        (nn.ReLU(), {}, "no layer"),
        (nn.LazyLinear(16), {}, "run it once"),
        (nn.Linear(16, 16, device="meta"), {}, "meta"),
        (nn.Linear(16, 16).requires_grad_(False), {}, "needs a gradient"),
        (nn.Linear(16, 16), {"mode": "backward"}, "cast_both"),
        (nn.Linear(16, 16), {"compile": "yes"}, "True or False"),
        (nn.Linear(16, 16), {"convert_options": {"lowmemory": True}}, "low_memory"),
    ],
)
def test_the_call_refuses_clearly(module, options, words):
    with pytest.raises(ProfileError, match=words):
        profile(module, torch.randn(16, 16), **options)


def test_a_surrounding_block_would_put_the_bf16_side_in_fp8():
    with fp8.fp8_autocast(enabled=False), pytest.raises(ProfileError, match="outside"):
        profile(*build())
