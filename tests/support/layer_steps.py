"""One training step of a layer, and what it is compared with."""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import fp8autocast as fp8
from tests.support.zoo import error

# Rounding two E4M3 operands gives a relative error of 0.037, and E4M3 by E5M2 gives 0.06.
ROUNDING = (0.06, 0.09, 0.09)


class Products(NamedTuple):
    y: torch.Tensor
    dx: torch.Tensor
    dw: torch.Tensor


def peaked(amax, device, shape=(16, 16)):
    """Random values whose largest magnitude is exactly `amax`."""
    values = torch.rand(shape) * 2 - 1
    values.view(-1)[0] = 1
    return (values * amax).to(device)


def step(layer, x, grad=None, recipe=None, **block):
    x = x.detach().requires_grad_()
    layer.zero_grad()
    with fp8.fp8_autocast(recipe, **block):
        y = layer(x)
    y.backward(torch.ones_like(y) if grad is None else grad)
    return Products(y.detach(), x.grad, getattr(getattr(layer, "weight", None), "grad", None))


def exact(layer, x, grad):
    x, grad, weight = x.detach().double(), grad.double(), layer.weight.detach().double()
    y = x @ weight.T + (0 if layer.bias is None else layer.bias.detach().double())
    return Products(y, grad @ weight, grad.reshape(-1, len(weight)).T @ x.reshape(-1, x.shape[-1]))


def assert_accurate(got, want):
    for name, ours, theirs, limit in zip(Products._fields, got, want, ROUNDING, strict=True):
        assert ours.shape == theirs.shape
        assert error(ours, theirs) < limit, name


def forward_state(layer):
    return layer.fp8_meta["scaling_fwd"].to_numpy()


def backward_state(layer):
    return layer.fp8_meta["scaling_bwd"].to_numpy()


def input_scale(layer):
    return forward_state(layer)["scale"][0]


def input_history(layer):
    """The amaxes that have been recorded, oldest first."""
    history = np.roll(forward_state(layer)["amax_history"][:, 0], -1)
    return history[history > 0].tolist()


def state_of(model):
    return {
        f"{name}/{direction}/{field}": array
        for name, layer in model.named_modules()
        for direction, meta in getattr(layer, "fp8_meta", {}).items()
        for field, array in meta.to_numpy().items()
    }


def assert_same(got, want):
    assert len(want) and sorted(got) == sorted(want)
    for key in want:
        np.testing.assert_array_equal(got[key], want[key], err_msg=key, strict=True)


def two_layers(device="cpu"):
    return fp8.convert(nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)).to(device))
