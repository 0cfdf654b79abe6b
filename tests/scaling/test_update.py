"""How a layer's scales and history follow the data."""

import numpy as np
import pytest
import torch
from torch import nn

import fp8autocast as fp8
from tests.support.layer_steps import (
    assert_accurate,
    assert_same,
    backward_state,
    exact,
    forward_state,
    input_history,
    input_scale,
    peaked,
    state_of,
    step,
    two_layers,
)
from tests.support.zoo import error


@pytest.fixture
def layer(device):
    return fp8.Linear(16, 16, bias=False, device=device)


def test_the_documented_sequence_of_scales(layer, device):
    scales = []
    for amax in (2, 8, 4, 1, 1):
        step(layer, peaked(amax, device), recipe=fp8.DelayedScaling(amax_history_len=3))
        scales.append(input_scale(layer))
    assert scales == [224, 56, 56, 56, 112]
    assert forward_state(layer)["amax_history"][:, 0].tolist() == [0, 1, 1]


@pytest.mark.parametrize("algo", ["max", "most_recent"])
@pytest.mark.parametrize("amaxes", [[1e-37], [1e-44], [3e38], [0], [np.inf], [np.nan], [1e-37, 0, np.inf, np.nan]])
def test_extreme_amaxes_leave_usable_scales(layer, device, amaxes, algo):
    recipe = fp8.DelayedScaling(amax_compute_algo=algo)
    for amax in (*amaxes, None, None):
        x, grad = (peaked(1 if amax is None else amax, device) for _ in range(2))
        got = step(layer, x, grad, recipe)
        for state in (forward_state(layer), backward_state(layer)):
            both = np.stack([state["scale"], state["scale_inv"]])
            assert np.isfinite(both).all() and (both > 0).all() and np.isfinite(state["amax_history"]).all()
        if amax is None:
            assert_accurate(got, exact(layer, x, grad))


def test_zeros_give_zeros_and_leave_the_slot_alone(layer, device):
    step(layer, peaked(2, device))
    assert not step(layer, peaked(0, device)).y.any()
    assert (input_scale(layer), input_history(layer)) == (224, [2])


def test_the_first_step_is_as_accurate_as_the_hundredth(device):
    layer = fp8.Linear(64, 64, bias=False, device=device)
    nn.init.normal_(layer.weight, std=0.005)
    errors = []
    for _ in range(100):
        x, grad = torch.randn(64, 64, device=device), torch.randn(64, 64, device=device) * 1e-6
        errors.append([error(*pair) for pair in zip(step(layer, x, grad), exact(layer, x, grad), strict=True)])
    assert np.max(errors) < 0.07
    np.testing.assert_allclose(errors[0], errors[-1], rtol=0.15)


def test_a_layer_called_twice_in_a_block_has_one_entry_and_both_gradients(layer, device):
    inputs = [peaked(amax, device).requires_grad_() for amax in (8, 2)]
    grads = [peaked(amax, device) for amax in (1, 4)]
    with fp8.fp8_autocast():
        outputs = [layer(x) for x in inputs]
    torch.autograd.backward(outputs, grads)
    assert input_history(layer) == [8]
    assert backward_state(layer)["amax_history"][0, 0] == 4
    got = torch.cat(outputs), torch.cat([x.grad for x in inputs]), layer.weight.grad
    assert_accurate(got, exact(layer, torch.cat(inputs), torch.cat(grads)))
    for x, grad in zip(inputs, grads, strict=True):
        assert error(x.grad, exact(layer, x, grad).dx) < 0.09


def test_backward_uses_the_scale_of_its_own_forward(layer, device):
    step(layer, peaked(1, device))
    x, grad = peaked(1, device).requires_grad_(), peaked(1, device)
    with fp8.fp8_autocast():
        y = layer(x)
    step(layer, peaked(1000, device))
    layer.zero_grad()
    y.backward(grad)
    assert_accurate((y, x.grad, layer.weight.grad), exact(layer, x, grad))


def test_amax_is_a_magnitude(layer, device):
    x = torch.ones(16, 16, device=device)
    x[3, 5] = -8
    step(layer, x)
    assert (input_scale(layer), input_history(layer)) == (56, [8])
    assert forward_state(layer)["scale_inv"][0] == np.float32(1) / np.float32(56)


@pytest.mark.parametrize(("fp8_format", "scale"), [(fp8.Format.HYBRID, 57344 / 4), (fp8.Format.E4M3, 448 / 4)])
def test_gradient_amaxes_wait_for_the_next_exit(layer, device, fp8_format, scale):
    recipe = fp8.DelayedScaling(fp8_format=fp8_format, amax_history_len=3)
    step(layer, peaked(1, device), peaked(4, device), recipe)
    assert backward_state(layer)["amax_history"][:, 0].tolist() == [4, 0, 0]
    with fp8.fp8_autocast(recipe):
        layer(peaked(1, device))
    assert backward_state(layer)["amax_history"][:, 0].tolist() == [0, 0, 4]
    assert backward_state(layer)["scale"].tolist() == [scale, 1]


@pytest.mark.parametrize("idle", ["frozen", "unused"])
def test_an_idle_first_layer_does_not_hold_up_the_others(device, idle):
    model, x = two_layers(device), peaked(1, device)
    model[0].requires_grad_(idle != "frozen")
    for _ in range(2):
        with fp8.fp8_autocast():
            hidden = model[0](x)
            y = model[2](hidden if idle == "frozen" else hidden.detach())
        y.backward(peaked(4, device))
    assert backward_state(model[2])["scale"][0] == 57344 / 4
    assert backward_state(model[0])["scale"][0] == 1 and not backward_state(model[0])["amax_history"].any()


def test_a_layer_that_did_not_run_keeps_its_history(device):
    model, recipe = two_layers(device), fp8.DelayedScaling(amax_history_len=2)
    step(model[0], peaked(8, device), recipe=recipe)
    before = forward_state(model[0])
    for _ in range(3):
        step(model[2], peaked(1, device, (16, 32)), recipe=recipe)
    assert_same(forward_state(model[0]), before)


def test_models_trained_in_turn_keep_apart(device):
    first, second = two_layers(device), two_layers(device)
    for amax in (1, 2, 3):
        for model, other, factor, length in ((first, second, 1, 4), (second, first, 10, 8)):
            before = state_of(other)
            step(model, peaked(amax * factor, device), recipe=fp8.DelayedScaling(amax_history_len=length))
            assert_same(state_of(other), before)
    assert (input_history(first[0]), input_history(second[0])) == ([1, 2, 3], [10, 20, 30])


def test_a_short_history_does_not_cut_that_of_a_nested_block(device):
    model, (short, long) = two_layers(device), (fp8.DelayedScaling(amax_history_len=length) for length in (2, 8))
    for amax in (8, 4, 2, 1):
        with fp8.fp8_autocast(short):
            model[0](peaked(1, device))
            with fp8.fp8_autocast(long):
                model[2](peaked(amax, device, (16, 32)))
    assert input_history(model[2]) == [8, 4, 2, 1] and input_scale(model[2]) == 448 / 8


def test_a_new_margin_serves_the_very_next_cast(layer, device):
    nn.init.eye_(layer.weight)
    step(layer, peaked(2, device), recipe=fp8.DelayedScaling(guard=False))
    # Only with the margin's room does an unguarded cast hold 8 unclipped.
    y = step(layer, peaked(8, device), recipe=fp8.DelayedScaling(guard=False, margin=2)).y
    assert y[0, 0].item() == pytest.approx(8, rel=1e-3)
    assert input_scale(layer) == 448 / 8 / 4


def test_a_new_format_serves_the_very_next_cast(layer, device):
    x, grad = peaked(1, device), peaked(1, device)
    for _ in range(2):
        step(layer, x, grad, fp8.DelayedScaling(guard=False))
    got = step(layer, x, grad, fp8.DelayedScaling(guard=False, fp8_format=fp8.Format.E4M3))
    assert_accurate(got, exact(layer, x, grad))


@pytest.mark.parametrize(("length", "history", "scale"), [(3, [2, 1], 112), (1, [], 448), (6, [8, 4, 2, 1], 56)])
def test_a_new_history_length_keeps_the_newest(layer, device, length, history, scale):
    for amax in (16, 8, 4, 2):
        step(layer, peaked(amax, device), recipe=fp8.DelayedScaling(amax_history_len=4))
    step(layer, peaked(1, device), recipe=fp8.DelayedScaling(amax_history_len=length))
    assert (input_history(layer), input_scale(layer)) == (history, scale)
    assert backward_state(layer)["amax_history"].shape == (length, 2)


def test_the_update_is_in_place(layer, device):
    step(layer, peaked(2, device))
    meta = layer.fp8_meta["scaling_fwd"]
    scale, inverse, history = meta.scale, meta.scale_inv, meta.amax_history
    step(layer, peaked(7, device))
    assert (scale[0].item(), inverse[0].item(), history[-1, 0].item()) == (64, 1 / 64, 7)


def test_the_amax_callable_gets_a_layers_history(layer, device):
    seen = []

    def total(history):
        seen.append(history.clone())
        return history.sum(0)

    for amax in (2, 5):
        step(layer, peaked(amax, device), recipe=fp8.DelayedScaling(amax_history_len=4, amax_compute_algo=total))
    assert {tuple(history.shape) for history in seen} == {(4, 3), (4, 2)}
    assert [history[:, 0].tolist() for history in seen if history.shape[1] == 3] == [[2, 0, 0, 0], [5, 0, 0, 2]]
    assert input_scale(layer) == 64


def test_the_scale_callable_gets_amax_scale_limit_and_recipe(layer, device):
    seen = []

    def power_of_two(amax, scale, fp8_max, recipe):
        seen.append((amax[0].item(), scale[0].item(), fp8_max, recipe))
        return 2 ** (fp8_max / amax).log2().floor()

    recipe = fp8.DelayedScaling(scaling_factor_compute_algo=power_of_two)
    for amax in (2, 5):
        step(layer, peaked(amax, device), peaked(3, device), recipe)
    assert seen[-2:] == [(5, 128, 448, recipe), (3, 1, 57344, recipe)]
    assert forward_state(layer)["scale"][[0, 2]].tolist() == [64, 1]
    assert backward_state(layer)["scale_inv"][0] == 2**-14


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf])
@pytest.mark.parametrize("field", ["amax_compute_algo", "scaling_factor_compute_algo"])
def test_a_callable_cannot_spoil_the_scale(layer, device, field, value):
    step(layer, peaked(2, device))
    recipe = fp8.DelayedScaling(**{field: lambda first, *_: first.new_full(first.shape[-1:], value)})
    step(layer, peaked(4, device), recipe=recipe)
    clamped = (field, value) == ("scaling_factor_compute_algo", np.inf)
    assert (input_scale(layer), input_history(layer)) == (2.0**126 if clamped else 224, [2, 4])


@pytest.mark.parametrize("result", [None, 1.0, torch.ones(7)])
@pytest.mark.parametrize("field", ["amax_compute_algo", "scaling_factor_compute_algo"])
def test_a_callable_with_a_wrong_result_is_named(layer, device, field, result):
    step(layer, peaked(2, device))
    with pytest.raises(fp8.RecipeError, match=f"{field} returned"):
        step(layer, peaked(4, device), recipe=fp8.DelayedScaling(**{field: lambda *_: result}))
    assert input_scale(layer) == 224 and fp8.get_global_fp8_state().depth == 0


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"guard": False}, {"amax_compute_algo": lambda history: history.amax(0)}])
def test_a_step_never_waits_for_the_device(options):
    parts = fp8.NormLinear(64, 64), fp8.MLP(64, 128), nn.Linear(64, 50), nn.Linear(50, 64), nn.Linear(64, 64)
    model = fp8.convert(nn.Sequential(*parts).cuda().bfloat16())
    optimizer, recipe = torch.optim.AdamW(model.parameters(), fused=True), fp8.DelayedScaling(**options)
    x = torch.randn(40, 64, device="cuda", dtype=torch.bfloat16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for factor, first in ((1, None), (100, None), (1e-3, True), (1, False)):
            step(model, x * factor, recipe=recipe, is_first_microbatch=first)
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(input_history(model[2])) == 4
