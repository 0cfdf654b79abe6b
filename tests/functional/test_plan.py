"""A cached plan serves a call only if nothing that it depends on has changed."""

import contextlib
import copy

import pytest
import torch

import fp8autocast as fp8
from fp8autocast.functional import plan
from tests.support.zoo import assert_same

CHANGES = {
    "nothing": lambda layer, call: None,
    "tokens": lambda layer, call: call.update(x=call["x"].repeat(2, 3, 1)),
    "input needs a gradient": lambda layer, call: call["x"].requires_grad_(),
    "frozen weight": lambda layer, call: layer.weight.requires_grad_(False),
    "frozen bias": lambda layer, call: layer.bias.requires_grad_(False),
    "no bias": lambda layer, call: setattr(layer, "bias", None),
    "new weight": lambda layer, call: setattr(layer, "weight", torch.nn.Parameter(layer.weight * 3)),
    "type": lambda layer, call: (layer.float(), call.update(x=call["x"].float())),
    "autocast": lambda layer, call: call.update(outer=torch.autocast(call["x"].device.type, torch.float16)),
    "margin": lambda layer, call: call.update(recipe=fp8.DelayedScaling(margin=2)),
    "history": lambda layer, call: call.update(recipe=fp8.DelayedScaling(amax_history_len=2)),
    "own recipe": lambda layer, call: fp8.set_recipe(layer, "*", "rowwise"),
}


def step(layer, x, recipe=None, outer=None):
    layer.zero_grad()
    with outer or contextlib.nullcontext(), fp8.fp8_autocast(recipe):
        y = layer(x)
    y.backward(torch.ones_like(y))
    return y, x.grad


@pytest.mark.parametrize("name", CHANGES)
def test_same_as_a_new_plan(device, name, monkeypatch):
    first = fp8.Linear(32, 16, device=device, dtype=torch.bfloat16)
    layers, x, results = (first, copy.deepcopy(first)), torch.randn(8, 32).to(first.weight), []
    for layer in layers:
        call = {"x": x.clone()}
        step(layer, **call)
        CHANGES[name](layer, call)
        results.append([step(layer, **call) for _ in range(2)])
        monkeypatch.setattr(plan, "_cached_plan", plan._make_plan)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert_same(*layers)


def test_a_wrong_input_is_still_refused(device):
    layer = fp8.Linear(32, 16, bias=False, device=device)
    step(layer, torch.ones(8, 32, device=device))
    for x in (torch.ones(8, 48), torch.ones(()), torch.ones(8, 32).double()):
        with pytest.raises(fp8.InputError):
            step(layer, x.to(device))
