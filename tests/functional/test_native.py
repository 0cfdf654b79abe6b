"""The C++ twin gives the bits of the Python passes. On the CPU, this checks the Python that calls it."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import fp8autocast as fp8
from tests.support.twin import has_extension, twin_on_the_cpu
from tests.support.zoo import assert_same, batches, loss_of, net, train


class OurOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.name().removeprefix("fp8autocast::"))
        return op(*args, **(kwargs or {}))


def native(device):
    return twin_on_the_cpu() if device.type == "cpu" else contextlib.nullcontext()


RECIPES = {"default": "delayed", "other": fp8.DelayedScaling(margin=2, guard=False, fp8_format=fp8.Format.E4M3)}
MODELS = {
    "plain": {},
    "biases": {"bias": True},
    "float16": {"dtype": torch.float16, "bias": True},
    "float32": {"dtype": torch.float32},
    "unfused": {"fuse": False},
    "large": {"large": True},
    "low memory": {"low_memory": True},
}


@pytest.mark.parametrize("accumulate", [None, 2])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", MODELS)
def test_bit_for_bit(device, name, recipe, accumulate):
    options = {"dtype": torch.bfloat16, "layers": 1} | MODELS[name]
    models, data = [net(device, **options) for _ in range(2)], batches(device, 3, 20, options["dtype"]) / 10
    data = data.view(3, 4, 5, -1)
    losses, ops = [], []
    for model, context in zip(models, (native(device), has_extension(False)), strict=True):
        with context, OurOps() as seen:
            losses.append(train(model, data, RECIPES[recipe], accumulate=accumulate))
        ops.append("linear_forward" in seen.names)
    assert ops == [True, False] and torch.equal(*losses) and losses[0].isfinite().all()
    assert_same(*models)


@pytest.mark.parametrize("accumulate", [None, 2])
def test_compiled(device, accumulate):
    torch.compiler.reset()
    models, data = [net(device, layers=0, dtype=torch.bfloat16) for _ in range(2)], batches(device, 3).bfloat16()
    with native(device):
        run = torch.compile(models[0], backend="aot_eager", fullgraph=True)
        assert torch.equal(
            train(models[0], data, run=run, accumulate=accumulate), train(models[1], data, accumulate=accumulate)
        )
    assert_same(*models)


@pytest.mark.parametrize("shape", [(128,), (0, 3, 128), (2, 1, 3, 128)], ids=str)
@pytest.mark.parametrize("large", [False, True])
def test_any_leading_dimensions(device, shape, large):
    x, results = torch.randn(*shape[:-1], 256, device=device).bfloat16()[..., ::2].requires_grad_(), []
    for context in (native(device), has_extension(False)):
        model = net(device, layers=1, dtype=torch.bfloat16, large=large)
        with context:
            with fp8.fp8_autocast():
                y = model(x)
            results.append([y, *torch.autograd.grad(y.sum(), [x, *model.parameters()])])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
@pytest.mark.parametrize("twin", [True, False])
def test_the_flop_counter_counts_what_it_does_for_the_original(device, twin, recipe):
    plain = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 64)).to(device, torch.bfloat16)
    counts = []
    for model in (plain, fp8.convert(copy.deepcopy(plain)), fp8.convert(copy.deepcopy(plain), fuse=False)):
        with native(device) if twin else has_extension(False), FlopCounterMode(display=False) as counter:
            with fp8.fp8_autocast(recipe, enabled=model is not plain):
                loss = loss_of(model(batches(device)[0].view(4, 8, -1).bfloat16().requires_grad_()))
            loss.backward()
        counts.append(counter.get_total_flops())
    assert counts == [6 * 32 * 256 * (128 + 64)] * 3
