"""Static scales are never made from amaxes of other weights."""

import copy

import pytest
import torch

import fp8autocast as fp8
from tests.support.checkpoints import tensors_in
from tests.support.language_models import llama, tokens, with_lora


def train(model, steps, recipe="delayed", enabled=True):
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 1e-5, fused=True)
    for _ in range(steps):
        with fp8.fp8_autocast(recipe, enabled=enabled):
            loss = model(tokens(), labels=tokens()).loss
        loss.backward()
        optimizer.step()
    return model


def calibrated():
    return fp8.calibrate(llama(), [tokens()], progress=False)


def changed(model, name, factor):
    model.get_parameter(name).data *= factor
    return model


def loading(model, other):
    model.load_state_dict(other.state_dict())
    return model


def through_a_file(model, folder):
    fp8.save_meta(model, folder / "meta.npz")
    fp8.load_meta(other := fp8.convert(loading(llama(), model)), folder / "meta.npz")
    return other


def rounded(model):
    fp8.round_weights(model, [tokens()], "static", progress=False)
    return model


UP, NORM = "model.layers.0.mlp.up_proj.weight", "model.layers.0.input_layernorm.weight"
STALE = {
    "another recipe": lambda _: train(train(fp8.convert(llama()), 2), 2, "rowwise"),
    "high precision": lambda _: train(calibrated(), 2, enabled=False),
    "adapters": lambda _: train(with_lora(train(fp8.convert(llama()), 1)), 2, "rowwise"),
    "an edited norm": lambda _: changed(calibrated(), NORM, 1.1),
    "other weights": lambda _: loading(calibrated(), changed(llama(), UP, -1)),
    "a copy": lambda _: changed(copy.deepcopy(calibrated()), NORM, 2),
    "a file": lambda folder: through_a_file(changed(train(fp8.convert(llama()), 2), UP, 2), folder),
}
CURRENT = {
    "training": lambda _: train(calibrated(), 3),
    "a cast": lambda _: calibrated().bfloat16(),
    "rounding": lambda _: rounded(calibrated()),
    "another model's training": lambda _: [calibrated(), train(llama(), 2, enabled=False)][0],
    "calibrating again": lambda _: fp8.calibrate(STALE["another recipe"](_), [tokens()], progress=False),
    "a file": lambda folder: through_a_file(train(fp8.convert(llama()), 2), folder),
}


def is_static(folder):
    return any(name.endswith("input_scale") for name in tensors_in(folder))


@pytest.mark.parametrize("case", STALE)
def test_after_a_change_the_default_is_rowwise_and_static_is_refused(case, tmp_path):
    model = STALE[case](tmp_path)
    for call in (
        lambda: fp8.export(model, tmp_path / "out", "static"),
        lambda: fp8.quantize_model_fp8(model, "static"),
    ):
        with pytest.raises(fp8.CalibrationError, match="last measured"):
            call()
    with pytest.warns(fp8.FP8Warning, match="row-wise"):
        fp8.export(model, tmp_path / "out")
    assert not is_static(tmp_path / "out")


@pytest.mark.parametrize("case", CURRENT)
def test_amaxes_that_still_hold_are_used(case, tmp_path):
    fp8.export(CURRENT[case](tmp_path), tmp_path / "out")
    assert is_static(tmp_path / "out")
