import functools
import gc
import threading

import pytest
import torch
from torch.utils.checkpoint import (
    CheckpointFunction,
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import fp8autocast as fp8
from tests.support.processes import run_fresh
from tests.support.zoo import RECIPES, assert_same, batches, llama_config, loss_of, net, saved_bytes, train

both_modes = pytest.mark.parametrize("reentrant", [False, True])
pytestmark = pytest.mark.filterwarnings("ignore:.*emulated")


def stock(reentrant):
    return functools.partial(checkpoint, use_reentrant=reentrant)


@both_modes
def test_twenty_steps_with_a_spike_equal_eager(device, reentrant):
    plain, saved = net(device, bias=True), net(device, stock(reentrant), bias=True)
    assert torch.equal(train(plain, batches(device)), train(saved, batches(device)))
    assert_same(plain, saved)
    assert plain.stem.fp8_meta["scaling_fwd"].to_numpy()["overflows"][0] > 0


@both_modes
@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_every_recipe(device, recipe, reentrant):
    plain, saved = net(device, layers=1), net(device, stock(reentrant), layers=1)
    assert torch.equal(train(plain, batches(device, 2), recipe), train(saved, batches(device, 2), recipe))
    assert_same(plain, saved)


@pytest.mark.parametrize("saves", ["products", "everything"])
def test_selective_policies(device, saves):
    kept = []

    def policy(context, op, *args, **kwargs):
        if saves == "everything" or op in fp8.PRODUCT_OPS:
            kept.append(op)
            return CheckpointPolicy.MUST_SAVE
        return CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    plain, saved = net(device), net(device, functools.partial(stock(False), context_fn=contexts))
    assert torch.equal(train(plain, batches(device, 4)), train(saved, batches(device, 4)))
    assert_same(plain, saved)
    assert set(kept) & fp8.PRODUCT_OPS


@both_modes
def test_hugging_face_switch(device, reentrant):
    transformers = pytest.importorskip("transformers")
    config = llama_config(2)
    models = []
    for switch in (False, True):
        torch.manual_seed(0)
        model = fp8.convert(
            transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device)
        )
        if switch:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for ids in torch.randint(32, (3, 2, 8)).to(device):
            with fp8.fp8_autocast():
                loss = model(ids, labels=ids).loss
            loss.backward()
        models.append(model)
    assert_same(*models)


def outstanding(model, data, order, run=None):
    losses = []
    for x in data:
        if run:
            losses.append(loss_of(run(model, x.clone().requires_grad_())))
            continue
        with fp8.fp8_autocast():
            losses.append(loss_of(model(x)))
    for index in order:
        losses[index].backward()
    return model


@both_modes
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_several_forwards_before_their_backwards(device, reentrant, order):
    data = batches(device, 3)
    assert_same(outstanding(net(device), data, order), outstanding(net(device, stock(reentrant)), data, order))


@both_modes
@pytest.mark.parametrize("inner_reentrant", [False, True])
def test_nested(device, reentrant, inner_reentrant):
    def nested(layer, x):
        return stock(reentrant)(lambda x: stock(inner_reentrant)(layer, x * 1) * 1, x)

    data = batches(device, 3)
    assert_same(outstanding(net(device), data, (1, 0, 2)), outstanding(net(device, nested), data, (1, 0, 2)))


@both_modes
def test_blocks_inside_the_checkpointed_function(device, reentrant):
    def body(model, x):
        with fp8.fp8_autocast():
            x = model(x)
        with fp8.fp8_autocast(fp8.DelayedScaling(margin=1)):
            x = model(x.tanh() * 7)
        return x.sin()

    data = batches(device, 3)
    plain = outstanding(net(device, layers=1), data, (0, 2, 1), body)
    saved = outstanding(net(device, layers=1), data, (0, 2, 1), lambda model, x: stock(reentrant)(body, model, x))
    assert_same(plain, saved)


@both_modes
@pytest.mark.parametrize("other", [{"recipe": "rowwise"}, {"enabled": False}, {"calibrating": True}])
@pytest.mark.filterwarnings("ignore:No FP8 layer")
def test_backward_inside_another_block(device, reentrant, other):
    models = net(device), net(device, stock(reentrant))
    for model in models:
        for x in batches(device, 3):
            with fp8.fp8_autocast():
                loss = loss_of(model(x))
            with fp8.fp8_autocast(**other):
                loss.backward()
    assert_same(*models)


@both_modes
def test_a_high_precision_pass_is_recomputed_in_high_precision(device, reentrant):
    plain, saved = net(device), net(device, stock(reentrant))
    x = batches(device, 2)[0]
    loss_of(plain(x)).backward()
    loss = loss_of(saved(x))
    with pytest.warns(fp8.FP8Warning), fp8.fp8_autocast():
        loss.backward()
    assert_same(plain, saved)


@both_modes
def test_backward_on_another_thread(device, reentrant):
    models = net(device), net(device, stock(reentrant))
    for model in models:
        for x in batches(device, 3):
            with fp8.fp8_autocast():
                thread = threading.Thread(target=loss_of(model(x)).backward)
            thread.start()
            thread.join()
    assert models[1].stem.weight.grad is not None
    assert_same(*models)


@both_modes
def test_checkpoint_between_a_norm_and_its_reader(device, reentrant):
    def split(layer, x):
        x = x + stock(reentrant)(layer.mixer, layer.first(x))
        return x + stock(reentrant)(layer.ffn, layer.second(x))

    def detached_from_origin(layer, x):
        x = x + layer.mixer(layer.first(x).clone())
        return x + layer.ffn(layer.second(x).clone())

    plain, saved = net(device, detached_from_origin), net(device, split)
    assert torch.equal(train(plain, batches(device, 3)), train(saved, batches(device, 3)))
    assert_same(plain, saved)


@both_modes
def test_kept_weights_keep_their_original_scale(device, reentrant):
    plain, saved = net(device), net(device, stock(reentrant))
    data = batches(device, 6)
    assert torch.equal(train(plain, data, accumulate=3), train(saved, data, accumulate=3))
    assert_same(plain, saved)


@both_modes
def test_memory_is_really_saved(device, reentrant):
    x = batches(device, 2, tokens=256)[0]

    def kept(model):
        with fp8.fp8_autocast():
            return saved_bytes(lambda: model(x), exclude=list(model.parameters()))

    assert kept(net(device, stock(reentrant))) < kept(net(device)) / 4


@both_modes
def test_forwards_without_backward_do_not_accumulate(device, reentrant):
    layer, x = fp8.Linear(16, 16, device=device), torch.randn(4, 16, device=device, requires_grad=True)
    recipe = fp8.DelayedScaling(amax_history_len=2)

    def objects_after(forwards):
        for _ in range(forwards):
            with fp8.fp8_autocast(recipe):
                stock(reentrant)(layer, x)
        gc.collect()
        return len(gc.get_objects()), torch.cuda.memory_allocated() if x.is_cuda else 0

    before, after = objects_after(10), objects_after(1000)
    assert after[0] < before[0] + 100 and after[1] <= before[1]


def test_another_librarys_checkpoint_is_refused(device):
    class Foreign(torch.autograd.Function):
        @staticmethod
        def forward(ctx, layer, x):
            ctx.layer, ctx.x = layer, x.detach().requires_grad_()
            return layer(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                ctx.layer(ctx.x).backward(grad)
            return None, ctx.x.grad

    model, x = net(device, Foreign.apply), batches(device, 2)[0]
    with pytest.raises(fp8.StateError, match=r"torch\.utils\.checkpoint"):
        train(model, [x])
    loss_of(model(x)).backward()  # in high precision there is nothing to get wrong


def test_a_function_that_opens_an_extra_block_when_recomputed_is_refused(device):
    layer, calls = fp8.Linear(16, 16, device=device), []

    def body(x):
        calls.append(1)
        for _ in calls:
            with fp8.fp8_autocast():
                x = layer(x)
        return x

    y = stock(True)(body, torch.randn(4, 16, device=device, requires_grad=True))
    with pytest.raises(fp8.StateError, match="same path"):
        y.sum().backward()


def test_a_subclass_of_torchs_checkpoint_runs_its_own_forward():
    class Doubling(CheckpointFunction):
        @staticmethod
        def forward(ctx, *args):
            return 2 * CheckpointFunction.forward(ctx, *args)

    fp8.Linear(16, 16)
    assert Doubling.apply(torch.neg, False, torch.ones((), requires_grad=True)) == -2


FROZEN_BASE = """
import sys, torch, fp8autocast as fp8
from torch.utils.checkpoint import checkpoint
if sys.argv[1] == "freeze":
    model = torch.nn.Sequential(torch.nn.RMSNorm(32, 1e-6), torch.nn.Linear(32, 32))
    fp8.quantize_model_fp8(model)
    torch.save(fp8.convert(model), sys.argv[2])
else:
    model = torch.load(sys.argv[2], weights_only=False)
x = torch.randn(16, 32, requires_grad=True)
checkpoint(fp8.fp8_autocast()(model), x, use_reentrant=False).sum().backward()
assert x.grad.any()
"""


def test_a_frozen_model_is_recomputed_in_a_process_that_has_no_other_fp8_layer(tmp_path):
    for how in ("freeze", "unpickle"):
        run_fresh(FROZEN_BASE, how, tmp_path / "model.pt")
