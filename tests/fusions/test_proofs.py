"""Fusion loses no operation, side effect or gradient, and looking for it leaves no trace."""

import abc
import copy
import enum
import gc
import random
import sys
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fp8autocast as fp8
from tests.support.zoo import Gated, Mixer, as_if_large, error, gradients, loss_of

SETTINGS = types.SimpleNamespace(factor=1.0)


def tokens(*shape):
    return torch.randn(*shape or (4, 8), 32, generator=torch.Generator().manual_seed(5))


def in_fp8(run, *args, **kwargs):
    with fp8.fp8_autocast():
        return run(*args, **kwargs)


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


both_ways = pytest.mark.parametrize("prepare", [lambda model: model, compiled], ids=["eager", "compiled"])


class Optional(nn.Module):
    """A plain feed-forward block, until any of these is set."""

    halved = False

    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)
        self.config, self.rate = types.SimpleNamespace(scale=1.0), 0.0
        self.register_parameter("gain", None)

    def forward(self, x):
        hidden = self.act(self.up(x))
        for extra in (self.gain, getattr(self, "mask", None)):
            hidden = hidden if extra is None else hidden * extra
        y = F.dropout(self.down(hidden), self.rate)
        factor = self.config.scale * SETTINGS.factor * (0.5 if self.halved else 1)
        return y if factor == 1 else y * factor


CHANGES = {
    "config": lambda model, patch: setattr(model.config, "scale", 0.5),
    "global": lambda model, patch: patch.setattr(SETTINGS, "factor", 0.5),
    "class attribute": lambda model, patch: patch.setattr(Optional, "halved", True),
    "new attribute": lambda model, patch: setattr(model, "mask", torch.arange(64) % 2),
    "new parameter": lambda model, patch: setattr(model, "gain", nn.Parameter(torch.full((64,), -1.0))),
    "new child": lambda model, patch: setattr(model, "act", nn.Tanh()),
    "dropout": lambda model, patch: setattr(model, "rate", 1.0),
    "bias removed": lambda model, patch: setattr(model.down, "bias", None),
}


@both_ways
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_call_takes_effect(prepare, name, monkeypatch):
    model, x = fp8.convert(Optional()), tokens()
    assert fp8.summary(model).fused == {"": "GELU feed-forward of up, down"}
    before = in_fp8(run := prepare(model), x)
    CHANGES[name](model, monkeypatch)
    after, exact = in_fp8(run, x), model(x)
    assert (after - exact).norm() < 0.07 * before.norm() < (before - exact).norm() / 2


@pytest.mark.parametrize("dynamic", [None, True])
def test_one_graph_does_not_serve_norms_that_differ(dynamic):
    torch.compiler.reset()
    for eps in (1e-6, 1.0, 9.0, 100.0):
        model = fp8.convert(nn.Sequential(nn.RMSNorm(32, eps), nn.Linear(32, 32, bias=False)))
        run = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
        assert error(in_fp8(run, tokens()), model(tokens())) < 0.06


def test_children_that_come_and_go():
    model = fp8.convert(nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.Dropout(0.0)))
    for change in (lambda: None, lambda: model.append(nn.Softmax(-1)), lambda: model.pop(3), lambda: model.pop(3)):
        change()
        assert error(in_fp8(model, tokens()), model(tokens())) < 0.07
        assert bool(fp8.summary(model).fused) != isinstance(model[-1], nn.Softmax)


class Block(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.up, self.down, self.formula = nn.Linear(32, 64), nn.Linear(64, 32), formula
        self.gain, self.log = nn.Parameter(torch.ones(64)), []

    def forward(self, x):
        return self.formula(self, x)


def waits_on_data(m, x):
    while (x := x / 2).abs().max() > 0.5:
        pass
    return m.down(F.gelu(m.up(x)))


def never_ends(m, x):
    while True:
        pass


def catches(m, x):
    try:
        return m.down(F.gelu(m.up(x)))
    except RuntimeError:
        return x


UNPROVABLE = {
    "index": lambda m, x: m.down(F.gelu(m.up(x)))[:, -4:],
    "branch": lambda m, x: m.down(F.gelu(m.up(x)) if x.shape[1] > 4 else F.silu(m.up(x))),
    "activation is not": lambda m, x: m.down(F.gelu(m.up(x)) * m.gain),
    "append": lambda m, x: m.down((m.log.append(h := F.gelu(m.up(x))), random.random(), h)[2]),
    "cancel": lambda m, x: m.down(F.gelu(m.up(x) + 1e6 - 1e6)),
    "rand": lambda m, x: (torch.rand(x.shape), m.down(F.gelu(m.up(x))))[1],
    "in place": lambda m, x: (m.down(F.gelu(m.up(x))), x.mul_(2))[0],
    "its forward": waits_on_data,
    "loops for too long": never_ends,
    "try": catches,
}


@pytest.mark.parametrize("reason", UNPROVABLE)
def test_what_cannot_be_proved_is_left_with_its_reason_and_no_trace(reason):
    model, states, tracer = Block(UNPROVABLE[reason]), (random.getstate(), torch.get_rng_state()), sys.gettrace()
    report = fp8.summary(fp8.convert(model))
    if reason in ("index", "branch", "rand", "in place"):  # a transcript keeps these, and fuses what lies between
        assert "feed-forward of up, down" in report.fused[""]
    else:
        assert not report.fused and reason in report.not_fused[""] and reason in str(report) and type(model) is Block
    assert not model.log and random.getstate() == states[0] and torch.equal(torch.get_rng_state(), states[1])
    assert sys.gettrace() is tracer


@pytest.mark.parametrize("changed", ["source", "result"])
def test_a_cast_under_autocast_may_return_the_same_tensor(changed):
    def formula(m, x):
        up = m.up(x)
        source = F.gelu(up).pow(1)  # under autocast, its type depends on the device
        result = source.to(up.dtype)
        if m.log:
            (source if changed == "source" else result).mul_(4)
        return m.down(result if changed == "source" else source.to(up.dtype))

    model = fp8.convert(Block(formula))
    assert fp8.summary(model).fused
    model.log.append("on")
    with torch.autocast("cpu", torch.bfloat16):
        assert error(in_fp8(model, tokens()), model(tokens())) < 0.07


def test_registers_of_subclasses_keep_the_users_class():
    seen = []

    class Registering(abc.ABCMeta):
        def __init__(cls, *args):
            super().__init__(*args)
            seen.append(cls)

    class Base(Gated, metaclass=Registering):
        def __init_subclass__(cls):
            seen.append(cls)

    before, model = list(seen), fp8.convert(Base(32, 64))
    assert fp8.summary(model).fused and seen == before and isinstance(model, Base)


def test_a_fused_model_is_freed_without_the_garbage_collector():
    model = fp8.convert(nn.Sequential(nn.LayerNorm(32), Mixer(32, True), Gated(32, 64)), low_memory=True)
    loss_of(in_fp8(model, tokens())).backward()
    gc.collect()
    alive = [weakref.ref(one) for one in (*model.modules(), *model.parameters())]
    gc.disable()
    try:
        del model
        assert not any(one() is not None for one in alive)
    finally:
        gc.enable()


class Heads(nn.Module):
    def __init__(self, also_together=False):
        super().__init__()
        self.a, self.b, self.also_together = nn.Linear(32, 32), nn.Linear(32, 32), also_together

    def forward(self, x):
        a, b = self.a(x), self.b(x)
        return (a, b, a * b) if self.also_together else (a, b)


@pytest.mark.parametrize("also_together", [False, True])
def test_heads_have_their_own_gradients_and_backward_calls(also_together):
    plain = Heads(also_together)
    model = fp8.convert(copy.deepcopy(plain))
    assert bool(fp8.summary(model).fused) == also_together
    outputs = in_fp8(model, tokens()), plain(tokens())
    for head in (1, 0):
        for output in outputs:
            loss_of(output[head]).backward()
        assert gradients(model).keys() == gradients(plain).keys()
        assert all(error(gradients(model)[name], grad) < 0.1 for name, grad in gradients(plain).items())


def test_a_sibling_that_changes_before_its_call_is_not_computed_early():
    class Momentum(Heads):
        def forward(self, x):
            query = self.a(x)
            self.b.weight.data.neg_()
            return query * self.b(x)

    plain = Momentum()
    model = fp8.convert(copy.deepcopy(plain))
    assert error(in_fp8(model, tokens()), plain(tokens())) < 0.1 and "in place" in fp8.summary(model).not_fused[""]


def test_compiled_code_gives_none_to_a_sibling_outside_the_loss():
    class Target(Heads):
        def forward(self, x):
            return self.a(x) - self.b(x).detach(), self.a(x)

    class Dropping(nn.Sequential):
        def forward(self, x):
            return self[0](x)[0]

    for heads in (Target(), Heads(also_together=True)):
        model = fp8.convert(Dropping(heads))
        loss_of(in_fp8(compiled(model), tokens())).backward()
        assert heads.a.weight.grad is not None and heads.b.weight.grad is None


class Mode(enum.Enum):
    WHOLE, HALF = range(2)


class Moody(Optional):
    def forward(self, x, mode=None):
        batch, _tokens, _width = x.shape
        y = torch.dropout(self.down(F.gelu(input=self.up(x))), p=0.5, train=self.training)
        return y / 2 if mode is Mode.HALF or (batch > 1 and self.halved) else y


@both_ways
def test_arguments_modes_and_changes_behind_a_branch(prepare):
    model = fp8.convert(Moody().eval())
    run = prepare(model)
    assert "feed-forward" in fp8.summary(model).fused[""]
    for model.halved, mode in ((False, None), (False, Mode.HALF), (True, None)):
        assert error(in_fp8(run, tokens(), mode), model(tokens(), mode)) < 0.07


def test_a_patched_function_of_torchs_is_not_taken_for_its_own(monkeypatch):
    def dropout(input, p):
        return input * 0.5

    model = fp8.convert(Optional())
    monkeypatch.setattr(F, "dropout", dropout)
    assert error(in_fp8(model, tokens()), model(tokens())) < 0.07


def test_a_hook_that_is_gone_by_backward_does_not_change_the_recomputation():
    model = fp8.convert(Gated(32, 64))
    with model.w1.register_forward_hook(lambda *_: None):
        y = in_fp8(checkpoint, model, tokens(), use_reentrant=False)
    loss_of(y).backward()
    assert len(gradients(model)) == 3


def test_odd_modules_convert():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.stats = nn.LayerNorm(32), {"calls": 0}
            self.traced = torch.jit.trace(nn.LayerNorm(32), tokens())

        def forward(self, x):
            self.stats["calls"] += 1
            return self.norm(self.traced(x))

    model = fp8.convert(nn.Sequential(Counting(), nn.Linear(32, 32)))
    assert fp8.summary(model).coverage == 1 and model[0].stats == {"calls": 0}


class Binarising(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer, self.clamps = nn.LayerNorm(32), nn.Linear(32, 32), False

    def forward(self, x):
        h = self.norm(x)
        if self.clamps:
            h.data.clamp_(-0.3, 0.3)
        return self.layer(h)


@both_ways
def test_a_norms_output_written_through_data_is_read_in_both_passes(prepare):
    plain = Binarising()
    with as_if_large():
        model = fp8.convert(copy.deepcopy(plain))
    assert fp8.summary(model).fused == {"norm": "LayerNorm + cast"}
    run = prepare(model)
    for plain.clamps in (False, True):
        model.clamps = plain.clamps
        got, exact = in_fp8(run, tokens()), plain(tokens())
        grads = [torch.autograd.grad(y, one.layer.weight, tokens())[0] for y, one in ((got, model), (exact, plain))]
        assert error(got, exact) < 0.06 and error(*grads) < 0.1


@pytest.mark.parametrize("route", ["freeze", "load", "load with the switch"])
def test_fuse_false_holds_through_freezing_and_loading(tmp_path, route):
    pytest.importorskip("safetensors")
    model = Gated(32, 64) if "switch" in route else fp8.convert(Gated(32, 64), fuse=False)
    if route == "freeze":
        fp8.quantize_model_fp8(model)
    else:
        fp8.export(model, tmp_path, "rowwise")
        assert fp8.summary(fp8.load(tmp_path, Gated(32, 64), fuse=True)).fused
        model = fp8.load(tmp_path, Gated(32, 64), **{"fuse": False} if "switch" in route else {})
    report = fp8.summary(model)
    assert report.coverage == 1 and not report.fused and report.not_fused == {"": "fuse=False"}
    with pytest.raises(fp8.ConversionError, match="fuse='no'"):
        fp8.quantize_model_fp8(Gated(32, 64), fuse="no")
