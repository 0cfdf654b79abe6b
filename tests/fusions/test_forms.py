import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fp8autocast as fp8
from tests.support.zoo import (
    RECIPES,
    WIDTH,
    Gated,
    Layer,
    Net,
    assert_same,
    batches,
    error,
    gradients,
    net,
    saved_bytes,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*emulated")


def results(model, x, recipe=None):
    model.zero_grad()
    x = x.clone().requires_grad_(x.is_floating_point())
    with fp8.fp8_autocast(recipe, enabled=recipe is not None):
        y = model(x)
    y = getattr(y, "last_hidden_state", y)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(3)).to(y))
    return {"y": y.detach(), **({"dx": x.grad} if x.requires_grad else {}), **gradients(model)}


def assert_fusing_is_harmless(model, x, recipe="delayed", slack=1.3, **options):
    """Against float64, nothing is much further off fused than unfused. Returns what was fused."""
    exact = results(copy.deepcopy(model).double(), x.double() if x.is_floating_point() else x)
    unfused = results(fp8.convert(copy.deepcopy(model), fuse=False), x, recipe)
    keys, outside = list(model.state_dict()), results(copy.deepcopy(model), x)["y"]
    fused = results(fp8.convert(model, **options), x, recipe)
    assert fused.keys() == exact.keys() and list(model.state_dict()) == keys
    for name, value in exact.items():
        if value.norm() > 1e-6:  # a key's bias has no gradient
            assert error(fused[name], value) < min(slack * error(unfused[name], value) + 0.01, 0.3), name
    assert torch.equal(getattr(y := model(x), "last_hidden_state", y), outside)
    return fp8.summary(model).fused


def shaken(model):
    """Norm weights away from their neutral start, where look-alikes agree."""
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data.add_(torch.randn_like(weight) * 0.3)
    return model


def tokens(device, dtype=torch.float32):
    return torch.randn(3, 17, WIDTH, device=device, dtype=dtype)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype, bias", [(torch.float32, True), (torch.bfloat16, False), (torch.bfloat16, True)])
def test_under_every_recipe(device, recipe, dtype, bias):
    fused = assert_fusing_is_harmless(shaken(Layer(bias=bias)).to(device, dtype), tokens(device, dtype), recipe)
    assert fused == {
        "": "residual additions in first, second",
        "first": "RMSNorm + cast",
        "second": "LayerNorm + cast",
        "mixer": "one cast for a, b, c",
        "ffn": "SwiGLU feed-forward of w1, w3, w2",
    }


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise"])
def test_low_memory(device, recipe):
    fused = assert_fusing_is_harmless(shaken(Layer(bias=True)).to(device), tokens(device), recipe, low_memory=True)
    assert fused["ffn"].endswith("low memory")


@pytest.mark.parametrize("recipe", RECIPES)
def test_casting_again_in_backward_changes_no_number(device, recipe):
    models = net(device, layers=1), net(device, layers=1, large=True)
    assert torch.equal(*(train(model, batches(device, 3), recipe) for model in models))
    assert_same(*models)


def test_each_activation_is_kept_once(device):
    x = torch.randn(1024, WIDTH, device=device, dtype=torch.bfloat16, requires_grad=True)

    def bytes_per_value(**options):
        model = nn.Sequential(nn.RMSNorm(WIDTH, eps=1e-6), Gated(WIDTH, 4 * WIDTH)).to(device, torch.bfloat16)
        fp8.convert(model, **options)
        with fp8.fp8_autocast():
            return saved_bytes(lambda: model(x), [x, *model.parameters()]) / x.numel()

    # bf16 pre-activations, the FP8 input and the FP8 weights; then only FP8 pre-activations.
    assert bytes_per_value() == pytest.approx(16 + 1 + 1.5, abs=0.1)
    assert bytes_per_value(low_memory=True) == pytest.approx(8, abs=0.1)


FAMILIES = {"Llama": 5, "Mistral": 5, "Qwen2": 5, "Qwen3": 7, "Gemma": 5, "Gemma2": 7, "Olmo2": 6, "Phi3": 5}


@pytest.mark.parametrize("family", FAMILIES)
def test_hugging_face_families(device, family):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(
        vocab_size=32, hidden_size=WIDTH, intermediate_size=192, num_attention_heads=4, num_key_value_heads=2,
        head_dim=32, num_hidden_layers=1, pad_token_id=0, bos_token_id=1, eos_token_id=2, use_cache=False,
    )  # fmt: skip
    model = shaken(transformers.AutoModel.from_config(config)).to(device)
    fused = assert_fusing_is_harmless(model, torch.randint(1, 32, (4, 24), device=device), slack=1.5)
    assert len(fused) == FAMILIES[family] + 1 and "GLU feed-forward" in fused["layers.0.mlp"]
    assert "RoPE" in fused["layers.0.self_attn"]
    if family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma"):
        assert fused["layers.0.self_attn"].startswith("one cast for q_proj, k_proj, v_proj")
        assert fused["layers.0.input_layernorm"] == fused["layers.0.post_attention_layernorm"] == "RMSNorm + cast"


class Custom(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.p, self.q, self.r = nn.Linear(WIDTH, 64), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)
        self.formula, self.factor = formula, 1.0

    def forward(self, x):
        return self.formula(self, x)


FEED_FORWARDS = {
    "spelled out": (lambda m, x: m.r(m.p(x) * (lambda g: g * g.sigmoid())(m.q(x))), "SwiGLU feed-forward of q, p, r"),
    "geglu": (lambda m, x: m.r(F.gelu(m.p(x)) * m.q(x)), "GeGLU feed-forward of p, q, r"),
    "tanh": (lambda m, x: m.r(F.gelu(m.p(x), approximate="tanh") * m.q(x)), "tanh GeGLU feed-forward of p, q, r"),
    "reads a type": (lambda m, x: m.r(F.gelu(m.p(x)).to(m.r.weight.dtype) * m.q(x)), "GeGLU feed-forward of p, q, r"),
    "relu": (lambda m, x: m.r(F.relu(m.p(x)) * m.q(x)), "ReGLU feed-forward of p, q, r"),
    "clamped": (lambda m, x: m.r(F.silu(m.p(x)) * m.q(x).clamp(-1e4, 1e4)), None),
    "detached": (lambda m, x: m.r(F.silu(m.p(x)) * (lambda u: u / 2 + u.detach() / 2)(m.q(x))), None),
    "residual": (lambda m, x: x + m.r(F.silu(m.p(x)) * m.q(x)), None),
    "scaled": (lambda m, x: m.r(F.silu(m.p(x)) * m.q(x)) * 1.01, None),
    "other input": (lambda m, x: m.r(F.silu(m.p(x)) * m.q(x.flip(1))), None),
    "only in training": (lambda m, x: m.r(F.silu(m.p(x)) * m.q(x)) * (1 if m.training else 2), None),
}


@pytest.mark.parametrize("name", FEED_FORWARDS)
def test_feed_forwards_are_known_by_what_they_compute(device, name):
    formula, expected = FEED_FORWARDS[name]
    found = assert_fusing_is_harmless(Custom(formula).to(device), tokens(device)).get("", "")
    assert found == expected if expected else "feed-forward" not in found


def swiglu(m, x):
    return m.r(F.silu(m.p(x)) * m.q(x))


def keeping_hidden(m, x):
    m.hidden = F.silu(m.p(x)) * m.q(x)
    return m.r(m.hidden)


MORE_THAN_ARITHMETIC = {
    "opts out of FP8": fp8.fp8_autocast(enabled=False)(swiglu),
    "opts out of autocast": torch.autocast("cpu", enabled=False)(swiglu),
    "checkpoints itself": lambda m, x: checkpoint(swiglu, m, x, use_reentrant=False),
    "widens its input": lambda m, x: swiglu(m, x.float()).to(x.dtype),
    "widens its output": lambda m, x: swiglu(m, x).float(),
    "keeps a value": keeping_hidden,
}


@pytest.mark.parametrize("name", MORE_THAN_ARITHMETIC)
def test_a_forward_that_does_more_than_arithmetic_still_runs(name):
    model = fp8.convert(Custom(lambda m, x: MORE_THAN_ARITHMETIC[name](m, x)).bfloat16())
    assert "feed-forward" not in str(fp8.summary(model).fused)


def test_sequential_with_dropout(device):
    model = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH), nn.Dropout(0.5)).to(device).eval()
    assert assert_fusing_is_harmless(model, tokens(device)) == {"": "GELU feed-forward of 0, 2"}
    assert (results(model.train(), tokens(device), "delayed")["y"] == 0).float().mean().item() == pytest.approx(
        0.5, abs=0.05
    )


class Scaler(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.g, self.formula, self.tiny = nn.Parameter(torch.randn(WIDTH)), formula, 0.05

    def forward(self, x):
        return self.formula(self, x)


NORMS = {
    "rms": (lambda m, x: x / (x.square().mean(-1, keepdim=True) + m.tiny).sqrt() * m.g, "RMSNorm + cast"),
    "one plus": (lambda m, x: F.rms_norm(x, (WIDTH,), 1 + m.g, m.tiny), "RMSNorm + cast"),
    "layer": (lambda m, x: F.layer_norm(x, (WIDTH,), m.g, None, m.tiny), "LayerNorm + cast"),
    "eps outside": (lambda m, x: x / (x.square().mean(-1, keepdim=True).sqrt() + m.tiny) * m.g, None),
    "unbiased": (lambda m, x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + m.tiny).sqrt() * m.g, None),
    "whole tensor": (lambda m, x: x / (x.square().mean() + m.tiny).sqrt() * m.g, None),
    "no norm": (lambda m, x: x * m.g, None),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_are_known_by_what_they_compute(device, name):
    formula, expected = NORMS[name]
    model = nn.Sequential(Scaler(formula), nn.Linear(WIDTH, 64)).to(device)
    assert assert_fusing_is_harmless(model, tokens(device) * 0.3).get("0") == expected


def double(_module, _args, output):
    return output * 2


CHANGES = {
    "hook on gate": lambda m: m.ffn.w1.register_forward_hook(double),
    "hook on a sibling": lambda m: m.mixer.c.register_forward_hook(double),
    "hook on norm": lambda m: m.second.register_forward_hook(lambda _, __, y: y.mul_(2)),
    "pre-hook on down": lambda m: m.ffn.w2.register_forward_pre_hook(lambda _, args: -args[0]),
    "pre-hook on a sibling": lambda m: m.mixer.c.register_forward_pre_hook(lambda _, args: -args[0]),
    "pre-hook on the block": lambda m: m.ffn.register_forward_pre_hook(lambda _, args: args[0].neg_()),
    "new activation": lambda m: setattr(m.ffn, "act", torch.tanh),
    "new eps": lambda m: setattr(m.first, "eps", 3.0),
    "wrapped child": lambda m: setattr(m.ffn, "w3", nn.Sequential(m.ffn.w3, nn.Tanh())),
    "swapped children": lambda m: m.ffn._modules.update(w1=m.ffn.w3, w3=m.ffn.w1),
    "frozen gate": lambda m: m.ffn.w1.requires_grad_(False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_after_conversion_take_effect(device, name):
    plain, x = shaken(Layer()).to(device), tokens(device)
    model = fp8.convert(copy.deepcopy(plain))
    for one in (plain, model):
        CHANGES[name](one)
    exact, got = results(plain, x), results(model, x, "delayed")
    assert got.keys() == exact.keys()
    assert error(got["y"] - x, exact["y"] - x) < 0.1
    assert all(error(got[key], exact[key]) < 0.15 for key in exact)


@pytest.mark.parametrize("trained", ["w2.weight", "w2.bias", "w1.bias", "w3.weight"])
def test_one_trained_parameter(device, trained):
    plain, x, grad = Gated(WIDTH, 64, bias=True).to(device).requires_grad_(False), tokens(device), tokens(device)
    plain.get_parameter(trained).requires_grad_()
    model = fp8.convert(copy.deepcopy(plain))
    with fp8.fp8_autocast():
        for one in (plain, model):
            one(x).backward(grad)
    assert list(gradients(model)) == [trained]
    assert error(gradients(model)[trained], gradients(plain)[trained]) < 0.12


def test_a_subclass_with_its_own_forward_is_called(device):
    class Doubling(fp8.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    model, x = Gated(WIDTH, 64), tokens(device)
    model.w3 = Doubling(WIDTH, 64)
    with fp8.fp8_autocast():
        y = fp8.convert(model.to(device))(x)
    assert error(y, model(x)) < 0.1 and "feed-forward" not in str(fp8.summary(model).fused)


def test_a_norm_output_changed_in_place_is_read_afresh(device):
    model, x = fp8.NormLinear(WIDTH, 64, device=device), tokens(device)
    with fp8.fp8_autocast():
        y = model.linear(model.norm(x).add_(1))
    assert error(y, model.linear(model.norm(x) + 1)) < 0.05


def test_cross_attention_does_not_share(device):
    class Cross(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k = nn.Linear(WIDTH, 32), nn.Linear(WIDTH, 32)

        def forward(self, x, memory=None):
            return self.q(x) + self.k(x if memory is None else memory)

    model, x, memory = fp8.convert(Cross().to(device)), tokens(device), tokens(device) * 9
    with fp8.fp8_autocast():
        y = model(x, memory=memory)
    assert error(y, model(x, memory)) < 0.05
    assert model.k.fp8_meta["scaling_fwd"].to_numpy()["casts"][0] == 1


@pytest.mark.parametrize("activation", ["swiglu", "geglu", "geglu_tanh", "silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("norm", [None, "rmsnorm", "layernorm"])
def test_public_modules(device, activation, norm):
    model = nn.Sequential(
        fp8.MLP(WIDTH, 80, True, activation=activation, norm=norm), fp8.NormLinear(WIDTH, 50, norm=norm or "rmsnorm")
    )
    model, x = shaken(model).to(device), tokens(device)
    exact = results(copy.deepcopy(model).double(), x.double())
    got = results(model, x, "delayed")
    assert all(0 < error(got[key], exact[key]) < 0.15 for key in exact if key != "1.linear.bias")
    before = fp8.summary(model).fused
    assert len(before) == 2 + bool(norm) and fp8.summary(fp8.convert(model)).fused == before


def test_public_modules_refuse_unknown_names():
    with pytest.raises(fp8.InputError, match="swiglu"):
        fp8.MLP(16, 16, activation="relu")
    with pytest.raises(fp8.InputError, match="rmsnorm"):
        fp8.NormLinear(16, 16, norm="batch")


def test_fused_models_copy_pickle_and_share_files_with_unfused_ones(device, tmp_path):
    model, data, file = net(device, layers=1), batches(device, 4), io.BytesIO()
    train(model, data[:2])
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for one in (model, *copies):
        train(one, data[2:])
    for one in copies:
        assert_same(model, one)
        assert fp8.summary(one).fused == fp8.summary(model).fused
    fp8.save_meta(model, tmp_path / "meta.npz")
    unfused = net(device, layers=1, fuse=False)
    fp8.load_meta(unfused, tmp_path / "meta.npz")
    unfused.load_state_dict(model.state_dict())
    assert_same(model, unfused)


def test_conversion_leaves_hooks_and_random_state_alone():
    model, calls = Net(), []
    for module in model.modules():
        module.register_forward_hook(lambda *_: calls.append(1))
    state = torch.get_rng_state()
    fp8.convert(model)
    assert not calls and torch.equal(state, torch.get_rng_state()) and not gradients(model)


def test_skip_small_judges_stacks_as_a_whole():
    with torch.device("meta"):
        model = fp8.convert(nn.ModuleDict({"large": Layer(4096), "small": Layer(256)}), skip_small=True)
    report = fp8.summary(model)
    assert all(layer.fp8 == layer.name.startswith("large") != layer.small for layer in report.layers)
    assert "skip_small" in str(report) and "large.ffn" in report.fused and "small.ffn" not in report.fused


def t5(projection):
    from transformers.models.t5 import modeling_t5

    config = modeling_t5.T5Config(d_model=WIDTH, d_ff=192, feed_forward_proj=projection)
    return modeling_t5.T5LayerFF(config).eval()


def vit():
    from transformers.models.vit import modeling_vit

    if not hasattr(modeling_vit, "ViTMLP"):
        pytest.skip("this release of transformers splits ViT's feed-forward block over two modules")
    return modeling_vit.ViTMLP(modeling_vit.ViTConfig(hidden_size=WIDTH, intermediate_size=192))


def diffusers(activation):
    return pytest.importorskip("diffusers.models.attention").FeedForward(WIDTH, activation_fn=activation)


OTHER_LIBRARIES = {
    "ReLU feed-forward of wi, wo": lambda: t5("relu"),
    "tanh GeGLU feed-forward of wi_0, wi_1, wo": lambda: t5("gated-gelu"),
    "GELU feed-forward of fc1, fc2": vit,
    "GeGLU feed-forward of net.0.proj, net.2": lambda: diffusers("geglu"),
    "SwiGLU feed-forward of net.0.proj, net.2": lambda: diffusers("swiglu"),
    "tanh GELU feed-forward of net.0.proj, net.2": lambda: diffusers("gelu-approximate"),
}


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
@pytest.mark.parametrize("expected", OTHER_LIBRARIES)
def test_t5_vit_and_diffusers(device, expected, recipe):
    pytest.importorskip("transformers")
    model = OTHER_LIBRARIES[expected]().to(device)
    assert expected in assert_fusing_is_harmless(model, tokens(device), recipe).values()


def test_dropout_inside_a_feed_forward_leaves_only_the_shared_input():
    pytest.importorskip("transformers")
    model = fp8.convert(t5("gated-gelu").train())
    assert fp8.summary(model).fused["DenseReluDense"] == "one cast for wi_0, wi_1"
    assert error(results(model, tokens("cpu"), "delayed")["y"], results(model, tokens("cpu"), "delayed")["y"]) > 0.05
    assert "feed-forward" in fp8.summary(model.eval()).fused["DenseReluDense"]
