import copy

import pytest
import torch
from torch import nn

import fp8autocast as fp8
from fp8autocast.calibration import rounding
from tests.support.language_models import chain, frozen, gpt2, llama, snapshot, tokens
from tests.support.zoo import error

WIDTH = 272  # two runs of 128 and part of a third


def correlated(count, device="cpu"):
    mixing = torch.randn(24, WIDTH, generator=torch.Generator().manual_seed(1))
    return (torch.randn(count, 24) @ mixing + 0.5 * torch.randn(count, WIDTH)).to(device)


def round_for(model, batches, scheme="rowwise", **options):
    if scheme == "static":
        fp8.calibrate(model, batches, progress=False)
    return fp8.round_weights(model, batches, scheme, progress=False, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scheme", ["static", "rowwise", "blockwise"])
def test_the_frozen_weights_give_less_error_on_other_inputs_with_the_same_scales(scheme, dtype, device):
    original = nn.Sequential(nn.Linear(WIDTH, 144, bias=False)).to(device, dtype)
    x, held_out = correlated(1024, device).to(dtype), correlated(256, device).double()
    rounded = copy.deepcopy(original)
    assert round_for(rounded, x.split(256), scheme) == 1
    chosen = rounded[0].weight.detach().clone()
    nearest, better = (frozen(one, scheme, x)[0] for one in (copy.deepcopy(original), rounded))
    exact = held_out @ original[0].weight.double().T
    errors = [error(held_out @ one.weight.double().T, exact) for one in (nearest, better)]
    assert errors[1] < 0.6 * errors[0]
    assert torch.equal(better.weight_scale, nearest.weight_scale)
    assert error(better.weight.clone(), chosen) < 0.005  # freezing rounds little more; the nearest is 0.026 away


def test_uncorrelated_inputs_leave_the_nearest_values():
    model = nn.Sequential(nn.Linear(32, 16))
    nearest = frozen(copy.deepcopy(model), "rowwise", None)
    round_for(model, [torch.eye(32)])
    assert snapshot(frozen(model, "rowwise", None)) == snapshot(nearest)


@pytest.mark.parametrize("make", [llama, gpt2])
def test_several_passes_give_what_one_does_and_only_chosen_weights_change(make, monkeypatch):
    before = make()
    one, several = copy.deepcopy(before), copy.deepcopy(before)
    count = round_for(one, [tokens()], skip="mlp")
    monkeypatch.setattr(rounding, "MOMENT_BYTES", 1)
    assert round_for(several, iter([tokens()]), skip="mlp") == count and snapshot(one) == snapshot(several)
    changed = [name for name, value in before.state_dict().items() if not torch.equal(value, one.state_dict()[name])]
    assert len(changed) == count == fp8.quantize_model_fp8(one, skip="mlp")
    assert all("attn." in name and name.endswith(".weight") for name in changed)


def test_padding_does_not_count():
    plain, ids = llama(), tokens()
    padded, mask = copy.deepcopy(plain), (torch.arange(24) < 16).long().expand(2, 24)
    round_for(plain, [{"input_ids": ids, "attention_mask": mask}])
    round_for(padded, [{"input_ids": ids.where(mask == 1, 0), "attention_mask": mask}])
    assert snapshot(plain) == snapshot(padded)


@pytest.mark.parametrize("x", [torch.zeros(4, 32), torch.ones(1, 32), torch.tensor([[1e12] + [1e-12] * 31])])
def test_degenerate_inputs_keep_the_weights_close(x):
    model = nn.Sequential(nn.Linear(32, 16))
    model[0].weight.data[3] = 0
    before = model[0].weight.detach().clone()
    round_for(model, [x])
    assert ((model[0].weight - before).abs() <= before.abs().amax(1, keepdim=True) / 8).all()


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "empty"),
        ([torch.ones(2, 32), torch.full((2, 32), torch.nan)], {}, "input of '0' is not finite"),
        ([torch.ones(2, 32)], {"forward": lambda model, x: model[2](model[0](x) / 0)}, "input of '2' is not finite"),
        ([torch.ones(2, 32)], {"forward": lambda model, x: x}, "No layer"),
        ([torch.ones(2, 32)], {"scheme": "static"}, "need calibration"),
    ],
)
def test_bad_input_changes_nothing(batches, options, message, monkeypatch):
    monkeypatch.setattr(rounding, "MOMENT_BYTES", 1)
    before = snapshot(model := chain(32, 32, 16))
    with pytest.raises(fp8.CalibrationError, match=message):
        fp8.round_weights(model, batches, progress=False, **options)
    assert snapshot(model) == before


def test_a_frozen_model_is_refused():
    with pytest.raises(fp8.CalibrationError, match="already frozen in FP8; round the original"):
        round_for(frozen(chain(32, 16), "rowwise", None), [torch.ones(2, 32)])
