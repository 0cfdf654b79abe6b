"""Without the guard, ten steps must repeat what Transformer Engine did on an H200."""

import json

import numpy as np
import pytest
import torch

import fp8autocast as fp8
from tests.support.layer_steps import backward_state, forward_state
from tests.support.paths import FIXTURES
from tests.support.zoo import error


def recorded(index):
    with np.load(FIXTURES / "te_trace.npz") as trace:
        fields = json.loads(str(trace["about"]))["recipes"][index]
        arrays = {key.split("/")[1]: trace[key] for key in trace if key.startswith(f"{index}/")}
    return fields | {"fp8_format": fp8.Format[fields["fp8_format"]]}, arrays


def replay(recipe, trace, device):
    """The results and states of each step, with the gradient state taken one exit later."""
    layer = fp8.Linear(64, 48, bias=False, device=device, dtype=torch.bfloat16)
    results, forward, backward = [], [], []
    for arrays in zip(trace["x"], trace["weight"], trace["grad_output"], strict=True):
        x, weight, grad = (torch.from_numpy(array).to(layer.weight) for array in arrays)
        layer.load_state_dict({"weight": weight})
        with fp8.fp8_autocast(recipe):
            y = layer(x.requires_grad_())
        forward.append(forward_state(layer))
        backward.append(backward_state(layer))
        results.append((y, *torch.autograd.grad(y, (x, layer.weight), grad)))
    with fp8.fp8_autocast(recipe):
        layer(x)
    return results, {"fwd": forward, "bwd": [*backward[1:], backward_state(layer)]}


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("guard", [False, True])
def test_scales_and_histories_are_equal_with_or_without_the_guard(device, index, guard):
    fields, trace = recorded(index)
    _, states = replay(fp8.DelayedScaling(**fields, guard=guard), trace, device)
    for direction, steps in states.items():
        for field in ("scale", "amax_history"):
            np.testing.assert_array_equal([state[field] for state in steps], trace[f"{field}_{direction}"])


@pytest.mark.parametrize("index", [0, 1])
def test_results_are_equal_to_within_rounding(device, index):
    fields, trace = recorded(index)
    results, _ = replay(fp8.DelayedScaling(**fields, guard=False), trace, device)
    for number, products in enumerate(results):
        for name, got in zip(("y", "grad_input", "grad_weight"), products, strict=True):
            want = torch.from_numpy(trace[name][number]).to(device)
            assert torch.equal(got.float(), want) or error(got, want) < 4e-3, (number, name)
