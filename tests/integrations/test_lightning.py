import pytest
import torch

import fp8autocast as fp8
from tests.support.integrations import assert_same_run, batch, casts, logs, mlp, same_weights

L = pytest.importorskip("lightning")
from fp8autocast.integrations.lightning import FP8FabricPrecision, FP8Precision  # noqa: E402
from tests.support.lightning import fit  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::fp8autocast.FP8Warning")
PRECISIONS = {"bf16-mixed": torch.bfloat16, "bf16-true": torch.bfloat16, "32-true": torch.float32}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_trainer_resumes_exactly(tmp_path, precision, device):
    def run(epochs, **options):
        return fit(epochs, FP8Precision(precision=precision), accelerator=device.type, **options)

    whole = run(2)
    assert casts(whole) == 4 and whole.validated_in_fp8 and whole.computed_in == PRECISIONS[precision]
    run(1, save=tmp_path / "half.ckpt")
    assert_same_run(run(2, resume=tmp_path / "half.ckpt"), whole)


def test_trainer_logs_a_checkpoint_without_the_state(tmp_path):
    fit(1, FP8Precision(), save=tmp_path / "half.ckpt")
    saved = torch.load(tmp_path / "half.ckpt", weights_only=True)
    del saved["FP8Precision"]
    torch.save(saved, tmp_path / "half.ckpt")
    with logs("no FP8 scaling state"):
        assert not same_weights(fit(2, FP8Precision(), resume=tmp_path / "half.ckpt"), fit(2, FP8Precision()))


def fabric_run(file, precision="bf16-mixed", *, resume=False, accelerator="cpu"):
    fabric = L.Fabric(accelerator=accelerator, devices=1, plugins=(plugin := FP8FabricPrecision(precision=precision)))
    model = mlp()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    state = {"model": model, "optimizer": optimizer, "fp8": plugin}
    if resume:
        fabric.load(file, state, weights_only=True)
    for step in range(2 * resume, 4):
        y = model(batch(step).to(fabric.device))
        with fabric.autocast():
            loss = y.square().mean()
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            fabric.save(file, state)
    return model.module


@pytest.mark.parametrize("precision", PRECISIONS)
def test_fabric_resumes_exactly(tmp_path, precision, device):
    whole = fabric_run(tmp_path / "half.ckpt", precision, accelerator=device.type)
    assert casts(whole) == 4
    assert_same_run(fabric_run(tmp_path / "half.ckpt", precision, resume=True, accelerator=device.type), whole)


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state["1"]["2"]["scaling_bwd"]["scale"].fill_(float("nan")),
        lambda state: state["1"]["2"].pop("scaling_bwd"),
        lambda state: state["1"].pop("2"),
        lambda state: state.pop("1"),
    ],
)
def test_damaged_state_changes_no_model(damage):
    plugin = FP8FabricPrecision()
    models = [plugin.convert_module(mlp()) for _ in range(2)]
    state = plugin.state_dict()
    with plugin.forward_context():
        models[0](batch(0))
    damage(state)
    with pytest.raises(fp8.MetaError):
        plugin.load_state_dict(state)
    assert casts(models[0]) == 1


def test_a_model_without_linear_layers_warns():
    with pytest.warns(fp8.FP8Warning, match="No layer of Conv1d"):
        FP8FabricPrecision().convert_module(torch.nn.Conv1d(2, 2, 1))


def test_float16_is_refused():
    with pytest.raises(fp8.RecipeError, match="bf16-mixed"):
        FP8Precision(precision="16-mixed")
