"""Small models and comparisons that the tests of fusion, recomputation, compilation and graphs share."""

import collections
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import fp8autocast as fp8
from fp8autocast.saving import meta_of

RECIPES = ["delayed", "tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8"]
WIDTH = 128


class Mixer(nn.Module):
    """Three projections of one input, as in attention."""

    def __init__(self, width, bias):
        super().__init__()
        self.a, self.b, self.c, self.out = (nn.Linear(width, width, bias=bias) for _ in range(4))

    def forward(self, x):
        return self.out(self.a(x) * torch.sigmoid(self.b(x)) + self.c(x))


class Gated(nn.Module):
    def __init__(self, width, hidden, bias=False, act=F.silu):
        super().__init__()
        self.w3, self.w2 = nn.Linear(width, hidden, bias=bias), nn.Linear(hidden, width, bias=bias)
        self.w1, self.act = nn.Linear(width, hidden, bias=bias), act

    def forward(self, x):
        return self.w2(self.w3(x) * self.act(self.w1(x)))


class Layer(nn.Module):
    def __init__(self, width=WIDTH, bias=False):
        super().__init__()
        self.first, self.second = nn.RMSNorm(width, eps=1e-6), nn.LayerNorm(width)
        self.mixer, self.ffn = Mixer(width, bias), Gated(width, 2 * width, bias)

    def forward(self, x):
        x = x + self.mixer(self.first(x))
        return x + self.ffn(self.second(x))


class Net(nn.Module):
    """`call(layer, x)` runs each layer, for instance under a checkpoint."""

    def __init__(self, layers=2, bias=False, call=None):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH, bias=bias)
        self.layers, self.call = nn.ModuleList(Layer(WIDTH, bias) for _ in range(layers)), call

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x) if self.call is None else self.call(layer, x)
        return x


def as_if_large(large=True):
    """Makes `convert` choose as it does for a large model in bfloat16: backward casts again what it can."""
    settings = {"RECOMPUTE_FROM_WEIGHTS": 0 if large else 2**29, "is_cheap_to_recast": lambda layer: True}
    return mock.patch.multiple("fp8autocast.conversion.cost", **settings)


def net(device, call=None, layers=2, bias=False, dtype=torch.float32, large=False, **options):
    """The same weights on every call."""
    torch.manual_seed(1)
    with as_if_large(large):
        return fp8.convert(Net(layers, bias, call).to(device, dtype), **options)


def batches(device, count=20, tokens=32, dtype=torch.float32):
    """Random inputs, with one in the middle 100 times as large."""
    data = torch.randn(count, tokens, WIDTH, generator=torch.Generator().manual_seed(2))
    data[count // 2] *= 100
    return data.to(device, dtype)


def llama_config(layers):
    sizes = dict(vocab_size=32, hidden_size=64, intermediate_size=128, num_attention_heads=2)
    return pytest.importorskip("transformers").LlamaConfig(**sizes, num_hidden_layers=layers, use_cache=False)


def loss_of(y):
    return y.float().square().mean()


def train(model, data, recipe="delayed", run=None, accumulate=None, lr=1e-4, **block):
    """Returns the losses. With `accumulate`, each step takes that many batches and keeps its FP8 weights."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr), []
    for index, x in enumerate(data):
        first = None if accumulate is None else index % accumulate == 0
        with fp8.fp8_autocast(recipe, is_first_microbatch=first, **block):
            loss = loss_of((model if run is None else run)(x))
        loss.backward()
        losses.append(loss.detach().clone())
        if (index + 1) % (accumulate or 1) == 0:
            optimizer.step()
            optimizer.zero_grad()
    return torch.stack(losses)


class Ops(TorchDispatchMode):
    """Counts the ops that run, by name."""

    def __init__(self):
        super().__init__()
        self.count = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def error(got, exact):
    return ((got.double() - exact.double()).norm() / exact.double().norm()).item()


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same(model, other):
    """Weights, gradients and scaling state, bit for bit."""
    exactly = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(model.state_dict(), other.state_dict(), **exactly)
    torch.testing.assert_close(gradients(model), gradients(other), **exactly)
    torch.testing.assert_close(meta_of(model), meta_of(other), **exactly)


def assert_state_alike(model, other, rtol=0.1):
    """The same casts were recorded at the same steps, with amaxes equal to within rounding."""
    theirs = meta_of(other)
    for name, metas in meta_of(model).items():
        for direction, ours in metas.items():
            assert ours["casts"].tolist() == theirs[name][direction]["casts"].tolist(), (name, direction)
            for field in ("amax_history", "scale"):
                assert ours[field] == pytest.approx(theirs[name][direction][field], rel=rtol), (name, direction, field)


def saved_bytes(run, exclude=()):
    """How much `run()` keeps for backward, counting each storage once."""
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = run()
    excluded = {tensor.untyped_storage().data_ptr() for tensor in exclude}
    del result
    return sum(size for address, size in sizes.items() if address not in excluded)


class SpelledOut(nn.Module):
    """A block whose norm and activation are no modules."""

    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(nn.functional.rms_norm(x, x.shape[-1:])).relu().square())
