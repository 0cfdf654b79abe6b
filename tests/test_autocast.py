"""The block: its arguments, its stack, and what it records."""

import contextlib
import dataclasses
import enum
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fp8autocast as fp8
from tests.support.layer_steps import (
    assert_same,
    backward_state,
    forward_state,
    input_history,
    input_scale,
    peaked,
    state_of,
    step,
    two_layers,
)
from tests.support.ops import counting_ops

STATE = fp8.get_global_fp8_state()
RECIPE = fp8.DelayedScaling(margin=1)
pytestmark = pytest.mark.filterwarnings("ignore:No FP8 layer ran")


@pytest.fixture
def layer(device):
    return fp8.Linear(16, 16, device=device)


def present():
    return STATE.depth, STATE.is_fp8_enabled(), STATE.is_fp8_calibration(), STATE.get_fp8_recipe()


def is_high_precision(layer, x):
    return torch.equal(layer(x), F.linear(x, layer.weight, layer.bias))


@pytest.mark.parametrize(
    ("args", "kwargs", "enabled", "calibrating", "recipe"),
    [
        ((), {}, True, False, fp8.DelayedScaling()),
        ((RECIPE,), {}, True, False, RECIPE),
        ((), {"recipe": RECIPE, "enabled": False}, False, False, RECIPE),
        ((), {"enabled": True, "fp8_recipe": RECIPE, "fp8_group": None}, True, False, RECIPE),
        ((True,), {"fp8_recipe": RECIPE, "amax_reduction_group": None}, True, False, RECIPE),
        ((False,), {}, False, False, fp8.DelayedScaling()),
        ((RECIPE,), {"calibrating": True}, False, True, RECIPE),
        ((RECIPE,), {"calibrating": True, "enabled": True}, True, True, RECIPE),
        (("rowwise",), {}, True, False, fp8.RowwiseScaling()),
    ],
)
def test_spellings(layer, device, args, kwargs, enabled, calibrating, recipe):
    with fp8.fp8_autocast(*args, **kwargs):
        assert present() == (1, enabled, calibrating, recipe)
        assert STATE.get_fp8_group() is None
        assert is_high_precision(layer, peaked(8, device)) != enabled
    assert input_history(layer) == ([8] if (enabled or calibrating) and recipe.delayed else [])


@pytest.mark.parametrize("spelling", ["group", "fp8_group", "amax_reduction_group"])
def test_spellings_of_the_group(spelling):
    group = torch.distributed.ProcessGroup(torch.distributed.HashStore(), 0, 1)
    with torch.no_grad(), fp8.fp8_autocast(**{spelling: group}), fp8.fp8_autocast():
        assert STATE.get_fp8_group() is group
    assert STATE.get_fp8_group() is None


def transformer_engine_recipe(name="DelayedScaling", fp8_format="E4M3", **fields):
    """Shaped like theirs, which cannot be imported without a GPU."""
    fields["fp8_format"] = enum.Enum("Format", ["E4M3", "E5M2", "HYBRID"])[fp8_format]
    return type(name, (), {"__module__": "transformer_engine.common.recipe", **fields})()


def test_transformer_engines_recipes_are_translated():
    fields = {"margin": 2, "amax_history_len": 16, "amax_compute_algo": "most_recent", "reduce_amax": False}
    with fp8.fp8_autocast(True, fp8_recipe=transformer_engine_recipe(**fields)):
        assert STATE.get_fp8_recipe() == fp8.DelayedScaling(fp8_format=fp8.Format.E4M3, **fields)
    with fp8.fp8_autocast(transformer_engine_recipe("Float8CurrentScaling", "HYBRID")):
        assert STATE.get_fp8_recipe() == fp8.TensorwiseScaling()


def casting(name, **settings):
    return transformer_engine_recipe(name, fp8_quant_fwd_weight=SimpleNamespace(**settings))


def test_transformer_engines_present_spelling_has_its_order_and_defaults():
    with fp8.autocast(enabled=True, recipe=casting("Float8BlockScaling", power_2_scale=True, amax_epsilon=0.0)):
        assert STATE.is_fp8_enabled() and STATE.get_fp8_recipe() == fp8.BlockwiseScaling()
        with fp8.autocast(False, True, RECIPE):
            assert not STATE.is_fp8_enabled() and STATE.is_fp8_calibration() and STATE.get_fp8_recipe() == RECIPE
        with fp8.autocast(calibrating=True):
            assert STATE.is_fp8_enabled()
    with pytest.raises(fp8.RecipeError, match="recipe="):
        fp8.autocast(RECIPE)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((fp8.DelayedScaling,), {}, "not a recipe"),
        ((1,), {}, "recipe=1"),
        (("delay",), {}, "'delay'.*delayed, tensorwise"),
        ((RECIPE,), {"fp8_recipe": RECIPE}, "recipe and fp8_recipe"),
        ((True,), {"enabled": False}, "same argument"),
        ((), {"enabled": "no"}, "enabled='no'"),
        ((), {"calibrating": None}, "calibrating=None"),
        ((), {"group": "world"}, "group='world'"),
        ((), {"group": 1, "fp8_group": 2}, "group and fp8_group"),
        ((), {"is_first_microbatch": torch.ones(2)}, "is_first_microbatch"),
        ((transformer_engine_recipe(fp8_dpa=True),), {}, "fp8_dpa=True"),
        ((casting("Float8CurrentScaling", amax_epsilon=1e-6),), {}, "fp8_quant_fwd_weight.amax_epsilon=1e-06"),
        ((casting("Float8CurrentScaling", power_2_scale=True),), {}, "power_2_scale=True"),
        ((casting("Float8BlockScaling", power_2_scale=False),), {}, "power_2_scale=False"),
        ((transformer_engine_recipe(fp8_format="E5M2"),), {}, "fp8_format"),
    ],
)
def test_wrong_arguments_open_nothing(args, kwargs, message):
    before = present(), STATE.get_autocast_id()
    with pytest.raises(fp8.RecipeError, match=message), fp8.fp8_autocast(*args, **kwargs):
        pass
    assert (present(), STATE.get_autocast_id()) == before


def test_the_default_recipe_and_that_it_is_frozen():
    recipe = fp8.DelayedScaling()
    assert recipe == fp8.DelayedScaling(0, fp8.Format.HYBRID, 1024, "max", None, True, True)
    assert (recipe.fast_accum_fprop, recipe.fast_accum_dgrad, recipe.fast_accum_wgrad) == (None, False, False)
    assert fp8.DelayedScaling(amax_history_len=np.int64(1024)) == recipe == fp8.recipe_from_name("delayed")
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.margin = 1


WRONG_FIELDS = {
    "margin": [-1, 0.5, 200, "1", True, None, float("nan")],
    "fp8_format": ["HYBRID", torch.float8_e4m3fn, None],
    "amax_history_len": [0, -4, 16.0, 10**12, None],
    "amax_compute_algo": ["mean", None, ["max"]],
    "scaling_factor_compute_algo": ["max", 1],
    "reduce_amax": [None, "False"],
    "guard": ["off", 0],
    "fast_accum_wgrad": [None],
}


@pytest.mark.parametrize(("field", "value"), [(field, one) for field, values in WRONG_FIELDS.items() for one in values])
def test_a_wrong_field_is_shown_with_a_remedy(field, value):
    with pytest.raises(fp8.RecipeError) as caught:
        fp8.DelayedScaling(**{field: value})
    assert f"{field}={value!r}" in str(caught.value) and "; pass " in str(caught.value)
    assert isinstance(caught.value, ValueError) and isinstance(caught.value, fp8.FP8Error)


def test_every_recipe_has_its_name():
    names = "delayed", "tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8"
    assert len({fp8.recipe_from_name(name) for name in names}) == 6


def test_each_level_is_restored(layer, device):
    x, inner = peaked(8, device), fp8.DelayedScaling(margin=3)
    outside = present()
    with fp8.fp8_autocast(RECIPE):
        with fp8.fp8_autocast(enabled=False):
            with pytest.raises(KeyError), fp8.fp8_autocast(inner):
                assert present() == (3, True, False, inner)
                raise KeyError
            assert present() == (2, False, False, RECIPE) and is_high_precision(layer, x)
        assert present() == (1, True, False, RECIPE) and not is_high_precision(layer, x)
    assert present() == outside == (0, False, False, fp8.DelayedScaling())
    assert input_scale(layer) == 28


def test_an_enabled_block_inside_a_disabled_one_updates_at_the_outer_exit(layer, device):
    with fp8.fp8_autocast(enabled=False):
        layer(peaked(100, device))
        for amax in (8, 2):
            with fp8.fp8_autocast(RECIPE):
                layer(peaked(amax, device))
        assert input_scale(layer) == 1
    assert (input_scale(layer), input_history(layer)) == (28, [8])


def test_each_layer_follows_the_recipe_it_ran_under(device):
    model = two_layers(device)
    with fp8.fp8_autocast():
        model[0](peaked(8, device))
        with fp8.fp8_autocast(RECIPE):
            model[2](peaked(8, device, (16, 32)))
    assert (input_scale(model[0]), input_scale(model[2])) == (56, 28)


def test_only_outermost_blocks_are_counted():
    start, block = STATE.get_autocast_id(), fp8.fp8_autocast()
    for _ in range(2):
        with block, block:
            assert STATE.depth == 2
    assert (STATE.get_autocast_id(), STATE.depth) == (start + 2, 0)


def test_a_block_decorates_a_function(layer, device):
    forward = fp8.fp8_autocast()(lambda x: layer(x))
    for amax in (2, 8):
        forward(peaked(amax, device))
    assert input_history(layer) == [2, 8]


@pytest.mark.parametrize("exception", [ValueError, KeyboardInterrupt])
def test_an_exception_discards_forward_amaxes_and_keeps_pending_gradients(layer, device, exception):
    step(layer, peaked(2, device), peaked(4, device))
    with pytest.raises(exception), fp8.fp8_autocast():
        layer(peaked(1000, device))
        raise exception
    assert (STATE.depth, input_scale(layer), input_history(layer)) == (0, 224, [2])
    step(layer, peaked(8, device))
    assert (input_scale(layer), backward_state(layer)["scale"][0]) == (56, 57344 / 4)


def test_an_exception_in_an_inner_block_discards_only_its_own_amaxes(layer, device):
    with fp8.fp8_autocast():
        layer(peaked(8, device))
        with pytest.raises(KeyError), fp8.fp8_autocast():
            layer(peaked(1000, device))
            raise KeyError
    assert input_history(layer) == [8]


@pytest.mark.parametrize("gradients_off", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [True, False])
def test_validation_leaves_no_trace(layer, device, gradients_off, training):
    step(layer, peaked(2, device))
    before, x = state_of(layer), peaked(1000, device)
    with gradients_off(), fp8.fp8_autocast(fp8.DelayedScaling(amax_history_len=2)):
        torch.testing.assert_close(layer.train(training)(x), F.linear(x, layer.weight, layer.bias), atol=80, rtol=0)
    assert_same(state_of(layer), before)
    step(layer.train(), peaked(8, device))
    assert input_scale(layer) == 56


@pytest.mark.parametrize(
    ("training", "gradients", "history"), [(False, False, []), (False, True, [8]), (True, False, [8])]
)
def test_inside_a_recording_block_only_evaluation_is_not_recorded(layer, device, training, gradients, history):
    with fp8.fp8_autocast(), torch.set_grad_enabled(gradients):
        layer.train(training)(peaked(8, device))
    assert input_history(layer) == history


def test_a_reentrant_first_pass_counts_as_gradients_on(layer, device):
    with fp8.fp8_autocast():
        y = checkpoint(layer.eval(), peaked(8, device).requires_grad_(), use_reentrant=True)
    y.sum().backward()
    assert input_history(layer) == [8] and forward_state(layer)["casts"][0] == 1


@pytest.mark.parametrize("enabled", [False, True])
def test_calibration_always_records(layer, device, enabled):
    for amax in (8, 2):
        with torch.no_grad(), fp8.fp8_autocast(calibrating=True, enabled=enabled):
            layer.eval()(peaked(amax, device))
    assert (input_scale(layer), input_history(layer)) == (56, [8, 2])


def test_backward_inside_the_block_is_updated_at_its_exit(layer, device):
    with fp8.fp8_autocast():
        layer(peaked(8, device)).backward(peaked(4, device))
    assert backward_state(layer)["scale"][0] == 57344 / 4


def test_one_update_serves_a_whole_model(device):
    model = fp8.convert(nn.Sequential(*[nn.Linear(16, 16) for _ in range(5)]).to(device))
    with counting_ops() as ops:
        step(model, peaked(8, device))
    assert ops["fp8autocast::update"] == 1
    assert all(input_scale(layer) != 1 for layer in model)


def test_a_block_without_fp8_layers_warns_once_at_the_callers_line():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with fp8.fp8_autocast(), fp8.fp8_autocast():
            nn.Linear(4, 4)(torch.ones(4))
    assert [(one.category, one.filename) for one in caught] == [(fp8.FP8Warning, __file__)]
    assert "convert" in str(caught[0].message)


@pytest.mark.filterwarnings("error::fp8autocast.FP8Warning")
@pytest.mark.parametrize("block", [{}, {"enabled": False}, {"calibrating": True}, {"recipe": "tensorwise"}])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad])
def test_other_blocks_do_not_warn(block, mode):
    with mode(), fp8.fp8_autocast(**block):
        assert two_layers()(torch.ones(16)).shape == (16,)


def test_a_block_belongs_to_its_thread(layer, device):
    other, x, seen = fp8.Linear(16, 16, device=device), peaked(8, device), []

    def elsewhere():
        seen.extend([STATE.depth, is_high_precision(layer, x * 100)])
        step(other, x)
        seen.extend([input_scale(other), input_scale(layer)])

    with fp8.fp8_autocast(RECIPE):
        layer(x)
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        assert present() == (1, True, False, RECIPE)
    assert seen == [0, True, 56, 1] and input_scale(layer) == 28


def test_the_cuda_graph_switch_pins_the_history(layer, device):
    step(layer, peaked(2, device))
    assert isinstance(STATE, fp8.FP8State) and not STATE.is_cudagraph_enabled()
    STATE.enable_cudagraph()
    assert fp8.FP8State.is_cudagraph_enabled()
    with pytest.raises(fp8.StateError, match="1024 to 8"):
        step(layer, peaked(8, device), recipe=fp8.DelayedScaling(amax_history_len=8))
    assert input_history(layer) == [2]


def test_availability_comes_with_a_reason(device):
    available, reason = fp8.is_fp8_available(device)
    assert (available, bool(reason)) == (device.type == "cuda", device.type != "cuda")
    assert fp8.is_fp8_available("cuda:99")[0] is False


def test_an_evaluating_thread_does_not_update_a_compiled_model(layer, device):
    def evaluate():
        with torch.no_grad(), fp8.fp8_autocast():
            entered.set()
            ran.wait(60)

    torch._dynamo.reset()
    run, x = torch.compile(layer, backend="aot_eager"), torch.ones(4, layer.in_features, device=device)
    with fp8.fp8_autocast():
        run(x)
    entered, ran, thread = threading.Event(), threading.Event(), threading.Thread(target=evaluate)
    thread.start()
    entered.wait(60)
    with fp8.fp8_autocast():
        run(x * 2)
        ran.set()
        thread.join()
        run(x * 8)
    assert layer.fp8_meta["scaling_fwd"].amax_history[-3:, 0].tolist() == [0, 1, 8]


def test_blocks_left_out_of_order_raise_and_leave_nothing_open():
    layer = fp8.Linear(16, 16)

    def task(amax):
        with fp8.fp8_autocast():
            yield layer(peaked(amax, "cpu"))

    first, second = task(2), task(8)
    next(first), next(second)
    with pytest.raises(fp8.StateError, match="await or yield"):
        next(first)
    assert STATE.is_fp8_enabled() and not list(second)
    assert STATE.depth == 0 and input_scale(layer) == 56


def test_a_block_left_on_another_thread_raises_and_is_closed():
    block = fp8.fp8_autocast()
    block.__enter__()
    with ThreadPoolExecutor(1) as pool, pytest.raises(fp8.StateError, match="another thread"):
        pool.submit(block.__exit__, None, None, None).result()
    assert STATE.depth == 0
