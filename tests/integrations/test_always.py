import copy
import inspect
import io
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.utils.checkpoint import checkpoint

import fp8autocast as fp8
from fp8autocast.integrations import always_fp8
from tests.support.integrations import assert_same_run, batch, casts, mlp
from tests.support.paths import ROOT


def train(model, call, steps, device="cpu"):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in steps:
        call(batch(step).to(device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def in_block(model, recipe=None):
    return fp8.fp8_autocast(recipe)(lambda x: model(x))


def test_importing_needs_no_optional_package():
    code = (
        "import sys; from fp8autocast.integrations import always_fp8, torchtitan_legacy, transformer_engine; "
        "print({'transformers', 'accelerate', 'lightning', 'torchtitan', 'transformer_engine'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.strip() == "set()", done.stderr


@pytest.mark.parametrize("recipe", [None, "rowwise", fp8.DelayedScaling(margin=1, amax_history_len=2)])
def test_equals_a_block_around_each_call(recipe, device):
    ours, theirs = always_fp8(mlp().to(device), recipe), fp8.convert(mlp().to(device))
    train(ours, ours, range(3), device)
    train(theirs, in_block(theirs, recipe), range(3), device)
    assert_same_run(ours, theirs)


def test_resumes(tmp_path):
    whole, first, second = (always_fp8(mlp()) for _ in range(3))
    train(whole, whole, range(4))
    train(first, first, range(2))
    fp8.save_meta(first, tmp_path / "meta.npz")
    second.load_state_dict(first.state_dict())
    fp8.load_meta(second, tmp_path / "meta.npz")
    train(second, second, range(2, 4))
    assert_same_run(second, whole)


def test_an_open_block_decides():
    model, x = always_fp8(mlp()), batch(0)
    with fp8.fp8_autocast(enabled=False):
        assert torch.equal(model(x), mlp()(x))
    with fp8.fp8_autocast(calibrating=True):
        assert torch.equal(model(x), mlp()(x))
    assert not torch.equal(model(x), mlp()(x))


def test_second_call_replaces_the_recipe():
    model = always_fp8(always_fp8(mlp(), "delayed"), "rowwise")
    assert torch.equal(model(batch(0)), in_block(fp8.convert(mlp()), "rowwise")(batch(0)))
    always_fp8(model, "tensorwise")
    assert torch.equal(model(batch(0)), in_block(fp8.convert(mlp()), "tensorwise")(batch(0)))


def test_keeps_an_earlier_conversion_and_the_signature():
    model = always_fp8(fp8.convert(mlp(), skip="2"))
    assert [layer.fp8 for layer in fp8.summary(model).layers] == [True, False]
    assert inspect.signature(model.forward) == inspect.signature(mlp().forward)
    assert model.state_dict().keys() == mlp().state_dict().keys()


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_runs_its_own_layers(duplicate):
    model = always_fp8(mlp())
    twin = duplicate(model)
    twin(batch(0))
    assert (casts(model), casts(twin)) == (0, 1)


def test_an_interrupt_closes_the_block():
    class Interrupted(nn.Sequential):
        def forward(self, x):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        always_fp8(Interrupted(nn.Linear(32, 32)))(batch(0))
    assert fp8.get_global_fp8_state().depth == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_whole_model_under_checkpoint(reentrant):
    ours, plain = always_fp8(mlp()), always_fp8(mlp())
    train(ours, lambda x: checkpoint(ours, x.requires_grad_(), use_reentrant=reentrant), range(3))
    train(plain, plain, range(3))
    assert_same_run(ours, plain)


@pytest.mark.parametrize("compiled_first", [True, False])
def test_with_torch_compile(compiled_first):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def forward(self, x):
            return self.body(x)

    torch.compiler.reset()
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    model, eager = fp8.convert(Outer()), always_fp8(Outer())
    if compiled_first:
        call = always_fp8(torch.compile(model, backend=backend, fullgraph=True))
    else:
        call = torch.compile(always_fp8(model), backend=backend)
    train(model, call, range(3))
    train(eager, eager, range(3))
    assert len(graphs) == 1
    assert_same_run(model, eager)


@pytest.mark.parametrize("arguments", [{"recipe": "fp4"}, {"group": "world"}])
def test_bad_arguments_leave_the_model_alone(arguments):
    model = mlp()
    with pytest.raises(fp8.RecipeError):
        always_fp8(model, **arguments)
    assert type(model[0]) is nn.Linear and "forward" not in vars(model)


def test_a_model_without_linear_layers_is_an_error():
    with pytest.raises(fp8.ConversionError, match="No layer"):
        always_fp8(nn.Conv1d(2, 2, 1))


def weight_casts(model, micro_batches, **options):
    """How often the first weight is cast in three steps, and the weights that they end with."""
    call = always_fp8(model, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(3):
        for index in range(micro_batches):
            call(batch(3 * step + index)).square().mean().backward()
            with torch.no_grad():
                call(batch(0))
        optimizer.step()
        optimizer.zero_grad()
    return model[0].fp8_meta["scaling_fwd"].to_numpy()["casts"][1], model[0].weight


def test_weights_are_cached_only_on_request():
    (cached, weight), (by_default, expected) = weight_casts(mlp(), 3, keep_weights=True), weight_casts(mlp(), 3)
    assert (cached, by_default) == (3, 9)
    torch.testing.assert_close(weight, expected, rtol=0, atol=1e-4)
    with pytest.raises(fp8.RecipeError, match="keep_weights='yes'"):
        always_fp8(mlp(), keep_weights="yes")


def test_a_converted_model_that_trains_outside_any_block_is_told_once():
    model, unrelated = fp8.convert(mlp()), fp8.convert(mlp())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(model, in_block(model), range(2))
        train(model, fp8.fp8_autocast(enabled=False)(lambda x: model(x)), range(1))
        train(plain := mlp(), lambda x: plain(x) - unrelated(x).detach(), range(1))
        get_optimizer_state_dict(unrelated, torch.optim.AdamW(unrelated.parameters()))  # steps with zeros
        assert not caught
        train(model, model, range(3))
    assert len(caught) == 1 and "Sequential is converted, but a training step ran without FP8" in str(caught[0].message)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_holds_for_the_models_within_and_for_generation(lora):
    pytest.importorskip("accelerate")
    from tests.support.trainer import TOKENS, llama

    model, seen = always_fp8(llama(lora)), []
    causal = model.get_base_model() if lora else model
    causal.model.layers[0].register_forward_pre_hook(lambda *_: seen.append(fp8.FP8State().depth))
    for part in (model, causal, causal.model):
        part(TOKENS)
    model.generate(input_ids=TOKENS[:1], max_new_tokens=1)
    assert seen == [1] * 4
