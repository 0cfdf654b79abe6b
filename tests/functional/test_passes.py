"""The two passes of a linear layer and of a feed-forward block: compiled, on any shape, and as torch counts them."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import fp8autocast as fp8
from tests.support.zoo import assert_same, batches, loss_of, net, train


@pytest.mark.parametrize("accumulate", [None, 2])
def test_compiled(device, accumulate):
    torch.compiler.reset()
    models, data = [net(device, layers=0, dtype=torch.bfloat16) for _ in range(2)], batches(device, 3).bfloat16()
    run = torch.compile(models[0], backend="aot_eager", fullgraph=True)
    assert torch.equal(
        train(models[0], data, run=run, accumulate=accumulate), train(models[1], data, accumulate=accumulate)
    )
    assert_same(*models)


@pytest.mark.parametrize("shape", [(128,), (0, 3, 128), (2, 1, 3, 128)], ids=str)
@pytest.mark.parametrize("large", [False, True])
def test_any_leading_dimensions(device, shape, large):
    x, results = torch.randn(*shape[:-1], 256, device=device).bfloat16()[..., ::2].requires_grad_(), []
    for given in (x, x.reshape(-1, 128).clone()):
        model = net(device, layers=1, dtype=torch.bfloat16, large=large)
        with fp8.fp8_autocast():
            y = model(given)
        assert y.shape[:-1] == given.shape[:-1]
        results.append([y.flatten(), *torch.autograd.grad(y.sum(), [x, *model.parameters()])])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_the_flop_counter_counts_what_it_does_for_the_original(device, recipe):
    plain = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 64)).to(device, torch.bfloat16)
    counts = []
    for model in (plain, fp8.convert(copy.deepcopy(plain)), fp8.convert(copy.deepcopy(plain), fuse=False)):
        with FlopCounterMode(display=False) as counter:
            with fp8.fp8_autocast(recipe, enabled=model is not plain):
                loss = loss_of(model(batches(device)[0].view(4, 8, -1).bfloat16().requires_grad_()))
            loss.backward()
        counts.append(counter.get_total_flops())
    assert counts == [6 * 32 * 256 * (128 + 64)] * 3


class FastGemms(TorchDispatchMode):
    """The shapes of the results of the GEMMs that accumulate fast."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.name() in ("fp8autocast::gemm", "fp8autocast::add_gemm") and args[-1]:
            self.shapes.add(tuple((args[0] if result is None else result).shape))
        return result


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    "gemm, shapes",
    [("fprop", {(32, 256), (32, 64)}), ("dgrad", {(32, 256), (32, 128)}), ("wgrad", {(256, 128), (64, 256)})],
)
def test_each_fast_accumulation_setting_reaches_its_own_gemms(device, fuse, gemm, shapes):
    layers = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 64)).to(device, torch.bfloat16)
    model, x = fp8.convert(layers, fuse=fuse), batches(device)[0].bfloat16().requires_grad_()
    recipe = fp8.DelayedScaling(**{f"fast_accum_{name}": name == gemm for name in ("fprop", "dgrad", "wgrad")})
    for _ in range(2):  # the second pass adds to the gradients
        with FastGemms() as fast:
            with fp8.fp8_autocast(recipe):
                loss = loss_of(model(x))
            loss.backward()
        assert fast.shapes == shapes


def test_adding_to_a_gradient_that_a_graph_saved_is_noticed(device):
    layer, x = fp8.Linear(128, 64, False, device), batches(device)[0]
    for turn in range(2):
        with fp8.fp8_autocast():
            loss = loss_of(layer(x))
        loss.backward()
        if turn == 0:
            reader = (layer.weight.grad * torch.ones(64, 128, device=device, requires_grad=True)).sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        reader.backward()
