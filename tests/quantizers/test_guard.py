"""The guard's promise: nothing is clipped by more than rounding, and the median row is as good as with a fresh scale.

Run with -s to see the figures in docs/results.md.
"""

import inspect
import textwrap

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fp8autocast as fp8
from fp8autocast.formats import E4M3, E5M2
from fp8autocast.kernels.cast import ScaleAccess, cast_tensor
from fp8autocast.kernels.enums import SLOT_WIDTH, Policy, Slot, Stat
from fp8autocast.kernels.producers import Producer
from fp8autocast.kernels.quantized import CastOutputs
from tests.support.layer_steps import backward_state, exact, forward_state, peaked, step
from tests.support.zoo import error

WIDTH = 128


def freshly_scaled(values, encoding):
    limit = torch.finfo(encoding.dtype).max
    scale = limit / values.abs().max()
    return (values * scale).clamp(-limit, limit).to(encoding.dtype).float() / scale


def median_row_error(got, want):
    return ((got - want).double().norm(dim=1) / want.double().norm(dim=1)).nanmedian().item()


def cost_of_delay(got, want, encoding):
    """The median row's error as a multiple of current scaling's. Also checks that nothing is clipped."""
    rounding = torch.finfo(encoding.dtype).eps / 2
    assert got.abs().max() >= want.abs().max() * (1 - rounding) * 0.999
    return median_row_error(got, want) / median_row_error(freshly_scaled(want, encoding), want)


def identity(device):
    """Its output is its input as cast, and likewise for the gradients."""
    layer = fp8.Linear(WIDTH, WIDTH, bias=False, device=device)
    nn.init.eye_(layer.weight)
    return layer


def gaussian(size, device, outlier=1.0):
    values = torch.randn(64, WIDTH) * size
    values.view(-1)[torch.randint(values.numel(), (3,))] *= outlier
    return values.to(device)


def worst_cost(layer, x, grad, recipe=None):
    y, dx, _ = step(layer, x, grad, recipe)
    gradients = (recipe or fp8.DelayedScaling()).fp8_format.gradients
    return max(cost_of_delay(y, x, E4M3), cost_of_delay(dx, grad, gradients))


def repairs(state):
    return int(state["overflows"][0] + state["underflows"][0])


@pytest.mark.parametrize("fp8_format", fp8.Format)
@pytest.mark.parametrize("jump", [4, 100, 1e-4, 1e-9])
@pytest.mark.parametrize("tensor", ["input", "gradient"])
def test_jumps_and_falls(device, tensor, jump, fp8_format):
    layer, recipe = identity(device), fp8.DelayedScaling(fp8_format=fp8_format)
    for size in (1, 1, 1, jump, jump, 1):
        x, grad = (gaussian(size if name == tensor else 1, device) for name in ("input", "gradient"))
        assert worst_cost(layer, x, grad, recipe) < 1.25


def test_outliers_and_a_scale_too_low_do_not_flush_ordinary_rows(device):
    layer, x = identity(device), gaussian(1, device)
    x[0, :3] = 1e4
    step(layer, x * 8, x * 8)
    assert worst_cost(layer, x, x) < 1.25
    assert forward_state(layer)["underflows"][0] == 1


TENSORS = st.tuples(st.sampled_from([1, 1.1, 1.5, 3, 8, 60, 1e3, 0.3, 1e-2, 1e-6]), st.sampled_from([1, 30, 1e3, 1e4]))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(
    st.lists(st.tuples(TENSORS, TENSORS), min_size=2, max_size=8),
    st.sampled_from(fp8.Format),
    st.sampled_from(["max", "most_recent"]),
    st.integers(0, 1000),
)
def test_the_promise_holds_on_every_step_of_random_data(where, steps, fp8_format, algo, seed):
    torch.manual_seed(seed)
    layer, recipe = identity(where), fp8.DelayedScaling(fp8_format=fp8_format, amax_compute_algo=algo)
    for tensors in steps:
        x, grad = (gaussian(size, where, outlier) for size, outlier in tensors)
        assert worst_cost(layer, x, grad, recipe) < 1.25


def test_one_spike_costs_one_repair(device):
    layer = identity(device)
    for size in (1, 20, *[1] * 100):
        assert worst_cost(layer, gaussian(size, device), gaussian(size, device)) < 1.25
    assert (repairs(forward_state(layer)), repairs(backward_state(layer))) == (1, 1)
    assert forward_state(layer)["casts"][0] == 102


@pytest.mark.parametrize(("amax", "count"), [(17, 0), (17.01, 1)])
def test_clipping_within_rounding_needs_no_repair(device, amax, count):
    layer = identity(device)
    for peak in (16, amax):
        step(layer, peaked(peak, device, (16, WIDTH)))
    assert repairs(forward_state(layer)) == count


def test_a_repair_adds_nothing_to_the_bias_gradient(device):
    layer = fp8.Linear(WIDTH, WIDTH, device=device)
    for size in (1, 100, 1e-12):
        grad = gaussian(size, device)
        step(layer, gaussian(1, device), grad)
        assert error(layer.bias.grad, grad.double().sum(0)) < 1e-5
    assert repairs(backward_state(layer)) == 2


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize("warm", [True, False])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("tensor", ["input", "weight", "gradient"])
def test_a_value_that_is_not_finite_reaches_the_results(device, tensor, value, warm, guard):
    layer, recipe = identity(device), fp8.DelayedScaling(guard=guard)
    x, grad = gaussian(1, device), gaussian(1, device)
    if warm:
        step(layer, x, grad, recipe)
    {"input": x, "weight": layer.weight.data, "gradient": grad}[tensor][3, 5] = value
    finite = [bool(result.isfinite().all()) for result in step(layer, x, grad, recipe)]
    assert finite == [tensor == "gradient", tensor == "input", tensor == "weight"]


@pytest.mark.parametrize(
    ("case", "sizes", "ruined"),
    [
        ("steady", [(1, 1)] * 4, [False, False, False]),
        ("first step, gradients of 1e-6", [(1, 1e-6)], [False, True, True]),
        ("input jumps 4x", [(1, 1)] * 3 + [(4, 1)], [True, False, True]),
        ("input jumps 100x", [(1, 1)] * 3 + [(100, 1)], [True, False, True]),
        ("gradient jumps 100x", [(1, 1)] * 3 + [(1, 100)], [False, True, True]),
        ("input falls 1e5x", [(1, 1)] * 3 + [(1e-5, 1)], [True, False, True]),
    ],
)
def test_the_guard_saves_the_steps_that_plain_delayed_scaling_ruins(device, case, sizes, ruined):
    errors = {}
    for guard in (False, True):
        torch.manual_seed(0)
        layer = fp8.Linear(256, 256, bias=False, device=device)
        for pair in sizes:
            x, grad = (torch.randn(256, 256, device=device) * size for size in pair)
            got = step(layer, x, grad, fp8.DelayedScaling(guard=guard))
        errors[guard] = [round(error(*pair), 3) for pair in zip(got, exact(layer, x, grad), strict=True)]
    print(f"\n{case}: unguarded {errors[False]}, guarded {errors[True]}")
    assert [one > 0.15 for one in errors[False]] == ruined
    assert errors[True] == pytest.approx([0.037, 0.059, 0.059], abs=0.004)


def is_offline(error):
    """Transformers raises OSError for a missing model or a full disk too, so only the causes tell."""
    from huggingface_hub import constants

    causes = set()
    while error is not None:
        causes.add(type(error).__name__)  # by name, because the hub's HTTP library depends on its version
        error = error.__cause__ or error.__context__
    unreachable = causes & {"ConnectError", "ConnectTimeout"} and not any(name.startswith("SSL") for name in causes)
    return bool(unreachable) or constants.HF_HUB_OFFLINE


@pytest.fixture(scope="module")
def real_tensors():
    """The inputs and output gradients of four projections in each of SmolLM2's 30 layers."""
    transformers = pytest.importorskip("transformers")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as problem:
        if not is_offline(problem):
            raise
        pytest.skip(f"offline, and {name} is not in the cache: {problem}")
    tensors = []

    def keep(layer, inputs, output):
        tensors.append((inputs[0][0].detach(), E4M3))
        output.register_hook(lambda grad: tensors.append((grad[0], E5M2)))

    for path, layer in model.requires_grad_(False).named_modules():
        if path.endswith(("q_proj", "o_proj", "up_proj", "down_proj")):
            layer.register_forward_hook(keep)
    model.enable_input_require_grads()
    tokens = tokenizer(inspect.getdoc(textwrap.TextWrapper), return_tensors="pt").input_ids[:, :96]
    model(tokens, labels=tokens).loss.backward()
    return tensors


def cast_with(scale, values, encoding, policy):
    table = torch.zeros(1, 1, SLOT_WIDTH)
    table[0, 0, [Slot.SCALE, Slot.SCALE_INV, Slot.TARGET]] = torch.tensor([scale, 1 / scale, encoding.max])
    scales = ScaleAccess(table.to(values.device), None, torch.zeros(1, dtype=torch.int32, device=values.device))
    data, stats, *_ = cast_tensor(Producer([values]), CastOutputs(), encoding.code, policy, encoding.max, scales).matrix
    return data.float() * stats[Stat.SCALE_INV]


@pytest.mark.hub
def test_the_promise_holds_on_a_real_models_tensors(real_tensors, device):
    staleness = 100, 4, 1.1, 1.05, 0.81, 0.7, 1 / 2, 1 / 4, 1 / 8, 1 / 20, 1 / 60, 1e-3, 1e-5
    costs = {E4M3: [], E5M2: []}
    for values, encoding in real_tensors:
        values = values.to(device)
        right = encoding.max / values.abs().max().item()
        for factor in staleness:
            costs[encoding].append(
                cost_of_delay(cast_with(right * factor, values, encoding, Policy.GUARDED), values, encoding)
            )
    for encoding, found in costs.items():
        print(f"\n{encoding.dtype}: {len(found)} casts, median {np.median(found):.3f}x, worst {max(found):.3f}x")
        assert len(found) == 120 * len(staleness) and max(found) < 1.35
