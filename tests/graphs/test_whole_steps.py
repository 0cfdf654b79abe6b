"""A whole step, with the block and the optimizer, in the user's own `torch.cuda.graph`."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fp8autocast as fp8
from tests.support.zoo import RECIPES, assert_same, assert_state_alike, batches, loss_of, net, train

gpu = pytest.mark.gpu
pytestmark = pytest.mark.filterwarnings("ignore:.*emulated")
CHECKPOINTS = [None, *(functools.partial(checkpoint, use_reentrant=mode) for mode in (False, True))]


def on_side_stream(work):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        result = work()
    torch.cuda.current_stream().wait_stream(stream)
    return result


def train_by_replay(model, data, recipe="delayed", run=None, warm_up=2):
    """As zoo.train, with all but the first steps replayed from one graph."""
    fp8.FP8State.enable_cudagraph()
    losses, x, graph = (
        [*on_side_stream(lambda: train(model, data[:warm_up], recipe, run))],
        data[0].clone(),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        loss = train(model, [x], recipe, run)[0]
    for batch in data[warm_up:]:
        x.copy_(batch)
        graph.replay()
        losses.append(loss.clone())
    return torch.stack(losses)


@gpu
@pytest.mark.parametrize("call", CHECKPOINTS)
def test_whole_step_with_a_spike_equals_eager(call):
    eager, graphed = net("cuda", bias=True, dtype=torch.bfloat16), net("cuda", call, bias=True, dtype=torch.bfloat16)
    data = batches("cuda", dtype=torch.bfloat16)
    assert torch.equal(train(eager, data), train_by_replay(graphed, data))
    assert_same(eager, graphed)
    assert graphed.stem.fp8_meta["scaling_fwd"].to_numpy()["overflows"][0] > 0


@gpu
@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_every_recipe(recipe):
    eager, graphed, data = net("cuda"), net("cuda"), batches("cuda", 6)
    assert torch.equal(train(eager, data, recipe), train_by_replay(graphed, data, recipe))
    assert_same(eager, graphed)


@gpu
def test_a_compiled_step_can_be_captured():
    torch._dynamo.reset()
    eager, graphed, data = net("cuda", layers=1), net("cuda", layers=1), batches("cuda")
    losses = train_by_replay(graphed, data, run=torch.compile(graphed, fullgraph=True))
    torch.testing.assert_close(losses, train(eager, data), rtol=5e-3, atol=0)
    assert_state_alike(eager, graphed, rtol=0.2)


@gpu
@pytest.mark.parametrize("call", CHECKPOINTS)
def test_one_graph_serves_every_microbatch(call):
    eager, model, data = net("cuda"), net("cuda", call), batches("cuda", 12)
    x, first = data[0].clone(), torch.ones(1, dtype=torch.bool, device="cuda")
    optimizer, graph, losses = torch.optim.SGD(model.parameters(), 1e-4), torch.cuda.CUDAGraph(), []

    def microbatch():
        with fp8.fp8_autocast(is_first_microbatch=first):
            loss = loss_of(model(x))
        loss.backward()
        return loss.detach()

    for index, batch in enumerate(data):
        x.copy_(batch)
        first.fill_(index % 3 == 0)
        if index == 3:
            with torch.cuda.graph(graph):
                replayed = microbatch()
        if index >= 3:
            graph.replay()
        losses.append(on_side_stream(microbatch) if index < 3 else replayed.clone())
        if index % 3 == 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    optimizer.zero_grad()
    assert torch.equal(torch.stack(losses), train(eager, data, accumulate=3))
    assert_same(eager, model)


def test_pinned_state_loads_in_place_and_refuses_to_move(device, tmp_path):
    model, data = net(device, layers=1), batches(device, 3)
    meta = model.stem.fp8_meta["scaling_fwd"]
    train(model, data[:1])
    fp8.save_meta(model, tmp_path / "meta.npz")
    scale, addresses = meta.scale.clone(), (meta.scale.data_ptr(), meta.amax_history.data_ptr())
    fp8.FP8State.enable_cudagraph()
    train(model, data[1:])
    fp8.load_meta(model, tmp_path / "meta.npz")
    with pytest.raises(fp8.StateError, match="length"):
        train(model, data, fp8.DelayedScaling(amax_history_len=8))
    assert (meta.scale.data_ptr(), meta.amax_history.data_ptr()) == addresses
    assert torch.equal(meta.scale, scale)
    if device.type == "cuda":
        with pytest.raises(fp8.StateError, match="Moving"):
            model.cpu()
