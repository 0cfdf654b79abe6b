"""Against the real Transformer Engine, which needs a GPU."""

import pytest
import torch
from torch import nn

import fp8autocast as fp8
from fp8autocast.integrations.transformer_engine import take_over
from fp8autocast.recipe import as_recipe

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
LAYER = {"params_dtype": torch.bfloat16, "device": DEVICE}


@pytest.fixture
def te():
    module = pytest.importorskip("transformer_engine.pytorch")
    yield module
    module.quantization.FP8GlobalStateManager.reset()


@pytest.fixture
def recipes(te):
    return pytest.importorskip("transformer_engine.common.recipe")


def relative(ours, theirs):
    return ((ours.double() - theirs.double()).norm() / theirs.double().norm()).item()


def step(model, block, index):
    """The output, the input's gradient and the parameters'. Sizes jump, so that stale scales clip."""
    generator = torch.Generator().manual_seed(index)
    x, grad = (
        torch.randn(128, 128, generator=generator) * size for size in ((1, 3, 0.5, 2)[index % 4], 0.1 * (1 + index % 3))
    )
    x = x.to(DEVICE, torch.bfloat16).requires_grad_()
    model.zero_grad()
    with block:
        y = model(x)
    y.backward(grad.to(y))
    return [y.detach(), x.grad, *(weight.grad.clone() for weight in model.parameters())]


def assert_close(ours, theirs, limit):
    errors = [relative(a, b) for a, b in zip(ours, theirs, strict=True)]
    assert max(errors) < limit, errors


def state(layer, direction):
    meta = layer.fp8_meta[direction]
    return meta.scale.tolist(), meta.amax_history.tolist()


@pytest.mark.parametrize(
    ("fp8_format", "options"),
    [
        ("HYBRID", {"amax_history_len": 4}),
        ("E4M3", {"margin": 1, "amax_history_len": 3, "amax_compute_algo": "most_recent"}),
    ],
)
def test_without_the_guard_equals_te_linear(te, recipes, fp8_format, options):
    their_recipe = recipes.DelayedScaling(fp8_format=recipes.Format[fp8_format], **options)
    our_recipe = fp8.DelayedScaling(fp8_format=fp8.Format[fp8_format], guard=False, **options)
    theirs, ours = te.Linear(128, 128, **LAYER), fp8.Linear(128, 128, device=DEVICE, dtype=torch.bfloat16)
    nn.init.normal_(theirs.bias, std=0.1)
    ours.load_state_dict(dict(theirs.named_parameters()))
    for index in range(8):
        # Our gradient state is updated one block exit later than theirs, just before it is used.
        gradient_state = state(theirs, "scaling_bwd") if index else None
        expected = step(theirs, te.autocast(recipe=their_recipe), index)
        assert_close(step(ours, fp8.fp8_autocast(our_recipe), index), expected, 6e-3)
        assert state(ours, "scaling_fwd") == state(theirs, "scaling_fwd")
        assert gradient_state is None or ours.fp8_meta["scaling_bwd"].scale.tolist() == gradient_state[0]


def test_a_taken_over_layer_goes_on_as_the_original(te, recipes):
    recipe = recipes.DelayedScaling(amax_history_len=6)
    original, twin = (nn.Sequential(te.Linear(128, 128, bias=False, **LAYER)) for _ in range(2))
    twin[0].weight.data.copy_(original[0].weight.data)
    for index in range(3):
        step(original, te.autocast(recipe=recipe), index)
    saved = {direction: state(original[0], direction) for direction in ("scaling_fwd", "scaling_bwd")}
    weight, take = original[0].weight, take_over(original)
    assert isinstance(take[0], fp8.Linear) and take[0].weight is weight
    assert {direction: state(take[0], direction) for direction in saved} == saved
    for index in range(3):
        step(twin, te.autocast(recipe=recipe), index)
    for index in range(3, 6):
        ours = step(take, fp8.fp8_autocast(fp8.DelayedScaling(amax_history_len=6, guard=False)), index)
        assert_close(ours, step(twin, te.autocast(recipe=recipe), index), 6e-3)
        assert take[0].fp8_meta["scaling_fwd"].scale.tolist() == state(twin[0], "scaling_fwd")[0]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LayerNormLinear", {}),
        ("LayerNormLinear", {"normalization": "RMSNorm", "zero_centered_gamma": True, "bias": False}),
        ("LayerNormMLP", {}),
        ("LayerNormMLP", {"normalization": "RMSNorm", "activation": "swiglu", "bias": False}),
        ("LayerNormMLP", {"activation": "geglu", "zero_centered_gamma": True}),
        ("LayerNormMLP", {"activation": "sreglu"}),
    ],
)
def test_fused_modules_are_taken_over(te, recipes, name, options):
    theirs, recipe = getattr(te, name)(128, 128, **options, **LAYER), recipes.DelayedScaling(amax_history_len=4)
    for weight in theirs.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.1)
    exact = step(theirs, te.autocast(enabled=False), 0)
    step(theirs, te.autocast(recipe=recipe), 0)
    scales, checkpoint = state(theirs, "scaling_fwd")[0], theirs.state_dict()
    ours = take_over(theirs)
    ours.load_state_dict(checkpoint)
    layers = [layer for layer in ours.modules() if isinstance(layer, fp8.Linear)]
    assert [scale for layer in layers for scale in state(layer, "scaling_fwd")[0]] == scales
    assert_close(step(ours, fp8.fp8_autocast(enabled=False), 0), exact, 0.03)
    assert_close(step(ours, fp8.fp8_autocast(recipe), 0), exact, 0.2)


@pytest.mark.parametrize(
    "options", [{"return_bias": True}, {"parameters_split": ("q", "k")}, {"fuse_wgrad_accumulation": True}]
)
def test_options_without_a_counterpart_are_refused(te, options):
    with pytest.raises(fp8.ConversionError, match=next(iter(options))):
        take_over(te.Linear(128, 128, **options, **LAYER))


def test_their_recipes_become_ours(recipes):
    theirs = recipes.DelayedScaling(margin=2, fp8_format=recipes.Format.E4M3, amax_history_len=7, reduce_amax=False)
    assert as_recipe(theirs) == fp8.DelayedScaling(2, fp8.Format.E4M3, 7, reduce_amax=False)
    assert as_recipe(recipes.DelayedScaling()) == fp8.DelayedScaling()
    assert as_recipe(recipes.Float8CurrentScaling()) == fp8.TensorwiseScaling()
    assert as_recipe(recipes.Float8BlockScaling()) == fp8.BlockwiseScaling()
    assert as_recipe(recipes.MXFP8BlockScaling()) == fp8.MXFP8Scaling()
    for refused in (
        recipes.DelayedScaling(fp8_dpa=True),
        recipes.Float8CurrentScaling(use_power_2_scales=True),
        recipes.Float8BlockScaling(w_block_scaling_dim=1),
        recipes.NVFP4BlockScaling(),
    ):
        with pytest.raises(fp8.RecipeError):
            as_recipe(refused)


def test_current_scaling_equals_te_linear(te, recipes):
    theirs, recipe = te.Linear(128, 128, bias=False, **LAYER), recipes.Float8CurrentScaling()
    expected = step(theirs, te.autocast(recipe=recipe), 1)
    assert_close(step(take_over(theirs), fp8.fp8_autocast(True, fp8_recipe=recipe), 1), expected, 0.01)
