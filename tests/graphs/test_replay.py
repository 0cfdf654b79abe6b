"""`convert(cuda_graphs=True)` against the same model without it, bit for bit."""

import copy
import functools
import gc
import random
import types
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8autocast as fp8
from fp8autocast.graphs import cache
from tests.support.graphs import replays, runner_of
from tests.support.language_models import with_lora
from tests.support.zoo import RECIPES, WIDTH, Net, assert_same, batches, gradients, loss_of, net, train

pytestmark = pytest.mark.filterwarnings("ignore:.*emulated", "error:cuda_graphs=True")
CHECKPOINTS = [None, *(functools.partial(checkpoint, use_reentrant=mode) for mode in (False, True))]
GAIN = 1.0


def pair(device, *args, **options):
    return net(device, *args, **options), net(device, *args, cuda_graphs=True, **options)


def twins(build, device):
    models = []
    for graphed in (False, True):
        torch.manual_seed(1)
        models.append(fp8.convert(build().to(device), cuda_graphs=graphed))
    return models


def forward(model, *args, **kwargs):
    with fp8.fp8_autocast():
        return model(*args, **kwargs)


def step(model, x):
    loss_of(y := forward(model, x)).backward()
    return y.detach()


def both(models, action):
    """Runs it on each model with the same random numbers, and compares all that it gives and leaves."""
    results = []
    for model in models:
        torch.manual_seed(2)
        results.append(action(model))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert_same(*models)


@pytest.mark.parametrize("accumulate", [None, 3])
@pytest.mark.parametrize("call", CHECKPOINTS)
def test_training_with_a_spike(graphs, call, accumulate):
    models, data = pair(graphs, call, bias=True, dtype=torch.bfloat16), batches(graphs, 7, dtype=torch.bfloat16)
    both(models, lambda model: train(model, data, accumulate=accumulate))
    assert replays(models[1]) == 6 and runner_of(models[1]).graphs.captures == 1
    assert fp8.summary(models[1]).features["cuda_graphs"] == "on"


@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_every_recipe(graphs, recipe):
    both(models := pair(graphs, layers=1), lambda model: train(model, batches(graphs, 3), recipe))
    assert replays(models[1]) == 2


def test_float32_weights_under_autocast_follow_the_optimizer(graphs):
    def run(model):
        return train(model, batches(graphs, 4), run=torch.autocast(graphs.type, torch.bfloat16)(model), lr=0.1)

    models = twins(lambda: nn.Sequential(Net(1), nn.Conv1d(32, 32, 1)), graphs)
    with torch.backends.cudnn.flags(deterministic=True):
        both(models, run)
    assert replays(models[1]) == 3


def test_export_tensors_rounds_as_the_last_replay_did(graphs):
    def run(model):
        for x in batches(graphs, 3):
            with torch.no_grad():
                forward(model, x)
            with torch.autocast(graphs.type, torch.bfloat16):
                step(model, x)
        return dict(fp8.export_tensors(model))

    both(models := pair(graphs, layers=1), run)
    assert replays(models[1]) == 2


@pytest.mark.parametrize("call", CHECKPOINTS)
def test_dropout_draws_what_the_eager_call_would(graphs, call):
    if call and graphs.type == "cpu":
        pytest.skip("the imitation cannot set the generator's state within a graph")
    models = twins(lambda: with_lora(Net(2, call=call), ["a", "w1", "w2"], lora_dropout=0.3), graphs)
    x = batches(graphs)[0].requires_grad_()
    both(models, lambda model: [step(model, x) for _ in range(4)])
    assert replays(models[1]) == 3 and not torch.equal(step(models[1], x), step(models[1], x))


def test_shapes_share_the_gradients_and_only_those_that_recur_are_captured(graphs):
    models, x = pair(graphs, layers=1), batches(graphs)[0]
    both(models, lambda model: [step(model, x[:rows]) for rows in (32, 16, 32, 7, 16, 32, 16, 1)])
    assert (replays(models[1]), runner_of(models[1]).graphs.captures) == (4, 2)


@pytest.mark.parametrize("zero_grad", ["to none", "to zero", "replaced", "some to none"])
def test_results_and_gradients_that_the_user_holds_are_never_overwritten(graphs, zero_grad):
    def run(model):
        held = []
        for x in batches(graphs, 5):
            held += [step(model, x.requires_grad_()), x.grad, *gradients(model).values()]
            for index, weight in enumerate(model.parameters()):
                if zero_grad == "to zero":
                    weight.grad.zero_()
                elif zero_grad != "some to none" or index % 2:
                    weight.grad = torch.ones_like(weight) if zero_grad == "replaced" else None
        return held

    both(models := pair(graphs, layers=1), run)
    assert replays(models[1]) == 4


def test_gradients_stay_in_their_buffers(graphs):
    model, addresses = net(graphs, layers=1, cuda_graphs=True), []
    for x in batches(graphs, 4):
        step(model, x), step(model, x)
        addresses.append([grad.data_ptr() for grad in gradients(model).values()])
        model.zero_grad()
    assert addresses[1] == addresses[2] == addresses[3]


def test_hooks_and_autograd_grad_get_each_calls_own_gradient(graphs):
    def run(model):
        seen, totals, weight, data = [], [], model.layers[0].mixer.b.weight, batches(graphs, 3)
        step(model, data[0]), step(model, data[0])
        weight.register_hook(seen.append)
        model.stem.weight.register_post_accumulate_grad_hook(lambda one: totals.append(one.grad.clone()))
        step(model, data[1])
        seen += torch.autograd.grad(loss_of(forward(model, data[2])), list(model.parameters()))
        return seen + totals

    both(models := pair(graphs, layers=1), run)
    assert replays(models[1]) == 3


class Tunable(nn.Module):
    class_gain = 1.0

    def __init__(self):
        super().__init__()
        self.net, self.slot, self.drop = Net(1), nn.Identity(), nn.Dropout(0.5)
        self.gain, self.config, self.gains = 1.0, types.SimpleNamespace(gain=1.0), {"a": [1.0]}
        self.register_buffer("shift", torch.zeros(1))

    def forward(self, x, gain=1.0):
        gain = gain * self.gain * self.class_gain * self.config.gain * self.gains["a"][0] * GAIN
        return self.drop(self.slot(self.net(x))) * gain + self.shift


CHANGES = [
    "model.gain = 2.0",
    "model.config.gain = 2.0",
    "model.gains['a'][0] = 2.0",
    "patch.setattr(Tunable, 'class_gain', 2.0)",
    "patch.setitem(globals(), 'GAIN', 2.0)",
    "patch.setattr(nn.Identity, 'forward', lambda self, x: -x)",
    "model.eval()",
    "model.drop.p = 0.1",
    "model.slot = nn.Tanh()",
    "model.slot.forward = torch.neg",
    "model.shift.fill_(3)",
    "model.shift = model.shift + 3",
    "model.net.stem.requires_grad_(False)",
    "model.net.stem.weight.data = -model.net.stem.weight.data",
    "model.net.stem.weight.data.neg_()",
    "model.net.stem.weight = nn.Parameter(-model.net.stem.weight.detach())",
    "fp8.set_recipe(model, 'stem', 'rowwise')",
    "with_lora(model, ['stem'])",
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_mid_run_is_followed(graphs, change):
    def run(model):
        results = [step(model, x) for x in batches(graphs, 2)]
        with pytest.MonkeyPatch.context() as patch:
            exec(change, globals(), {"model": model, "patch": patch})
            return results + [step(model, x) for x in batches(graphs, 3)]

    both(models := twins(Tunable, graphs), run)
    assert replays(models[1]) >= 2


def test_an_equal_value_keeps_the_graphs_and_another_argument_does_not_use_them(graphs):
    def run(model):
        x, results = batches(graphs)[0], []
        for gain in (1.0, 1.0, 1.0, 2.0):
            model.gains = {"a": [float("1")]}
            results.append(forward(model, x, gain=gain).detach())
        return results

    both(models := twins(Tunable, graphs), run)
    assert (replays(models[1]), runner_of(models[1]).graphs.captures) == (2, 1)


def test_a_hook_runs_on_every_call_and_is_warned_of_once(graphs):
    model, x, seen = net(graphs, layers=1, cuda_graphs=True), batches(graphs)[0], []
    step(model, x), step(model, x)
    with model.stem.register_forward_hook(lambda *_: seen.append(1)), pytest.warns(fp8.FP8Warning) as caught:
        [step(model, x) for _ in range(3)]
        assert fp8.summary(model).features["cuda_graphs"] == "off: a Linear has a hook"
    step(model, x), step(model, x)
    assert (len(seen), len(caught), replays(model)) == (3, 1, 1)


class Statement(nn.Module):
    def __init__(self, source, device):
        super().__init__()
        self.layer, self.calls, self.log = nn.Linear(WIDTH, WIDTH), 0, []
        self.norm, self.outside = nn.BatchNorm1d(WIDTH), [torch.ones(1, device=device, requires_grad=True)]
        self.code = compile(source, "<statement>", "exec")

    def forward(self, x):
        names = {"self": self, "x": x, "h": self.layer(x), "torch": torch, "random": random}
        exec(self.code, names)
        return names["h"]


UNCAPTURABLE = {
    "h = -h if h.sum() > 0 else h": "waits for the GPU",
    "h = h[h[:, 0] > 0]": "waits for the GPU",
    "self.calls += 1; h = h * self.calls": "recurred",
    "self.log.append(len(self.log))": "recurred",
    "h = h * (1 + random.Random.random(random._inst) // 2)": "random numbers",
    "x.add_(1)": "in place",
    "h = h * self.outside[0]": "neither an argument nor",
}
ON_GPU_ONLY = {
    "h = h * torch.tensor([2.0], device=h.device)": "copies between|capturing it failed",
    "torch.cuda.synchronize()": "capturing it failed",
}


@pytest.mark.parametrize("source", [*UNCAPTURABLE, *[pytest.param(one, marks=pytest.mark.gpu) for one in ON_GPU_ONLY]])
def test_what_cannot_be_captured_runs_eagerly_and_summary_says_why(graphs, source):
    if source in ON_GPU_ONLY and graphs.type == "cpu":
        pytest.skip("only CUDA refuses it")
    models = twins(lambda: Statement(source, graphs), graphs)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fp8.FP8Warning)
        both(
            models,
            lambda model: [
                [step(model, x.clone()) for x in batches(graphs, 4)],
                model.outside[0].grad,
                torch.rand(3, device=graphs),
            ],
        )
    assert (models[0].calls, models[0].log) == (models[1].calls, models[1].log) and not replays(models[1])
    with pytest.raises(ValueError, match=(UNCAPTURABLE | ON_GPU_ONLY)[source]):
        raise ValueError(fp8.summary(models[1]).features["cuda_graphs"])
    both(pair(graphs, layers=0), lambda model: train(model, batches(graphs, 3)))


def test_a_batch_norm_counts_each_call_once(graphs):
    both(
        models := twins(lambda: Statement("h = self.norm(h)", graphs), graphs),
        lambda model: train(model, batches(graphs, 4)),
    )
    assert replays(models[1]) == 3 and models[1].norm.num_batches_tracked == 4


def test_two_forwards_before_a_backward_and_one_that_never_gets_any(graphs):
    def run(model):
        a, b, c = batches(graphs, 3)
        step(model, a)
        first, second = forward(model, b), forward(model, c)
        loss_of(first).backward(), loss_of(second).backward()
        forward(model, a)
        with pytest.raises(ZeroDivisionError), fp8.fp8_autocast():
            model(c), 1 / 0
        return [first.detach(), second.detach(), step(model, b)]

    both(models := pair(graphs, layers=1), run)
    assert replays(models[1]) == 4


def test_a_second_backward_pass_recomputes(graphs):
    def run(model):
        a, b = (one.requires_grad_() for one in batches(graphs, 2))
        step(model, a), model.zero_grad()
        y = forward(model, b)
        y.sum().backward(retain_graph=True), model.zero_grad()
        step(model, a), model.zero_grad()
        loss_of(y).backward()
        return b.grad

    both(models := twins(Tunable, graphs), run)
    assert replays(models[1]) == 2


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, 16), nn.Linear(WIDTH, 32)

    def forward(self, x):
        return {"a": self.a(x), "b": (self.b(x), x.argmax(1)), "name": "heads"}


def test_a_head_outside_the_loss_gets_no_gradient(graphs):
    models = twins(TwoHeads, graphs)
    both(models, lambda model: [loss_of(forward(model, x)["a"]).backward() for x in batches(graphs, 4)])
    assert models[1].b.weight.grad is None and replays(models[1]) == 3


def test_a_parameter_that_changes_before_backward_raises(graphs):
    model, x = net(graphs, layers=1, cuda_graphs=True), batches(graphs)[0]
    step(model, x)
    y = forward(model, x)
    with torch.no_grad():
        model.stem.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_graphs_are_bounded_and_are_freed_with_their_model(graphs, monkeypatch):
    monkeypatch.setattr(cache, "MAX_GRAPHS", 2)
    model, x = net(graphs, layers=0, cuda_graphs=True), batches(graphs)[0]
    with pytest.warns(fp8.FP8Warning, match="too often"):
        for rows in [*range(1, 17)] * 2:
            step(model, x[:rows])
            assert len(runner_of(model).graphs.graphs) <= 2
    assert 2 < runner_of(model).graphs.captures < 16
    step(model := net(graphs, layers=0, cuda_graphs=True), x), step(model, x)
    found = runner_of(model).graphs
    alive = weakref.ref(next(iter(found.graphs.values())))
    del model, found
    gc.collect()
    assert alive() is None


def test_by_default_only_known_code_is_captured(graphs):
    known, unknown = (fp8.always_fp8(one.to(graphs)) for one in (nn.Sequential(nn.Linear(WIDTH, WIDTH)), Net(1)))
    for x in batches(graphs, 3):
        loss_of(known(x) + unknown(x)).backward()
    assert (replays(known), replays(unknown)) == (2, 0)
    assert "cuda_graphs=True tries it" in fp8.summary(unknown).features["cuda_graphs"]


def test_without_a_gpu_it_does_nothing():
    both(models := pair("cpu", layers=1), lambda model: train(model, batches("cpu", 3)))
    assert fp8.summary(models[1]).features["cuda_graphs"] == "off: the model is not on a GPU with FP8"


@pytest.mark.parametrize("option", [{"cuda_graphs": 1}, {"unpad": "yes"}, {"recompute": "never"}], ids=str)
def test_a_bad_option_is_refused_before_anything_changes(option):
    with pytest.raises(fp8.ConversionError, match=f"{next(iter(option))}="):
        fp8.convert(model := nn.Linear(16, 16), **option)
    assert type(model) is nn.Linear


def test_a_diffusion_transformer_is_captured_unless_its_attention_is_the_users(graphs):
    diffusers = pytest.importorskip("diffusers")
    sizes = dict(joint_attention_dim=32, pooled_projection_dim=32, attention_head_dim=64, axes_dims_rope=(16, 24, 24))
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, num_attention_heads=1, **sizes)
    eager, model = fp8.always_fp8(copy.deepcopy(model).to(graphs), cuda_graphs=False), fp8.always_fp8(model.to(graphs))

    def steps_agree(count):
        for _ in range(count):
            shapes = (2, 16, 64), (2, 8, 32), (2, 32), (2,), (16, 3), (8, 3)
            inputs = [torch.rand(shape, device=graphs) for shape in shapes]
            losses = [loss_of(one(*inputs).sample) for one in (model, eager)]
            torch.autograd.backward(losses)
            torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
            torch.testing.assert_close(model.x_embedder.weight.grad, eager.x_embedder.weight.grad, rtol=0.05, atol=1e-3)

    steps_agree(4)
    assert replays(model) >= 2
    attention = model.single_transformer_blocks[0].attn
    stock = type(attention.processor)
    attention.processor = type("Own", (stock,), {"__call__": lambda *args: stock.__call__(*args)})()
    steps_agree(1)
    assert "Own runs code of its own" in fp8.summary(model).features["cuda_graphs"]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_compiled_blocks_are_captured_unless_they_have_graphs_of_their_own(mode):
    torch.compiler.reset()
    layers = [
        nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)) for _ in "ab"
    ]
    model, outcomes = nn.Sequential(*layers).cuda(), []
    for setting in (None, False):
        twin, found = fp8.always_fp8(copy.deepcopy(model), cuda_graphs=setting), []
        for block in twin:
            block.compile(mode=mode)
        for x in batches("cuda")[:4] if mode is None else ():
            loss_of(twin(x)).backward()
            found.append([one.grad.clone() for one in twin.parameters()])
        outcomes.append(found)
        is_on = fp8.summary(twin).features["cuda_graphs"] == "on"
        assert is_on == bool(replays(twin)) == (setting is None and mode is None)
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)


def test_a_compiled_block_stays_compiled_in_a_graph_and_after_it(graphs):
    class Squashes(nn.Module):
        def forward(self, x):
            return x.tanh()

    def doubling(graph, _):
        return lambda *args: [2 * one for one in graph(*args)]

    torch.compiler.reset()
    model = fp8.always_fp8(nn.Sequential(nn.Linear(WIDTH, WIDTH), Squashes()).to(graphs), cuda_graphs=True)
    model[1].compile(backend=doubling)
    x = 100 * batches(graphs)[0]
    for _ in range(4):
        (y := model(x)).sum().backward()
        assert y.max() == 2
    with torch.no_grad():
        assert replays(model) >= 2 and model(x).max() == 2
