"""Under autocast, an FP8 layer sees of a float32 weight what nn.Linear sees."""

import copy

import pytest
import torch
from torch import nn

import fp8autocast as fp8
from tests.support.language_models import llama, tokens
from tests.support.zoo import Layer, error, loss_of

RECIPES = "delayed", "tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8"
EXPERTS = dict(num_local_experts=2, num_experts_per_tok=2, num_hidden_layers=1)


def assert_sees_only_rounded_weights(model, loss, recipe, dtype=torch.bfloat16, first=None):
    rounded, found = copy.deepcopy(model), []
    for name, weight in rounded.named_parameters():
        if weight.dim() == 3 or (weight.dim() == 2 and "embed" not in name and "router" not in name):
            weight.data = weight.data.to(dtype).float()
    for one in (model, rounded):
        device = next(fp8.convert(one).parameters()).device
        with torch.autocast(device.type, dtype), fp8.fp8_autocast(recipe, is_first_microbatch=first):
            value = loss(one)
        value.backward()
        found.append([value, *(weight.grad for weight in one.parameters())])
    # Attention's backward pass is not deterministic on a GPU. Another FP8 weight would give an error of 0.01 or more.
    assert torch.equal(found[0][0], found[1][0])
    assert error(*(torch.cat([grad.flatten() for grad in grads[1:]]) for grads in found)) < 1e-3


@pytest.mark.filterwarnings("ignore:.*emulated")
@pytest.mark.parametrize("recasts", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_dense_layers(device, recipe, recasts, monkeypatch):
    monkeypatch.setattr("fp8autocast.nn.layer_state.LayerState.recasts", lambda *_: recasts)
    x = torch.randn(2, 16, 128, device=device, requires_grad=True)
    assert_sees_only_rounded_weights(Layer(128).to(device), lambda model: loss_of(model(x)), recipe)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("first", [None, True])
def test_either_type_and_cached_weights(device, dtype, first):
    x = torch.randn(2, 16, 128, device=device, requires_grad=True)
    assert_sees_only_rounded_weights(Layer(128).to(device), lambda model: loss_of(model(x)), "delayed", dtype, first)


@pytest.mark.filterwarnings("ignore:.*one by one")
@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])  # whose weights are stored the other way round
def test_experts(device, family, recipe):
    ids = tokens(device=device)
    assert_sees_only_rounded_weights(
        llama(family, **EXPERTS).to(device), lambda model: model(ids, labels=ids).loss, recipe
    )


@pytest.mark.filterwarnings("ignore:.*emulated")
@pytest.mark.parametrize("recipe", RECIPES)
def test_an_update_that_bf16_loses_does_not_move_the_output(device, recipe):
    """Under a scale that is a power of two, it would tip every tie of a bf16 checkpoint by half an FP8 step."""
    layer, x = nn.Linear(256, 256, False).bfloat16().float().to(device), torch.ones(16, 256, device=device)
    nudged = copy.deepcopy(layer)
    nudged.weight.data += 1e-4 * nudged.weight.data.abs()
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(layer(x), nudged(x))
        with fp8.fp8_autocast(recipe):
            assert torch.equal(fp8.convert(layer)(x), fp8.convert(nudged)(x))
