"""Fast accumulation truncates, so by default only short sums have it."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fp8autocast as fp8
from tests.support.language_models import with_lora
from tests.support.zoo import error


class FastAccumFlags(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen += [value for one, value in zip(op._schema.arguments, args, strict=False) if one.name == "fast_accum"]
        return op(*args, **(kwargs or {}))


def training(recipe, adapters=False):
    def make(layer, setting, folder):
        model = fp8.convert(with_lora(nn.Sequential(layer), ["0"]) if adapters else layer)
        return fp8.fp8_autocast(recipe(fast_accum_fprop=setting))(model)

    return make


def experts(layer, setting, folder):
    grouped = fp8.GroupedLinear(1, layer.in_features, layer.out_features, device=layer.weight.device)
    grouped.weight.data.copy_(layer.weight)
    block = fp8.fp8_autocast(fp8.DelayedScaling(fast_accum_fprop=setting))
    return block(lambda x: grouped(x, torch.tensor([len(x)], device=x.device)))


def frozen(layer, setting, folder):
    fp8.quantize_model_fp8(layer, fast_accum=setting)
    return layer


def loaded(layer, setting, folder):
    fp8.export(layer, folder, "rowwise")
    return fp8.load(folder, copy.deepcopy(layer), **{} if setting is None else {"fast_accum": setting})


ROUTES = {
    "delayed": training(fp8.DelayedScaling),
    "rowwise": training(fp8.RowwiseScaling),
    "lora": training(fp8.DelayedScaling, adapters=True),
    "experts": experts,
    "frozen": frozen,
    "loaded": loaded,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "width, setting, fast", [(4096, None, True), (4112, None, False), (4112, True, True), (64, False, False)]
)
def test_the_width_decides_unless_the_user_has(device, route, width, setting, fast, tmp_path):
    run = ROUTES[route](nn.Linear(width, 16, bias=False, device=device), setting, tmp_path)
    with FastAccumFlags() as flags:
        run(torch.randn(16, width, device=device))
    assert flags.seen == [fast]


@pytest.mark.gpu
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("width", [2048, 4096, 4112, 8192, 14336, 32768])
def test_data_with_a_mean_is_accurate_at_every_width(route, width, tmp_path):
    layer, x = nn.Linear(width, 256, bias=False, device="cuda"), torch.randn(512, width, device="cuda") + 2
    layer.weight.data.normal_(2, 1)
    exact = x.double() @ layer.weight.double().t()
    found = error(ROUTES[route](layer, None, tmp_path)(x), exact)
    print(f"{route} at {width}: {found:.4f}")
    assert found < 0.08


@pytest.mark.gpu
@pytest.mark.parametrize("width", [4112, 5120, 13824, 32768])
@pytest.mark.parametrize("mean, limit", [(0, 0.045), (2, 0.08)])
def test_a_long_sum_with_row_scales_and_a_bias_is_taken_in_parts(width, mean, limit):
    layer, x = nn.Linear(width, 272, device="cuda").bfloat16(), torch.randn(300, width, device="cuda").bfloat16() + mean
    layer.weight.data.normal_(mean, 1), layer.bias.data.normal_(0, 100)
    exact = x.double() @ layer.weight.double().t() + layer.bias.double()
    assert error(frozen(layer, None, None)(x), exact) < limit


@pytest.mark.parametrize("setting", [None, True, False])
def test_a_copy_keeps_the_setting(setting):
    assert copy.deepcopy(fp8.DelayedScaling(fast_accum_fprop=setting)).fast_accum_fprop is setting
