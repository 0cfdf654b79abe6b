import copy
import functools
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fp8autocast as fp8
from tests.support.graphs import replays
from tests.support.zoo import WIDTH, assert_same, batches, net, train


def graph_layers(model, **options):
    sample = torch.full((32, WIDTH), 1e3, device=model.stem.weight.device, requires_grad=True)
    fp8.make_graphed_callables(tuple(model.layers), ((sample,),) * len(model.layers), **options)
    return model


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_graphed_modules_equal_eager_and_warm_up_leaves_no_trace(graphs, recipe):
    eager, graphed, data = net(graphs), graph_layers(net(graphs), recipe=recipe), batches(graphs, 6)
    assert_same(eager, graphed)
    before = replays(graphed.layers[0])
    assert torch.equal(train(eager, data, recipe), train(graphed, data, recipe))
    assert_same(eager, graphed)
    assert replays(graphed.layers[0]) == before + 6


@pytest.mark.parametrize("call", [None, functools.partial(checkpoint, use_reentrant=False)])
def test_graphed_model_with_cached_weights(graphs, call):
    eager, data = net(graphs), batches(graphs, 9)
    graphed = fp8.make_graphed_callables(net(graphs, call), (data[0],), cache_weights=True)
    assert torch.equal(train(eager, data, accumulate=3), train(graphed, data, accumulate=3))
    assert_same(eager, graphed)
    assert replays(graphed) >= 9


def test_another_recipe_or_shape_runs_too(graphs):
    eager, graphed, x = net(graphs), graph_layers(net(graphs)), batches(graphs)[0]
    assert torch.equal(graphed(x), eager(x))
    assert torch.equal(train(eager, [x[:1]] * 3, "rowwise"), train(graphed, [x[:1]] * 3, "rowwise"))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_graphed_module_uses_its_own_weights(graphs, duplicate):
    model, x = net(graphs, layers=0), batches(graphs)[0]
    other = duplicate(fp8.make_graphed_callables(model, (x,)))
    other.stem.weight.data.zero_()
    with fp8.fp8_autocast():
        assert model(x).any() and not any(other(x).any() for _ in range(3))


def test_graphing_needs_a_gpu_and_a_converted_module():
    with pytest.raises(fp8.InputError, match="found cpu"):
        fp8.make_graphed_callables(net("cpu"), (batches("cpu")[0],))
    with pytest.raises(fp8.InputError, match="convert"):
        fp8.make_graphed_callables(torch.nn.Linear(16, 16), (torch.ones(16),))
