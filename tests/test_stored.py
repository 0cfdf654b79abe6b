"""What 0.1.1 stored opens whole, and computes what it did."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp

import fp8autocast as fp8
from fp8autocast.distributed import ScalingState
from tests.support import stored
from tests.support.paths import FIXTURES

FOLDER = FIXTURES / "stored_0.1.1"
EXPECTED = torch.load(FOLDER / "expected.pt")


def unpickled(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


def assert_computes(model, name):
    torch.testing.assert_close(stored.step(model), EXPECTED[name], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", stored.MODELS)
def test_a_pickled_model_goes_on_where_it_stopped(name):
    model = unpickled(name)
    torch.save(model, file := io.BytesIO())
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for one in (model, *copies):
        assert_computes(one, name)
    old, new = fp8.summary(model), fp8.summary(stored.MODELS[name]())
    known_then = [name for name, how in new.fused.items() if not how.startswith("residual")]
    assert old.layers == new.layers and list(old.fused) == known_then


def test_a_pickled_model_compiles_and_freezes():
    torch.compiler.reset()
    assert_computes(torch.compile(unpickled("fused"), backend="aot_eager", fullgraph=True), "fused")
    assert fp8.summary(stored.frozen(unpickled("fused"), "static")).coverage == 1


def test_a_pickled_recipe_and_meta():
    recipe, meta = unpickled("recipe_and_meta")
    assert recipe == stored.RECIPE and torch.equal(meta.scale, EXPECTED["scale"])
    layer = fp8.Linear(16, 16)
    with fp8.fp8_autocast(recipe):
        layer(torch.full((4, 16), 8.0))
    assert layer.fp8_meta["scaling_fwd"].scale[0] == 56


def test_a_frozen_state_dict():
    model = stored.MODELS["frozen_static"]()
    model.load_state_dict(torch.load(FOLDER / "frozen_state_dict.pt"))
    assert_computes(model, "frozen_static")


def test_float8_tensors():
    values = [one.dequantize() for one in torch.load(FOLDER / "float8_tensors.pt")]
    torch.testing.assert_close(values, EXPECTED["float8_tensors"], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint():
    model = fp8.convert(stored.Layer(stored.WIDTH, True))
    dcp.load({"model": model, "fp8": ScalingState(model)}, checkpoint_id=FOLDER / "distributed")
    assert_computes(model, "fused")


def test_the_scaling_state_of_a_mixture_of_experts():
    pytest.importorskip("transformers")
    model = stored.mixture()
    fp8.load_meta(model, FOLDER / "mixture.npz")
    assert torch.equal(model.model.layers[0].self_attn.o_proj.fp8_meta["scaling_fwd"].scale, EXPECTED["mixture"])
