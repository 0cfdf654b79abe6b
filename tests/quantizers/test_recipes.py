"""Each recipe's three GEMMs against torchao, and against float64 on operands quantised here with numpy."""

import copy

import numpy as np
import pytest
import torch

import fp8autocast as fp8
from fp8autocast.recipe import as_recipe
from tests.support.zoo import RECIPES, batches, error, loss_of, net

ml_dtypes = pytest.importorskip("ml_dtypes")
pytestmark = pytest.mark.filterwarnings("ignore:.*emulated")
WHOLE = 10**6
# The block of each operand, with the summed dimension last: activations, weights, weights in backward.
BLOCKS = {
    "delayed": [(WHOLE, WHOLE)] * 3,
    "tensorwise": [(WHOLE, WHOLE)] * 3,
    "rowwise": [(1, WHOLE)] * 3,
    "rowwise_with_gw_hp": [(1, WHOLE), (1, WHOLE), (WHOLE, WHOLE)],
    "blockwise": [(1, 128), (128, 128), (128, 128)],
    "mxfp8": [(1, 32)] * 3,
}


def dequantized(matrix, block, name, is_gradient=False):
    per_tensor = name in ("delayed", "tensorwise")
    kind = ml_dtypes.float8_e5m2 if is_gradient and per_tensor else ml_dtypes.float8_e4m3fn
    top, values = np.float32(ml_dtypes.finfo(kind).max), matrix.detach().float().cpu().numpy()
    result = np.empty(values.shape)
    for row in range(0, values.shape[0], block[0]):
        for col in range(0, values.shape[1], block[1]):
            at = np.s_[row : row + block[0], col : col + block[1]]
            scale = top / np.abs(values[at]).max()
            scale = scale if per_tensor else np.float32(2.0 ** (np.frexp(scale)[1] - 1))
            result[at] = np.clip(values[at] * scale, -top, top).astype(kind).astype(np.float64) / scale
    return torch.from_numpy(result)


def expected_products(x, weight, dy, forward, backward):
    y = dequantized(x, BLOCKS[forward][0], forward) @ dequantized(weight, BLOCKS[forward][1], forward).t()
    lines, _, weights = BLOCKS[backward]
    dx = dequantized(dy, lines, backward, True) @ dequantized(weight.t(), weights, backward).t()
    if backward == "rowwise_with_gw_hp":
        return y, dx, dy.double().cpu().t() @ x.double().cpu()
    return y, dx, dequantized(dy.t(), lines, backward, True) @ dequantized(x.t(), lines, backward).t()


def products(layer, x, dy):
    x = x.clone().requires_grad_()
    y = layer(x)
    return y, *torch.autograd.grad(y, (x, layer.weight), dy)


def operands(device, tokens, inputs, outputs, dtype=torch.float32):
    x, dy = (torch.randn(tokens, width) * torch.randn(tokens, 1).exp() for width in (inputs, outputs))
    return fp8.Linear(inputs, outputs, False, device, dtype), x.to(device, dtype), dy.to(device, dtype)


def tolerance(device):
    """Tensor cores accumulate with fewer bits than float32."""
    return 2e-3 if device.type == "cuda" else 1e-5


MIXES = [("delayed", "tensorwise"), ("delayed", "rowwise"), ("rowwise", "blockwise"), ("delayed", "rowwise_with_gw_hp")]


@pytest.mark.parametrize("shape", [(256, 384, 128), (17, 200, 50)], ids=str)
@pytest.mark.parametrize("forward, backward", [*zip(RECIPES, RECIPES, strict=True), *MIXES])
def test_against_float64(device, forward, backward, shape):
    layer, x, dy = operands(device, *shape)
    with fp8.fp8_autocast(forward if forward == backward else fp8.MixedRecipe(forward, backward)):
        got = products(layer, x, dy)
    for ours, exact in zip(got, expected_products(x, layer.weight, dy, forward, backward), strict=True):
        assert error(ours.cpu(), exact) < tolerance(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
def test_against_torchao(device, name, dtype):
    float8 = pytest.importorskip("torchao.float8")
    import dataclasses

    layer, x, dy = operands(device, 64, 128, 96, dtype)
    theirs = torch.nn.Linear(128, 96, False, device, dtype)
    theirs.load_state_dict(layer.state_dict())
    config = dataclasses.replace(float8.Float8LinearConfig.from_recipe_name(name), emulate=True)
    expected = products(float8.convert_to_float8_training(theirs, config=config), x, dy)
    with fp8.fp8_autocast(fp8.recipe_from_name(name)):
        got = products(layer, x, dy)
    for ours, exact in zip(got, expected, strict=True):
        assert error(ours, exact) < tolerance(device) * (1 if dtype == torch.float32 else 2 if x.is_cuda else 20)


def test_chosen_layers_take_their_own_recipe(device):
    layer, x, dy = operands(device, 32, 128, 64)
    model = torch.nn.ModuleDict({"kept": layer, "chosen": copy.deepcopy(layer)})
    fp8.set_recipe(fp8.convert(model), "chosen", "rowwise")
    with fp8.fp8_autocast():
        got = {name: products(one, x, dy) for name, one in model.items()}
    for name, recipe in (("kept", "delayed"), ("chosen", "rowwise")):
        for ours, exact in zip(got[name], expected_products(x, layer.weight, dy, recipe, recipe), strict=True):
            assert error(ours.cpu(), exact) < tolerance(device)
    assert [one.fp8_meta["scaling_fwd"].to_numpy()["casts"][0] for one in model.values()] == [1, 0]


def test_one_member_of_a_fused_block_can_differ(device):
    x, outputs = batches(device, 2)[0], []
    for fuse in (True, False):
        model = fp8.set_recipe(net(device, layers=1, fuse=fuse), ["w1", "mixer.b"], "rowwise")
        with fp8.fp8_autocast():
            outputs.append(model(x))
    assert error(*outputs) < 5e-3


def test_mixing_keeps_a_history_for_forward_only(device):
    model = net(device, layers=1)
    for x in batches(device, 2):
        with fp8.fp8_autocast(fp8.MixedRecipe(fp8.DelayedScaling(), "tensorwise")):
            loss_of(model(x)).backward()
    assert [meta.to_numpy()["casts"][0] for meta in model.stem.fp8_meta.values()] == [2, 0]


def test_bad_mixes_change_nothing():
    model = net("cpu", layers=1)
    with pytest.raises(fp8.RecipeError, match="TensorwiseScaling"):
        fp8.MixedRecipe("tensorwise", "delayed")
    with pytest.raises(fp8.RecipeError, match="history"):
        fp8.set_recipe(model, "stem", "delayed")
    with pytest.raises(fp8.ConversionError, match="'stem'"):
        fp8.set_recipe(model, ["stem", "stme"], "rowwise")
    assert model.stem._fp8.scales.quantizers is None
    with pytest.raises(fp8.RecipeError, match="rowwise_with_gw_hp"):
        as_recipe("row-wise")
