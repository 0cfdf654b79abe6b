"""Parents that change a tensor in place between the module that made it and the layers that read it."""

import copy

import pytest
import torch
from torch import nn

import fp8autocast as fp8
from tests.support.zoo import WIDTH, Gated, batches, error, gradients, loss_of


class Parent(nn.Module):
    """Conversion sees the path without `change`."""

    def __init__(self, norm):
        super().__init__()
        self.norm, self.ffn = norm, Gated(WIDTH, 32)
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, change=None):
        x = x * 1 if self.norm else x
        h = self.norm(x) if self.norm else x
        y = self.a(h)
        if change is not None:
            {"input": x, "output": h}[change].neg_()
        return y + self.b(h) + self.ffn(h)


def compiled(model):
    torch._dynamo.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("prepare", [lambda model: model, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("norm, change", [(True, "input"), (True, "output"), (False, "input")])
def test_later_readers_get_the_right_values(device, mode, prepare, norm, change):
    model = fp8.convert(Parent(nn.RMSNorm(WIDTH) if norm else None).to(device))
    assert {"RMSNorm + cast", "one cast for a, b"} & set(fp8.summary(model).fused.values())
    with mode():
        exact = model(batches(device)[0].clone(), change)
        with fp8.fp8_autocast():
            got = prepare(model)(batches(device)[0].clone(), change)
    assert error(got, exact) < 0.06


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("prepare", [lambda model: model, compiled], ids=["eager", "compiled"])
def test_an_unchanged_input_is_still_shared(device, mode, prepare):
    model = fp8.convert(Parent(None).to(device))
    model.b.weight.data *= 0.5
    with fp8.fp8_autocast(), mode():
        prepare(model)(batches(device)[0].clone())
    a, b = (layer.fp8_meta["scaling_fwd"].to_numpy() for layer in (model.a, model.b))
    assert a["scale"][1] == b["scale"][1] != 1 and b["casts"].tolist() == [1, 1, 0]


class UpcastingNorm(nn.Module):
    """In 16 bits it keeps a copy for backward, so its input is free to change."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype)


@pytest.mark.parametrize("nested", [False, True])
def test_a_residual_added_in_place_trains(device, nested):
    class Residual(Parent):
        def forward(self, x):
            x = self.a(x)
            x += self.ffn(self.norm(x))
            return x

    plain = Residual(nn.Sequential(UpcastingNorm()) if nested else UpcastingNorm()).to(device, torch.bfloat16)
    model = fp8.convert(copy.deepcopy(plain))
    with fp8.fp8_autocast():
        for one in (plain, model):
            loss_of(one(batches(device, dtype=torch.bfloat16)[0])).backward()
    assert all(error(gradients(model)[name], exact) < 0.15 for name, exact in gradients(plain).items())
