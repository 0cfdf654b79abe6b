import copy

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


@pytest.mark.parametrize("as_tensor", [False, True])
def test_true_also_renews_a_layer_that_its_micro_batch_did_not_reach(layer, as_tensor):
    other, true = copy.deepcopy(layer), torch.ones(1, device=layer.weight.device) if as_tensor else True
    run(layer, true)
    layer.weight.data.mul_(-2)
    run(other, true)
    assert error(run(layer, False), layer.weight) < 0.05


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("change", ["in place", "replaced", "resized"])
def test_a_change_that_can_be_seen_needs_no_flag(layer, change, compiled):
    torch.compiler.reset()
    if compiled:
        layer.compile(backend="aot_eager", fullgraph=True)
    run(layer, True)
    if change == "in place":
        layer.weight.detach().neg_()
    else:
        layer.weight = torch.nn.Parameter(-layer.weight.detach().repeat(1 + (change == "resized"), 1))
    assert error(run(layer, False), layer.weight) < 0.05


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", [torch.Tensor, torch.nn.Parameter])
def test_a_functional_call_does_not_disturb_the_layers_own_weight(layer, kind, compiled):
    other, x = torch.randn_like(layer.weight), torch.randn(16, 32).to(layer.weight).requires_grad_()
    other = torch.nn.Parameter(other) if kind is torch.nn.Parameter else other

    def both(x):
        return layer(x), torch.func.functional_call(layer, {"weight": other}, (x,))

    torch.compiler.reset()
    with fp8.fp8_autocast(is_first_microbatch=True):
        own, borrowed = (torch.compile(both, backend="aot_eager") if compiled else both)(x)
    (dx,) = torch.autograd.grad(own, x, own.detach())
    assert error(borrowed, x @ other.T) < 0.06 and error(dx, own.detach() @ layer.weight) < 0.09
    assert error(run(layer, False), layer.weight) < 0.05


def test_one_optimizers_step_leaves_another_models_backward_alone(device):
    generator, critic, x = net(device, layers=1), net(device, layers=0), batches(device)[0]
    with fp8.fp8_autocast(is_first_microbatch=True):
        fake = generator(x)
    expected = torch.autograd.grad(loss_of(fake), generator.stem.weight, retain_graph=True)
    train(critic, [fake.detach()], accumulate=1)
    torch.testing.assert_close(torch.autograd.grad(loss_of(fake), generator.stem.weight), expected, rtol=0, atol=0)


def test_a_weight_whose_data_is_replaced_is_cast_again(layer):
    run(layer, True)
    layer.weight.data = -layer.weight.data
    assert error(run(layer, False), layer.weight) < 0.05


@pytest.mark.parametrize("order", ["adapters first", "adapters first, unfused", "convert first"])
@pytest.mark.parametrize("tuner", ["Lora", "LoHa"])
def test_merging_and_unmerging_are_followed(tuner, order):
    peft = pytest.importorskip("peft")
    model = torch.nn.Sequential(torch.nn.Linear(32, 32, bias=False))
    options = (
        {"init_lora_weights": False, "lora_alpha": 32} if tuner == "Lora" else {"init_weights": False, "alpha": 512}
    )
    if order == "convert first":
        fp8.convert(model)
    peft.inject_adapter_in_model(getattr(peft, f"{tuner}Config")(target_modules=["0"], **options), model)
    fp8.convert(model, fuse="unfused" not in order)
    base, adapted = model[0].base_layer, model(torch.eye(32)).t()
    assert error(run(base, True), adapted) > 0.5
    model[0].merge()
    assert error(run(base, False), adapted) < 0.05
    model[0].unmerge()
    assert error(run(base, False), base.weight) < 0.05


def test_an_optimizer_for_each_layer_visits_each_cache_once(monkeypatch):
    model, visits = fp8.convert(torch.nn.Sequential(*[torch.nn.Linear(32, 32) for _ in range(20)])), []
    with fp8.fp8_autocast(is_first_microbatch=True):
        model(torch.randn(4, 32)).sum().backward()
    monkeypatch.setattr("fp8autocast.scaling.weight_cache.invalidate", visits.extend)
    for layer in model:
        torch.optim.SGD(layer.parameters()).step()
    assert len(visits) == len(set(visits)) >= 20
