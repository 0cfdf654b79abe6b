import pytest
import torch

import fp8autocast as fp8
from tests.support.zoo import assert_same, batches, error, loss_of, net, train


@pytest.fixture
def layer(device):
    return fp8.Linear(32, 16, bias=False, device=device)


def run(layer, first, recipe=None):
    """The weight that the layer multiplies by."""
    with fp8.fp8_autocast(recipe, is_first_microbatch=first):
        return layer(torch.eye(32, device=layer.weight.device)).detach().t()


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise"])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_true_keeps_false_reuses_none_casts(layer, recipe, as_tensor):
    true, false = (torch.tensor([value], device=layer.weight.device) if as_tensor else value for value in (True, False))
    old = layer.weight.detach().clone()
    assert error(run(layer, true, recipe), old) < 0.05
    layer.weight.data.mul_(-3)
    assert error(run(layer, false, recipe), old) < 0.05
    assert error(run(layer, None, recipe), -3 * old) < 0.05
    assert error(run(layer, true, recipe), -3 * old) < 0.05


def test_false_with_nothing_kept_casts(layer):
    assert error(run(layer, False), layer.weight) < 0.05


@pytest.mark.parametrize("change", ["sgd", "fused_adamw", "load_state_dict"])
def test_a_changed_weight_is_dropped(layer, change):
    old = run(layer, True)
    layer.weight.grad = torch.ones_like(layer.weight)
    if change == "load_state_dict":
        layer.load_state_dict({"weight": layer.weight * -2})
    else:
        weights = layer.parameters()
        (torch.optim.SGD(weights, 1.0) if change == "sgd" else torch.optim.AdamW(weights, 1.0, fused=True)).step()
    assert error(run(layer, False), layer.weight) < 0.05 < error(old, layer.weight)


def test_a_reused_weight_is_not_recorded_again(layer):
    for first in (True, False, False):
        run(layer, first)
    assert layer.fp8_meta["scaling_fwd"].to_numpy()["casts"].tolist() == [3, 1, 0]


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
def test_keeping_changes_no_number_under_a_stateless_recipe(device, recipe):
    models = net(device, layers=1), net(device, layers=1)
    for model, flags in zip(models, ([None] * 3, [True, False, False]), strict=True):
        for x, first in zip(batches(device, 3), flags, strict=True):
            with fp8.fp8_autocast(recipe, is_first_microbatch=first):
                loss_of(model(x)).backward()
    assert_same(*models)


def test_a_tensor_flag_equals_the_bool(device):
    by_bool, by_tensor, data = net(device, layers=1), net(device, layers=1), batches(device, 4)
    train(by_bool, data, accumulate=2)
    optimizer = torch.optim.SGD(by_tensor.parameters(), 1e-4)
    for index, x in enumerate(data):
        with fp8.fp8_autocast(is_first_microbatch=torch.tensor(1.0 - index % 2, device=device)):
            loss = loss_of(by_tensor(x))
        loss.backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(by_bool, by_tensor)


@pytest.mark.parametrize("flag", [1, "yes", torch.ones(2)], ids=str)
def test_other_flags_are_refused(flag):
    with pytest.raises(fp8.RecipeError, match="is_first_microbatch"):
        fp8.fp8_autocast(is_first_microbatch=flag)


@pytest.mark.parametrize("flags", [(True, False), (True, True)])
def test_several_forwards_before_their_backwards(device, flags):
    """As a pipeline schedule runs them, here with each layer called twice."""
    models = net(device, layers=1), net(device, layers=1)
    for model, firsts in zip(models, ((None, None), flags), strict=True):
        losses = []
        for x, first in zip(batches(device, 2), firsts, strict=True):
            with fp8.fp8_autocast("tensorwise", is_first_microbatch=first):
                losses.append(loss_of(model(model(x))))
        for loss in losses:
            loss.backward()
    assert_same(*models)
