"""A converted layer whose input or weight is a Float8Tensor."""

import pytest
import torch
from torch import nn

import fp8autocast as fp8
from fp8autocast.tensor import Float8Tensor


def gradients(layer, x, recipe, prepare):
    x = x.clone().requires_grad_()
    with fp8.fp8_autocast(recipe):
        y = layer(prepare(x))
    return y, *torch.autograd.grad(y.square().sum(), [x, layer.weight, layer.bias])


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise"])
@pytest.mark.parametrize("width", [32, 50])
def test_an_input_in_fp8_is_used_as_it_is(device, recipe, width):
    first, second = (fp8.Linear(width, 48, device=device) for _ in range(2))
    second.load_state_dict(first.state_dict())
    x = torch.randn(2, 7, width, device=device)
    expected = gradients(first, x, recipe, lambda x: x)
    for a, b in zip(gradients(second, x, recipe, Float8Tensor.from_tensor), expected, strict=True):
        torch.testing.assert_close(a, b, rtol=1e-5, atol=1e-5)
    recorded = second.fp8_meta["scaling_fwd"].amax_history.amax(0)[:2] > 0
    assert recorded.tolist() == [False, recipe == "delayed"]


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise"])
@pytest.mark.parametrize("options", [{"axis": -1}, {"fp8_dtype": torch.float8_e5m2}])
def test_other_forms_are_cast_again(recipe, options):
    layer, x = fp8.Linear(32, 48), torch.randn(7, 32)
    actual = gradients(layer, x, recipe, lambda x: Float8Tensor.from_tensor(x, **options))
    expected = gradients(layer, x, recipe, lambda x: Float8Tensor.from_tensor(x, **options).dequantize())
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, b)


def test_a_frozen_weight_in_fp8():
    layer, x = fp8.Linear(32, 48, bias=False), torch.randn(7, 32)
    layer.weight = nn.Parameter(Float8Tensor.from_tensor(layer.weight.detach()), requires_grad=False)
    with fp8.fp8_autocast():
        y = layer(x)
    torch.testing.assert_close(y, Float8Tensor.from_tensor(x).dequantize() @ layer.weight.dequantize().T)
    torch.testing.assert_close(layer(x), x @ layer.weight.dequantize().T)


def test_an_unknown_subclass_is_refused():
    x = torch.nested.nested_tensor([torch.ones(2, 32), torch.ones(3, 32)], layout=torch.jagged)
    with pytest.raises(fp8.InputError, match="NestedTensor"), fp8.fp8_autocast():
        fp8.Linear(32, 48)(x)
