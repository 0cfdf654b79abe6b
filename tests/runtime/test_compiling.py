"""With real Inductor, since aot_eager hides the faults that matter here."""

import cProfile
import dataclasses
import functools
import pstats

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import fp8autocast as fp8
from fp8autocast.frames import local
from fp8autocast.nn.layers import fp8_layers
from fp8autocast.quantizers.base import FastAccum, symmetric
from fp8autocast.quantizers.current import CurrentQuantizer
from tests.support.zoo import (
    RECIPES,
    WIDTH,
    assert_same,
    assert_state_alike,
    batches,
    error,
    gradients,
    llama_config,
    loss_of,
    net,
    saved_bytes,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*emulated")
saving = functools.partial(checkpoint, use_reentrant=False)


@pytest.fixture
def inductor():
    torch._dynamo.reset()
    return CompileCounterWithBackend("inductor")


def by_block(model, backend, **options):
    for layer in model.layers:
        layer.compile(backend=backend, fullgraph=True, **options)
    return model


def assert_trains_alike(eager, compiled, data, run=None, **options):
    initial = torch.cat([weight.detach().flatten() for weight in eager.parameters()])
    torch.testing.assert_close(
        train(compiled, data, run=run, **options), train(eager, data, **options), rtol=1e-2, atol=0
    )
    moved = [torch.cat([one.detach().flatten() for one in model.parameters()]) - initial for model in (compiled, eager)]
    assert error(*moved) < 0.02
    assert_state_alike(eager, compiled, rtol=0.2)


def test_whole_model_twenty_steps_with_a_spike(device, inductor):
    eager, compiled = net(device, layers=1, bias=True), net(device, layers=1, bias=True)
    assert_trains_alike(eager, compiled, batches(device), torch.compile(compiled, backend=inductor, fullgraph=True))
    assert inductor.frame_count == 1


@pytest.mark.parametrize("options", [{}, {"large": True}, {"low_memory": True}], ids=str)
def test_block_by_block_is_one_graph(device, inductor, options):
    compiled = by_block(net(device, layers=3, **options), inductor)
    assert_trains_alike(net(device, layers=3, **options), compiled, batches(device, 4))
    assert inductor.frame_count == 1


def plain_stack(device):
    """With nothing for Inductor to round differently, compiled results must be exact."""
    torch.manual_seed(1)
    return fp8.convert(torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))).to(device))


def run_outstanding(run, data, grad):
    outputs = []
    for x in data:
        with fp8.fp8_autocast(fp8.DelayedScaling(amax_history_len=2)):
            outputs.append(run(x.clone().requires_grad_()))
    for index, y in enumerate(outputs):
        y.backward(grad * 10**index)


@pytest.mark.parametrize("where", ["none", "inside", "outside", "outside_reentrant"])
def test_gradients_are_exact_after_the_scales_have_moved(device, inductor, where):
    eager, model = plain_stack(device), plain_stack(device)
    compiled = torch.compile(
        (lambda x: saving(model, x)) if where == "inside" else model, backend=inductor, fullgraph=True
    )
    run = compiled
    if where.startswith("outside"):
        run = functools.partial(checkpoint, compiled, use_reentrant=where != "outside")
    data = batches(device, 4)
    for _ in range(2):
        run_outstanding(eager, data, data[0])
        run_outstanding(run, data, data[0])
    assert_same(eager, model)
    assert inductor.frame_count <= (2 if where == "outside_reentrant" else 1)


@pytest.mark.parametrize("whole", [True, False])
def test_with_checkpointing(device, inductor, whole):
    model = net(device, saving, layers=1 if whole else 2)
    run = torch.compile(model, backend=inductor, fullgraph=True) if whole else by_block(model, inductor)
    assert_trains_alike(net(device, layers=len(model.layers)), model, batches(device, 4), run)
    assert inductor.frame_count == 1


class GradientInFP8(torch.autograd.Function):
    """As after the all-gather of a sequence-parallel layer."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return fp8.Float8Tensor.from_tensor(grad, fp8_dtype=torch.float8_e5m2)


class Dropping(torch.nn.Module):
    def __init__(self, gradient_in_fp8):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Dropout(1e-9), torch.nn.Linear(WIDTH, WIDTH))
        self.gradient_in_fp8 = gradient_in_fp8

    def forward(self, x):
        y = saving(self.body, x)
        return GradientInFP8.apply(y) if self.gradient_in_fp8 else y


# On the CPU, Inductor replaces the random op, and only aot_eager checks the versions of the tables.
@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize("case", ["plain", "low_memory", "calibrating", "gradient in FP8"])
def test_dropout_in_a_checkpoint_in_each_compiled_block(device, backend, case):
    def model():
        torch.manual_seed(1)
        blocks = torch.nn.Sequential(*(Dropping(case == "gradient in FP8") for _ in range(2)))
        return fp8.convert(blocks.to(device, torch.bfloat16), low_memory=case != "plain")

    compiled, data = model(), batches(device, 3, dtype=torch.bfloat16).requires_grad_()
    torch._dynamo.reset()
    for block in compiled:
        block.compile(backend=backend, fullgraph=True)
    assert_trains_alike(model(), compiled, data, calibrating=case == "calibrating")


def test_snapshots_share_an_address_unless_one_is_still_needed(device):
    layer = fp8.Linear(16, 16, device=device)

    def forward():
        with fp8.fp8_autocast():
            y = saving(layer, torch.ones(4, 16, device=device))
            return y, local.frame.update.snapshots[layer._fp8.scales.tables].data_ptr()

    forward()
    assert len({forward()[1] for _ in range(5)}) <= 2
    outstanding = [forward() for _ in range(7)]
    assert len({address for _, address in outstanding}) == 7


def test_dynamic_token_counts(device, inductor):
    data = [torch.randn(2, tokens, WIDTH, device=device) for tokens in (9, 16, 33, 128, 7)]
    eager, compiled = net(device), by_block(net(device), inductor, dynamic=True)
    assert_trains_alike(eager, compiled, data[:1])
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(train(compiled, data[1:]), train(eager, data[1:]), rtol=1e-2, atol=0)
    assert_state_alike(eager, compiled, rtol=0.2)


@pytest.mark.parametrize("recipe", [*RECIPES[1:], fp8.MixedRecipe("delayed", "rowwise")], ids=str)
def test_every_recipe(device, inductor, recipe):
    assert_trains_alike(net(device), by_block(net(device), inductor), batches(device, 3), recipe=recipe)
    assert inductor.frame_count == 1


@pytest.mark.parametrize("call", [None, saving])
def test_kept_weights(device, inductor, call):
    model = net(device, call, layers=1)
    run = torch.compile(model, backend=inductor, fullgraph=True)
    assert_trains_alike(net(device, layers=1), model, batches(device, 6), run, accumulate=3)
    assert inductor.frame_count == 1


def kept_bytes(model):
    casts = {cast for layer in fp8_layers(model).values() for cast in layer._fp8.scales.casts()}
    return sum(one.data.nbytes + one.data_t.nbytes for cast in casts if (one := cast.cache.buffers))


def linear_weights(model):
    return sum(layer.weight.numel() for layer in fp8_layers(model).values())


@pytest.mark.parametrize("compiled", ["whole", "by_block", "only_before"])
def test_weights_are_kept_once_and_only_in_the_model_that_runs(device, inductor, compiled):
    model, bystander = net(device), net(device)
    if compiled == "only_before":
        train(torch.compile(net(device, layers=0), backend=inductor), batches(device, 1))
    run = torch.compile(model, backend=inductor, fullgraph=True) if compiled == "whole" else None
    train(by_block(model, inductor) if compiled == "by_block" else model, batches(device, 4), run=run, accumulate=2)
    assert (kept_bytes(model), kept_bytes(bystander)) == (2 * linear_weights(model), 0)
    assert inductor.frame_count == 1


def test_a_later_model_keeps_its_weights_in_code_compiled_for_another(device, inductor):
    for _ in range(2):
        eager, model = net(device, layers=1), by_block(net(device, layers=1), inductor)
        assert_trains_alike(eager, model, batches(device, 4), accumulate=2)
    assert inductor.frame_count == 1


def test_block_inside_a_compiled_function(device, inductor):
    eager, model = plain_stack(device), plain_stack(device)

    def step(model, x):
        with fp8.fp8_autocast():
            return model(x)

    compiled = torch.compile(step, backend=inductor)
    for x in batches(device, 4):
        step(eager, x).backward(x)
        compiled(model, x).backward(x)
    assert_same(eager, model)


def test_follows_the_block_it_is_called_in(device, inductor):
    eager, model = plain_stack(device), plain_stack(device)
    compiled = torch.compile(model, backend=inductor, fullgraph=True)
    x = batches(device, 2)[0]
    for options in ({}, {"enabled": False}, {"recipe": "rowwise"}, {"calibrating": True}, {}):
        for grad in (True, False) if not options else (True,):
            with torch.set_grad_enabled(grad), fp8.fp8_autocast(**options):
                torch.testing.assert_close(compiled(x), eager(x), rtol=1e-5, atol=1e-5)
    assert_state_alike(eager, model, rtol=1e-5)


def test_a_model_that_did_not_run_is_left_alone(device, inductor):
    idle, model = plain_stack(device), plain_stack(device)
    x = batches(device, 2)[0]
    with fp8.fp8_autocast():
        y = idle(x)
    y.backward(x)
    train(model, [x], run=torch.compile(model, backend=inductor, fullgraph=True))
    assert idle[0].fp8_meta["scaling_bwd"].scale[0] == 1 != model[0].fp8_meta["scaling_fwd"].scale[0]


def test_hugging_face_layers_share_one_graph(device, inductor):
    transformers = pytest.importorskip("transformers")
    config = llama_config(3)
    results = []
    for compiled in (False, True):
        torch.manual_seed(0)
        model = fp8.convert(transformers.LlamaModel(config).to(device))
        for ids in torch.randint(32, (2, 2, 8)).to(device):
            with fp8.fp8_autocast(), torch.autocast(device.type, torch.bfloat16):
                y = (by_block(model, inductor) if compiled else model)(ids).last_hidden_state
            loss_of(y - 1).backward()
        results.append(torch.cat([grad.flatten() for grad in gradients(model).values()]))
    assert error(*results) < 0.1
    assert inductor.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("whole", [True, False])
def test_reduce_overhead_skips_no_graph(whole):
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_trees import get_container

    torch._dynamo.reset()
    counters.clear()
    model = net("cuda")
    if whole:
        compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    else:
        compiled = by_block(model, "inductor", mode="reduce-overhead")

    def run(x):
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(x)

    assert_trains_alike(net("cuda"), model, batches("cuda"), run)
    assert not counters["inductor"]["cudagraph_skips"]
    assert 2 <= get_container(0).tree_manager.new_graph_id().id <= 8


def test_a_checkpoint_inside_compiled_code_saves_memory(device):
    def kept(call):
        torch.compiler.reset()
        model, x = net(device, call, layers=1), batches(device, 2, 256)[0]
        run = torch.compile(model, backend="aot_eager_decomp_partition", fullgraph=True)
        with fp8.fp8_autocast():
            return saved_bytes(lambda: run(x), exclude=list(model.parameters()))

    assert kept(saving) < kept(None) / 4


def test_a_block_does_no_work_for_models_that_do_not_run(inductor):
    run, x = torch.compile(plain_stack("cpu"), backend=inductor, fullgraph=True), batches("cpu")[0]

    def calls_in_a_block():
        with cProfile.Profile() as profile, fp8.fp8_autocast():
            run(x)
        return pstats.Stats(profile).total_calls

    *_, alone = (calls_in_a_block() for _ in range(3))
    idle = [plain_stack("cpu") for _ in range(50)]
    assert calls_in_a_block() < alone + len(idle)


def test_compiled_code_follows_the_class_of_a_quantiser_that_is_not_ours(device):
    @dataclasses.dataclass(frozen=True)
    class Mine(CurrentQuantizer):
        pass

    class MyRecipe(fp8.TensorwiseScaling):
        quantizers = symmetric(Mine(), Mine(), Mine(), FastAccum())

    model, x = plain_stack(device), batches(device, 1)[0]
    compiled, results = torch.compile(model, backend="aot_eager", fullgraph=True), []
    for Mine.target in (property(lambda _: 448.0), property(lambda _: 300.0)):
        with fp8.fp8_autocast(MyRecipe()):
            results.append(compiled(x))
            assert torch.equal(results[-1], model(x))
    assert not torch.equal(*results)


def test_a_memory_budget_records_each_cast_once(device, inductor):
    eager, compiled = net(device, layers=1), by_block(net(device, layers=1), inductor)
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        assert_trains_alike(eager, compiled, batches(device, 3))
