import pytest
import torch

import fp8autocast as fp8
from fp8autocast.integrations.accelerate import attach
from tests.support.integrations import assert_same_run, batch, casts, logs, mlp, same_weights

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("error::fp8autocast.FP8Warning")


def run(folder, *, resume=False, device="cpu", late=False):
    """Two models in a chain, for four steps; saves after the second, or starts from there."""
    accelerator = accelerate.Accelerator(cpu=device == "cpu", mixed_precision="bf16")
    models = [mlp(seed) if late else attach(accelerator, mlp(seed)) for seed in range(2)]
    optimizer = torch.optim.AdamW([weight for model in models for weight in model.parameters()], lr=0.01)
    *models, optimizer = accelerator.prepare(*models, optimizer)
    for model in models if late else ():
        attach(accelerator, model)
    if resume:
        accelerator.load_state(str(folder))
    for step in range(2 * resume, 4):
        accelerator.backward(models[1](models[0](batch(step).to(accelerator.device))).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            accelerator.save_state(str(folder))
    return torch.nn.ModuleList(models)


@pytest.mark.parametrize("late", [False, True], ids=["before_prepare", "after_prepare"])
def test_resumes_exactly(tmp_path, device, late):
    whole = run(tmp_path, device=device.type, late=late)
    assert casts(whole) == 4
    assert_same_run(run(tmp_path, resume=True, device=device.type, late=late), whole)


def test_a_checkpoint_without_the_state_is_logged(tmp_path):
    whole = run(tmp_path)
    (tmp_path / "fp8_meta.npz").unlink()
    with logs("fp8_meta.npz"):
        assert not same_weights(run(tmp_path, resume=True), whole)


def test_unwrapping_keeps_fp8():
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    model = accelerator.unwrap_model(accelerator.prepare(attach(accelerator, mlp())), keep_fp32_wrapper=False)
    model(batch(0))
    assert casts(model) == 1


def test_misuse_is_refused():
    accelerator, model = accelerate.Accelerator(cpu=True), mlp()
    with pytest.raises(fp8.InputError, match=r"attach\(accelerator, model\)"):
        attach(model, accelerator)
    attach(accelerator, model)
    with pytest.raises(fp8.StateError, match="already attached"):
        attach(accelerator, model)
