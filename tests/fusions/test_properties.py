"""Generated modules near the fusable forms, against `fuse=False` twins, before and after a random change.

A case is a module's source text. Each twin executes it anew, and so has classes, globals and closures of its own.
"""

import contextlib
import random
import textwrap
from typing import NamedTuple

import pytest
import torch
from torch.autograd.function import BackwardCFunction

import fp8autocast as fp8
from tests.support.zoo import as_if_large, error, gradients

pytestmark = pytest.mark.filterwarnings("ignore:.*emulated")

WIDTH = 32
CASES = 40  # for each form
RECIPE = "rowwise"  # its scales are powers of two, so the twins round alike whichever casts they share
TOLERANCE = 0.1  # a deviation that is lost costs 0.3 or more

SOURCE = """
import types
from unittest import mock
import torch
from torch import nn
from torch.nn import functional as F

GAIN, CALLS, SEEN, PATCHES = 1.0, 0, [], []

def helper(h):
    return h

def rope(q, k, cos, sin):
    turn = lambda x: torch.cat((-x[..., 8:], x[..., :8]), dim=-1)
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + turn(q) * sin, k * cos + turn(k) * sin

def rms(h):
    return F.rms_norm(h, (h.size(-1),))

def modulate(h, shift, scale):
    return h * (1 + scale) + shift

def count():
    global CALLS
    CALLS += 1

def patch(kind):
    stock = kind.forward
    PATCHES.append(mock.patch.object(kind, "forward", lambda *args: -stock(*args)))

def define():
    factor, calls, kept = 1.0, 0, []

    def set_factor(value):
        nonlocal factor
        factor = value

    def tick():
        nonlocal calls
        calls += 1

    class Base(nn.Module):
        class_gain = 1.0

        def __init__(self):
            super().__init__()
            self.gain, self.flag, self.calls, self.last, self.log = 1.0, False, 0, None, []
            self.config, self.options, self.extras = types.SimpleNamespace(gain=1.0), {{"gain": 1.0}}, []

        @property
        def current_gain(self):
            return self.gain

        def post(self, h):
            return h

    class Core(Base):
        def __init__(self):
            super().__init__()
{init}

        def forward(self, x, collector=None):
{forward}

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.core, self.head = Core(), nn.Linear({width}, {width})

        def forward(self, x, collector):
            h = self.core(x, collector)
            {between}
            return self.head(h)

    return Model(), set_factor, lambda: [calls, kept]

model, set_factor, closure_state = define()
core = model.core
"""


class Deviation(NamedTuple):
    """A statement on the tensor `h`. Most do nothing until `trigger` has run."""

    statement: str
    trigger: str = "pass"
    init: str = "pass"


DORMANT = [
    Deviation("h = h * self.gain", "core.gain = -2.0"),
    Deviation("h = h * self.current_gain", "core.gain = -2.0"),
    Deviation("h = h * self.class_gain", "type(core).__mro__[-3].class_gain = -2.0"),
    Deviation("h = h * self.class_gain", "core.class_gain = -2.0"),
    Deviation("h = h * self.config.gain", "core.config.gain = -2.0"),
    Deviation("h = h * self.options['gain']", "core.options['gain'] = -2.0"),
    Deviation("h = h * getattr(self, 'late', 1.0)", "core.late = -2.0"),
    Deviation("h = h * GAIN", "GAIN = -2.0"),
    Deviation("h = h * factor", "set_factor(-2.0)"),
    Deviation("h = helper(h)", "helper = torch.neg"),
    Deviation("h = self.post(h)", "core.post = torch.neg"),
    Deviation("h = self.post(h)", "type(core).post = lambda self, h: -h"),
    Deviation("h = -h if self.flag else h", "core.flag = True"),
    Deviation("h = h if self.training else -h", "model.eval()"),
    Deviation("h = h.detach() if self.flag else h", "core.flag = True"),
    Deviation("h = -h if h.dtype == torch.bfloat16 else h", "model.bfloat16()"),
    Deviation("for extra in self.extras: h = extra(h)", "core.extras.append(torch.neg)"),
    Deviation("if self.flag: self.log.append(h)", "core.flag = True"),
    Deviation("if hasattr(self, 'late'): SEEN.append(h)", "core.late = None"),
]
DORMANT_CHILDREN = [
    Deviation("h = self.slot(h)", "core.slot = nn.Softsign()", "self.slot = nn.Identity()"),
    Deviation("h = self.slot(h)", "core.slot.append(nn.Softsign())", "self.slot = nn.Sequential()"),
    Deviation("h = self.slot(h)", "core.slot.forward = torch.neg", "self.slot = nn.Identity()"),
    Deviation("h = self.slot(h)", "core.slot.register_forward_hook(lambda m, x, y: -y)", "self.slot = nn.Identity()"),
    Deviation("h = self.slot(h)", "core.slot.p = 0.5", "self.slot = nn.Dropout(0.0)"),
    Deviation("h = self.slot(h)", "model.train()", "self.slot = nn.Dropout(0.5).eval()"),
]
ACTIVE = [
    Deviation("h = h * 2"),
    Deviation("h = h + 1"),
    Deviation("h = h.clamp(max=0.1)"),
    Deviation("h = h.flip(0)"),
    Deviation("h = h.detach()"),
    Deviation("h = h.clone(); h.neg_()"),
    Deviation("h = h * 1; h.data.neg_()"),
    Deviation("h = F.dropout(h, 0.5, self.training)", "model.eval()"),
    Deviation("h = -h if x.shape[0] > 2 else h"),
    Deviation("h = -h if x.dim() == 2 else h"),
    Deviation("h = -h if x.abs().max() > 6 else h"),
    Deviation("h = h * self.one", "core.one.data.fill_(-2)", "self.one = nn.Parameter(torch.ones(1))"),
    Deviation("h = h + self.zero", "core.zero.data.fill_(1)", "self.zero = nn.Parameter(torch.zeros(1))"),
    Deviation("h = h * self.mask", "core.mask.fill_(-2)", "self.register_buffer('mask', torch.ones(1))"),
    Deviation("self.steps += 1", init="self.register_buffer('steps', torch.zeros(1))"),
    Deviation("self.calls += 1"),
    Deviation("self.last = h"),
    Deviation("self.options['last'] = h"),
    Deviation("self.log.append(h)"),
    Deviation("SEEN.append(h)"),
    Deviation("count()"),
    Deviation("tick()"),
    Deviation("kept.append(h)"),
    Deviation("if collector is not None: collector.append(h)"),
    Deviation("if h.requires_grad: h.register_hook(torch.neg)"),
    Deviation("with torch.no_grad(): h = h * 1"),
    Deviation("h = -h if x.is_cpu is True else h"),
    Deviation("globals()['CALLS'] += 1"),
]
CHANGES = [
    "model.eval()",
    "model.bfloat16()",
    "{child}.register_forward_hook(lambda m, x, y: -y)",
    "{child}.register_forward_hook(lambda m, x, y: SEEN.append(y))",
    "{child}.register_forward_pre_hook(lambda m, x: (-x[0], *x[1:]))",
    "{child}.register_full_backward_hook(lambda m, dx, dy: count())",
    "{child}.requires_grad_(False)",
    "{child}.weight.data.neg_()",
    "{child}.weight = nn.Parameter(-{child}.weight.detach())",
    "{child}.bias = nn.Parameter(torch.ones(len({child}.weight)))",
    "{child}.forward = lambda *args, inner={child}.forward: -inner(*args)",
    "patch(type({child}))",
    "patch(nn.Linear)",
    "{child} = nn.Sequential({child}, nn.Softsign()) if {child} is not core else core",
]


class Form(NamedTuple):
    init: list[str]
    stages: list[str]  # a deviation may follow any; each leaves a tensor in `h`
    children: list[str]  # those that a change may aim at


def linear(rng, name, inputs=WIDTH, outputs=WIDTH):
    return f"self.{name} = nn.Linear({inputs}, {outputs}, bias={rng.random() < 0.5})"


ACTIVATIONS = [
    "F.silu(h)",
    "h * torch.sigmoid(h)",
    "F.gelu(h)",
    "0.5 * h * (1 + torch.erf(h / 2**0.5))",
    "F.gelu(h, approximate='tanh')",
    "F.silu(h.float()).type_as(h)",
    "h.relu()",
    "self.act(h)",
    "F.relu(h).square()",
    "torch.clamp(h, min=0) ** 2",
    "h * h.relu()",
]


def feed_forward(rng, kinds=("plain", "gated", "packed")):
    activation, hidden, kind = rng.choice(ACTIVATIONS), 2 * WIDTH, rng.choice(kinds)
    init = [linear(rng, "up", outputs=hidden * (2 if kind == "packed" else 1)), linear(rng, "down", hidden)]
    init.append(f"self.act = nn.{rng.choice(['SiLU', 'GELU', 'ReLU'])}()")
    product = rng.choice(["h = h * g", "h = g * h", "h = torch.mul(h, g)"])
    if kind == "plain":
        middle = ["h = self.up(h)", f"h = {activation}"]
    elif kind == "gated":
        init.append(linear(rng, "gate", outputs=hidden))
        middle = ["g, h = self.up(x), self.gate(h)", f"h = {activation}", product]
    else:
        halves = rng.choice(["h.chunk(2, -1)", f"h.split({hidden}, dim=-1)", f"h[..., :{hidden}], h[..., {hidden}:]"])
        middle = ["h = self.up(h)", f"{rng.choice(['g, h', 'h, g'])} = {halves}", f"h = {activation}", product]
    return Form(init, ["h = x", *middle, "h = self.down(h)"], ["core.up", "core.down"])


NORMS = [
    "h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + self.eps)",
    "h / ((h * h).mean(dim=-1, keepdim=True) + self.eps).sqrt()",
    "h * (h.square().sum(-1, keepdim=True) / h.shape[-1] + self.eps) ** -0.5",
    "(h - h.mean(-1, keepdim=True)) / (h.var(-1, unbiased=False, keepdim=True) + self.eps).sqrt()",
    "F.layer_norm(h, h.shape[-1:], eps=self.eps)",
    "F.rms_norm(h, (h.size(-1),), None, self.eps)",
]


def norm(rng):
    scaled = rng.choice(NORMS)
    weighted = rng.choice(["self.weight * h", "h * (1 + self.weight)", "h * self.weight + self.bias"])
    init = [f"self.eps = {rng.choice([1e-6, 2.0])}", f"self.weight = nn.Parameter(torch.rand({WIDTH}) + 0.5)"]
    init += [f"self.bias = nn.Parameter(torch.zeros({WIDTH}))"] if "bias" in weighted else []
    stages = [rng.choice(["h = x", "h = x.float()"]), f"h = ({scaled}).to(x.dtype)", f"h = {weighted}"]
    return Form(init, stages, ["core", "model.head"])


def siblings(rng):
    init = [linear(rng, name) for name in "qkv"]
    mixed = rng.choice(["q * k.sigmoid() + h", "(q @ k.transpose(-1, -2) / 8).softmax(-1) @ h + q", "q + k + h"])
    stages = ["h = x", "q = self.q(x)", f"k = self.k({rng.choice('xxh')})", "h = self.v(h)", f"h = {mixed}"]
    return Form(init, stages, ["core.q", "core.k", "core.v"])


MODES = [
    "torch.no_grad()",
    "torch.enable_grad()",
    "torch.autocast('cpu', enabled=False)",
    "torch.set_grad_enabled(False)",
]


def in_some_mode(rng, statement, share=0.25):
    return f"with {rng.choice(MODES)}: {statement}" if rng.random() < share else statement


def residual(rng):
    init = [linear(rng, name) for name in "ab"] + [f"self.{name} = nn.RMSNorm({WIDTH}, 1e-6)" for name in ("m", "n")]
    statements = ["t = self.a(self.m(h))", "h = h + t", "t = self.b(self.n(h))", "h = h + t"]
    statements.insert(rng.choice([0, 2]), rng.choice(["pass", "t = self.m(h)", "t = self.n(h)"]))
    return Form(init, ["h = x", *[in_some_mode(rng, one) for one in statements]], ["core.a", "core.m", "core.n"])


def rotary(rng):
    init = [linear(rng, name) for name in "qk"] + [f"self.{name} = nn.RMSNorm(16, 1e-6)" for name in ("m", "n")]
    init.append("self.register_buffer('angles', torch.rand(1, 32, 16))")
    statements = [
        "q = self.m(self.q(h).view(1, 32, 2, 16))",
        "q = q.transpose(1, 2)",
        "k = self.n(self.k(h).view(1, 32, 2, 16)).transpose(1, 2)",
        "q, k = rope(q, k, self.angles.cos(), self.angles.sin())",
    ]
    last = "h = (q + k).transpose(1, 2).reshape(x.shape)"
    return Form(init, ["h = x", *[in_some_mode(rng, one) for one in statements], last], ["core.q", "core.m"])


def inline_feed_forward(rng):
    """Within a block, as Whisper has it."""
    init, stages, children = feed_forward(rng, ("plain", "packed"))
    return Form(init, [*stages, "h = x + h"], children)


def function_norm(rng):
    init = [f"self.eps = {rng.choice([1e-6, 2.0])}", f"self.weight = nn.Parameter(torch.rand({WIDTH}) + 0.5)"]
    spelled = rng.choice([*NORMS, "rms(h)", f"F.layer_norm(h, ({WIDTH},), self.weight, eps=self.eps)"])
    weighted = rng.choice(["h = self.weight * h", "pass"])
    return Form([*init, linear(rng, "a")], ["h = x", f"h = {spelled}", weighted, "h = x + self.a(h)"], ["core.a"])


def modulated_norm(rng):
    """With Wan's casts and gate, or without."""
    affine = rng.random() < 0.3
    init = [linear(rng, "a"), f"self.n = nn.LayerNorm({WIDTH}, elementwise_affine={affine})"]
    rows = rng.choice(["x.mean(-2, keepdim=True)", "x.flip(-1)", f"x.reshape(-1, {WIDTH})[0]"])
    tail = rng.choice(["h * (1 + s) + t", "t + (s + 1) * h", "modulate(h, t, s)", "h * s"])
    stages = [
        f"s, t, h = {rows}.cos(), {rows}.sin(), x",
        f"h = self.n(h{'' if affine else rng.choice(['', '.float()'])})",
        f"h = {tail}",
    ]
    last = rng.choice(["h = (x.float() + h * t).type_as(x)", "h = x + t * h"])
    return Form(init, [*stages, "h = self.a(h.type_as(x))", last], ["core.a", *["core.n"] * affine])


def split_projection(rng):
    parts = rng.choice(
        [
            "h.chunk(3, dim=-1)",
            f"torch.split(h, {WIDTH}, -1)",
            f"h[..., :{WIDTH}], h[..., {2 * WIDTH}:], h[..., {WIDTH}:{2 * WIDTH}]",
            "h.unflatten(-1, (3, -1)).unbind(-2)",
            f"h.view(-1, 3, 2, {WIDTH // 2}).permute(1, 2, 0, 3)",
            "h.unflatten(-1, (-1, 3)).unbind(-1)",  # these two take other columns
            f"h[..., :{WIDTH}], h[..., 16:{WIDTH + 16}], h[..., {2 * WIDTH}:]",
        ]
    )
    stages = ["h = x", "h = self.qkv(h)", f"q, k, h = {parts}", "h = (q * k.sigmoid() + h).reshape(x.shape)"]
    return Form([linear(rng, "qkv", outputs=3 * WIDTH)], stages, ["core.qkv"])


def concatenation(rng):
    init = [linear(rng, "up", outputs=2 * WIDTH), linear(rng, "down", 3 * WIDTH), "self.act = nn.GELU('tanh')"]
    joined = rng.choice(["torch.cat([a, h], dim=-1)", "torch.cat((a, h), x.dim() - 1)", "torch.cat([h, a], -1)"])
    stages = ["h = self.up(x)", f"h = {rng.choice(ACTIVATIONS)}", "a = x.sin()", f"h = {joined}", "h = self.down(h)"]
    return Form(init, stages, ["core.up", "core.down"])


FORMS = [feed_forward, norm, siblings]
INLINE_FORMS = [inline_feed_forward, function_norm, modulated_norm, split_projection, concatenation]


class Case(NamedTuple):
    source: str
    change: str
    large: bool  # backward casts again from a norm's input

    def __str__(self):
        return f"{self.source[self.source.index('    class Core') :]}\nchange: {self.change}\nlarge: {self.large}"


def make_case(form, deviation, position, change, between="pass", large=False):
    stages = list(form.stages)
    stages.insert(position, deviation.statement)
    init, forward = (
        textwrap.indent("\n".join(lines), " " * 12) for lines in ([*form.init, deviation.init], [*stages, "return h"])
    )
    return Case(SOURCE.format(init=init, forward=forward, between=between, width=WIDTH), change, large)


def random_case(rng, make_form):
    form = make_form(rng)
    deviation = rng.choice(rng.choice([DORMANT + DORMANT_CHILDREN, ACTIVE, [Deviation("pass")]]))
    change = rng.choice(CHANGES).format(child=rng.choice(form.children))
    if deviation.trigger != "pass" and rng.random() < 0.8:
        change = deviation.trigger
    # What the parent does to a norm's output before a layer gets it.
    between = rng.choice(["pass"] * 3 + ["h = -h", "h.data.neg_()", "SEEN.append(h)"]) if make_form is norm else "pass"
    return make_case(form, deviation, rng.randint(1, len(form.stages)), change, between, large=rng.random() < 0.5)


class Twin:
    def __init__(self, case, fuse):
        self.names = {"__name__": "generated"}
        self.collects = "collector.append" in case.source  # a call that is given a list is never fused
        torch.manual_seed(0)
        exec(case.source, self.names)
        self.model = self.call = self.names["model"]
        before = repr(self.side_effects()), torch.get_rng_state()
        with as_if_large(case.large):
            fp8.summary(fp8.convert(self.model, fuse=fuse, filter_fn=lambda module, name: True))
        assert repr(self.side_effects()) == before[0] and torch.equal(torch.get_rng_state(), before[1]), str(case)

    def side_effects(self):
        core, names = self.names["core"], self.names
        on_self = [core.calls, core.last, core.log, list(core.options.values()), list(core.buffers())]
        return [on_self, names["CALLS"], names["SEEN"], names["closure_state"]()]

    def step(self, x, collect):
        """All that a forward and a backward call can be seen to do."""
        self.model.zero_grad()
        x = x.to(next(self.model.parameters()).dtype, copy=True).requires_grad_()
        collector = [] if collect and self.collects else None
        torch.manual_seed(1)
        with contextlib.ExitStack() as patches, fp8.fp8_autocast(RECIPE):
            for patch in self.names["PATCHES"]:
                patches.enter_context(patch)
            y = self.call(x, collector)
        self.functions, self.tensors = count_autograd_functions(y)
        if y.requires_grad:
            y.backward(y.detach() + torch.randn_like(y) * y.detach().std())
        return {
            "output": y,
            "input's gradient": x.grad,
            "gradients": gradients(self.model),
            "side effects": [self.side_effects(), collector, torch.rand(()).item()],
        }


def count_autograd_functions(y):
    """And their inputs and outputs. Fusing a norm adds a function, and most other fusions merge several."""
    seen, waiting = set(), [y.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    ours = [node for node in seen if isinstance(node, BackwardCFunction)]
    return len(ours), sum(len(node._input_metadata) + len(node.next_functions) for node in ours)


def assert_alike(got, expected, where):
    assert type(got) is type(expected), where
    if isinstance(expected, dict):
        assert got.keys() == expected.keys(), where
        for name in expected:
            assert_alike(got[name], expected[name], f"{name} of {where}")
    elif isinstance(expected, list):
        assert len(got) == len(expected), where
        for pair in zip(got, expected, strict=True):
            assert_alike(*pair, where)
    elif isinstance(expected, torch.Tensor):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), where
        assert got.requires_grad == expected.requires_grad, where
        # Some gradients, such as that of a key's bias, are zero but for rounding.
        assert error(got, expected) < TOLERANCE or (got - expected).abs().max() < 1e-3, where
    else:
        assert got == expected, where


def compare(case, fused, plain, inputs):
    """Yields after each comparison. The change comes after the first."""
    for index, (x, collect) in enumerate(inputs):
        if index == 1:
            for twin in (fused, plain):
                exec(case.change, twin.names)
        assert_alike(fused.step(x, collect), plain.step(x, collect), f"call {index} of\n{case}")
        yield


def random_input(rng):
    shape = rng.choice([(2, 16), (4, 8), (32,)])
    x = torch.randn(*shape, WIDTH, generator=torch.Generator().manual_seed(rng.randrange(1000)))
    return x * rng.choice([1, 3]), rng.random() < 0.5


@pytest.mark.parametrize("make_form", [*FORMS, residual, rotary, *INLINE_FORMS])
def test_fusing_changes_nothing_but_rounding(make_form, monkeypatch):
    monkeypatch.setattr("fp8autocast.fusions.inline_steps.FEW_TOKENS", 0)
    ran_fused = []
    for seed in range(CASES if make_form in (*FORMS, residual) else CASES // 2):  # the others' proofs take longer
        rng = random.Random(seed)
        case, inputs = random_case(rng, make_form), [random_input(rng)] * 2 + [random_input(rng)]
        fused, plain = Twin(case, fuse=True), Twin(case, fuse=False)
        ran_fused.append([fused.tensors != plain.tensors for _ in compare(case, fused, plain, inputs)])
    before, after, _ = torch.tensor(ran_fused).float().mean(0).tolist()
    assert before > (0.25 if make_form in INLINE_FORMS else 0.4) and after > 0.1


@pytest.mark.parametrize("make_form", [*FORMS, inline_feed_forward])
def test_compiled_code_follows_a_change(make_form):
    rng = random.Random(make_form.__name__)
    deviation = rng.choice([one for one in DORMANT if one.statement.startswith("h = h *")])
    form = make_form(rng)
    case = make_case(form, deviation, len(form.stages) - 1, deviation.trigger)
    fused, plain, functions = Twin(case, fuse=True), Twin(case, fuse=False), []

    def backend(graph, inputs):
        functions.append(sum("autograd_function_apply" in str(node.target) for node in graph.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    fused.call = torch.compile(fused.model, backend=backend, fullgraph=True)
    unfused = [plain.functions for _ in compare(case, fused, plain, [random_input(rng)] * 2)]
    assert functions[0] != unfused[0], f"nothing was fused in\n{case}"
