import contextlib
import copy

import pytest
import torch

import fp8autocast as fp8
from fp8autocast.saving import meta_of
from tests.support.zoo import RECIPES, error

pytestmark = pytest.mark.filterwarnings("ignore:.*one by one")


def by_hand(layer, x, groups):
    """In float64, a row at a time. A group of -1 is none."""
    y = torch.einsum("roi,ri->ro", layer.weight[groups].double(), x.double())
    return (y if layer.bias is None else y + layer.bias[groups]) * (groups >= 0)[:, None]


@pytest.mark.parametrize("recipe", [None, *RECIPES])
@pytest.mark.parametrize("bias, sizes", [(False, (128, 256)), (True, (40, 24))])
def test_against_float64(device, recipe, bias, sizes):
    layer, x = fp8.GroupedLinear(4, *sizes, bias, device), torch.randn(340, sizes[0], device=device, requires_grad=True)
    groups = torch.tensor([0, 2, 3, -1]).repeat_interleave(torch.tensor([200, 1, 129, 10])).to(device)
    with fp8.fp8_autocast(recipe, enabled=recipe is not None):
        y = layer(x, torch.tensor([200, 200, 201, 330], dtype=torch.int32, device=device))
    expected, dy, leaves = by_hand(layer, x, groups), torch.randn_like(y), (x, *layer.parameters())
    grads = torch.autograd.grad(y, leaves, dy)
    errors = list(map(error, (y, *grads), (expected, *torch.autograd.grad(expected, leaves, dy.double()))))
    assert (0.01 < max(errors) < 0.075) if recipe else max(errors) < 1e-3
    assert not y[330:].any() and not grads[1][1].any()


@pytest.mark.parametrize("offsets", [[-5, 2, 3], [9, 4, 12], [9, 12, 21]], ids=str)
def test_offsets_out_of_range_or_order_raise_or_on_a_gpu_give_nan(device, offsets):
    layer, x = fp8.GroupedLinear(3, 32, 32, device=device), torch.randn(20, 32, device=device)
    offsets = torch.tensor(offsets, dtype=torch.int32, device=device)
    with pytest.raises(fp8.InputError, match="in order and from 0 to 20"):
        layer(x, offsets)
    with pytest.raises(fp8.InputError) if offsets.is_cpu else contextlib.nullcontext(), fp8.fp8_autocast():
        assert layer(x, offsets).isnan().all()


def test_convert_gathers_its_state_with_the_other_layers():
    model = fp8.convert(torch.nn.ModuleList([torch.nn.Linear(32, 32), fp8.GroupedLinear(2, 32, 16)]))
    other = copy.deepcopy(model)
    with fp8.fp8_autocast():
        model[1](torch.full((4, 32), 8.0), torch.tensor([2, 4], dtype=torch.int32))
    assert list(meta_of(model)) == ["0", "1.weight"] and fp8.summary(model).coverage == 1
    assert [one[1].fp8_meta["scaling_fwd"].scale[0] for one in (model, other)] == [56, 1]


@pytest.mark.parametrize("offsets", [[2, 4], torch.tensor([2.0, 4.0]), torch.tensor([4])], ids=str)
def test_bad_offsets_are_refused(offsets):
    with pytest.raises(fp8.InputError, match="pass 2 int32 ends"):
        fp8.GroupedLinear(2, 32, 16)(torch.ones(4, 32), offsets)
