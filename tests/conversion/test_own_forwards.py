"""A forward that is not the library's own either runs, or is proved to be the layer's linear map."""

import copy
import itertools
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fp8autocast as fp8
from tests.support.language_models import gpt2, llama, tokens, with_lora
from tests.support.zoo import Gated, error, gradients


class CastsWeight(nn.Linear):
    gain = None

    def forward(self, x):
        y = F.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.type_as(x))
        return y if self.gain is None else y * self.gain


class CastsInput(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(self.weight.dtype))


class Multiplies(nn.Linear):
    def forward(self, x):
        return (x.float() @ self.weight.T + self.bias).type_as(x)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", [CastsWeight, CastsInput, Multiplies])
def test_a_linear_map_with_casts_runs_in_fp8(device, kind, autocast):
    plain, x = kind(32, 48, device=device), torch.randn(64, 32, device=device, dtype=torch.bfloat16)
    layer = pickle.loads(pickle.dumps(fp8.convert(copy.deepcopy(plain))))
    with torch.autocast(device.type, torch.bfloat16, autocast):
        with fp8.fp8_autocast():
            got = layer(x=x)
        expected = plain(x)
        assert torch.equal(layer(x=x), expected)
    (got.square().sum() + expected.square().sum()).backward()
    assert got.dtype == expected.dtype and 0.02 < error(got, expected) < 0.06
    assert error(layer.weight.grad, plain.weight.grad) < 0.1 and fp8.summary(layer).coverage == 1


@pytest.mark.parametrize(
    "body",
    [
        "F.linear(x, self.weight)",
        "F.linear(x, self.weight, self.bias) * 2",
        "F.linear(x, self.weight.detach(), self.bias)",
        "F.linear(x, self.weight.T, self.bias)",
        "F.linear(x, self.weight, self.bias) + self.bias",
        "F.linear(x, self.weight.to(torch.int8).float(), self.bias)",
        "F.linear(x, self.weight, self.bias) if x.sum() > 0 else x",
    ],
)
def test_anything_else_is_left_alone(body):
    kind = type("Other", (nn.Linear,), {"forward": eval(f"lambda self, x: {body}", {"F": F, "torch": torch})})
    (layer,) = fp8.summary(fp8.convert(kind(32, 32))).layers
    assert layer.reason == "Other has its own forward"


@pytest.mark.parametrize("compiled", [False, True])
def test_such_layers_are_fused_until_their_forward_does_more(compiled):
    with mock.patch.object(nn, "Linear", CastsWeight):
        plain = Gated(32, 64)
    model, x = fp8.convert(copy.deepcopy(plain)), torch.randn(64, 32, dtype=torch.bfloat16)
    assert "SwiGLU" in fp8.summary(model).fused[""]
    torch._dynamo.reset()
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    for gain in (None, -2.0):
        model.w3.gain = plain.w3.gain = gain
        with fp8.fp8_autocast():
            assert 0.02 < error(run(x), plain(x)) < 0.1


def tripled(kind):
    stock = kind.forward
    return mock.patch.object(kind, "forward", lambda self, *args: 3 * stock(self, *args))


def named(model, name):
    return next(type(one) for one in model.modules() if type(one).__name__ == name)


PATCHES = {
    "Linear": llama,
    "Conv1D": gpt2,
    "lora": lambda: with_lora(llama()),
    "Identity": lambda: with_lora(llama()),
    "MixtralExperts": lambda: llama("Mixtral", num_local_experts=2, experts_implementation="eager"),
}


@pytest.mark.filterwarnings("ignore:No FP8 layer ran")
@pytest.mark.parametrize(  # a frozen Conv1D has become an nn.Linear
    "name, how",
    [case for case in itertools.product(PATCHES, ["before", "after", "frozen"]) if case != ("Conv1D", "frozen")],
)
def test_a_patched_forward_runs(name, how):
    plain, ids = PATCHES[name](), tokens()
    model = copy.deepcopy(plain)
    patch = tripled(type(plain.model.layers[0].mlp.up_proj) if name == "lora" else named(plain, name))
    unpatched = plain(ids).logits
    if how != "before":
        fp8.convert(model) if how == "after" else fp8.quantize_model_fp8(model)
    with patch:
        fp8.convert(model)
        with fp8.fp8_autocast():
            got = model(ids).logits
        expected = plain(ids).logits
    assert error(got, expected) < 0.5 * error(unpatched, expected)


@pytest.mark.filterwarnings("ignore:No FP8 layer ran")
def test_compiled_code_notices_a_patch():
    torch._dynamo.reset()
    plain, x = Gated(32, 64), torch.randn(64, 32)
    run = fp8.fp8_autocast()(torch.compile(model := fp8.convert(copy.deepcopy(plain)), backend="aot_eager"))
    run(x)
    with tripled(nn.Linear):
        assert error(run(x), plain(x)) < 1e-5 and not fp8.summary(model).coverage


def test_the_experts_run_an_activation_whose_function_was_replaced():
    plain = llama("Mixtral", num_local_experts=2, hidden_act="gelu").model.layers[0].mlp
    model, x = fp8.convert(copy.deepcopy(plain)), torch.randn(1, 64, 32)
    model.experts.act_fn.act = plain.experts.act_fn.act = torch.tanh
    with fp8.fp8_autocast():
        (got := model(x)).sum().backward()
    assert error(got, plain(x)) < 0.1 and len(gradients(model)) == 3
