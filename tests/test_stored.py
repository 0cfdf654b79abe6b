"""What each release stored opens whole, and computes what it did."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

import fp8autocast as fp8
from fp8autocast.distributed import ScalingState
from tests.support import stored, stored_mixtures
from tests.support.language_models import frozen, tokens
from tests.support.paths import FIXTURES
from tests.support.zoo import error

SINCE_0_3 = "hand_written", "exact_scales", "packed", "adapters_on_experts"


class Lenient:
    """In pickle's place. An empty module stands in for a class that this release of another library lacks."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            try:
                return super().find_class(module, name)
            except (ImportError, AttributeError):
                if module.startswith("fp8autocast"):
                    raise
                return type(name, (torch.nn.Module,), {})


class Release:
    def __init__(self, version):
        self.version, self.folder = version, FIXTURES / f"stored_{version}"
        self.expected = torch.load(self.folder / "expected.pt")

    def unpickled(self, name, **options):
        if name in SINCE_0_3 and self.version in ("0.1.1", "0.2.0"):
            pytest.skip("this release had no such model")
        return torch.load(self.folder / f"{name}.pt", weights_only=False, **options)

    def assert_computes(self, model, name):
        torch.testing.assert_close(stored.step(model), self.expected[name], rtol=1e-4, atol=1e-6)

    def assert_trains(self, model, name):
        """A language model has enough values for another CPU's last bits to tip one's rounding to FP8."""
        (loss, *grads), (old_loss, *old_grads) = stored_mixtures.step(model), self.expected[name]
        assert loss.item() == pytest.approx(old_loss.item(), rel=1e-3)
        assert error(*(torch.cat([one.flatten() for one in both]) for both in (grads, old_grads))) < 0.02


@pytest.fixture(params=["0.1.1", "0.2.0", "0.3.0"])
def release(request):
    return Release(request.param)


@pytest.fixture(params=["0.2.0", "0.3.0"])
def with_experts(request):
    pytest.importorskip("transformers")
    return Release(request.param)


@pytest.mark.parametrize("name", stored.MODELS)
def test_a_pickled_model_goes_on_where_it_stopped(name, release):
    model = release.unpickled(name)
    torch.save(model, file := io.BytesIO())
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for one in (model, *copies):
        release.assert_computes(one, name)
    old, new = fp8.summary(model), fp8.summary(stored.MODELS[name]())
    known_then = [name for name, how in new.fused.items() if release.version != "0.1.1" or "residual" not in how]
    if name in ("frozen_rowwise", "frozen_encoder") and release.version in (
        "0.1.1",
        "0.2.0",
    ):  # only their layers were fused then
        known_then = [name for name in known_then if "feed-forward" in new.fused[name] or "one cast" in new.fused[name]]
    assert old.layers == new.layers and list(old.fused) == known_then


def test_a_pickled_model_compiles_and_freezes(release):
    torch.compiler.reset()
    release.assert_computes(torch.compile(release.unpickled("fused"), backend="aot_eager", fullgraph=True), "fused")
    assert fp8.summary(stored.frozen(release.unpickled("fused"), "static")).coverage == 1


def test_a_pickled_recipe_and_meta(release):
    recipe, meta = release.unpickled("recipe_and_meta")
    assert recipe == stored.RECIPE and torch.equal(meta.scale, release.expected["scale"])
    layer = fp8.Linear(16, 16)
    with fp8.fp8_autocast(recipe):
        layer(torch.full((4, 16), 8.0))
    assert layer.fp8_meta["scaling_fwd"].scale[0] == 56


def test_a_frozen_state_dict(release):
    model = stored.MODELS["frozen_static"]()
    model.load_state_dict(torch.load(release.folder / "frozen_state_dict.pt"))
    release.assert_computes(model, "frozen_static")


def test_float8_tensors(release):
    values = [one.dequantize() for one in torch.load(release.folder / "float8_tensors.pt")]
    torch.testing.assert_close(values, release.expected["float8_tensors"], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint(release):
    model = fp8.convert(stored.Layer(stored.WIDTH, True))
    dcp.load({"model": model, "fp8": ScalingState(model)}, checkpoint_id=release.folder / "distributed")
    release.assert_computes(model, "fused")


def test_the_scaling_state_of_a_mixture_of_experts(release):
    pytest.importorskip("transformers")
    model = stored.mixture()
    fp8.load_meta(model, release.folder / "mixture.npz")
    assert torch.equal(
        model.model.layers[0].self_attn.o_proj.fp8_meta["scaling_fwd"].scale, release.expected["mixture"]
    )


@pytest.mark.parametrize("name", stored_mixtures.MODELS)
def test_a_pickled_language_model(name, with_experts, tmp_path):
    """transformers and peft can run only their own release's objects. What is ours in them serves under any."""
    old, new = with_experts.unpickled(name, pickle_module=Lenient), stored_mixtures.MODELS[name]()
    new.load_state_dict(old.state_dict())
    if name in ("experts", "packed"):
        fp8.save_meta(old, tmp_path / "meta.npz")
        fp8.load_meta(new, tmp_path / "meta.npz")
    with_experts.assert_trains(new, name)
    if stored_mixtures.versions() == with_experts.expected["versions"]:
        with_experts.assert_trains(old, name)


def test_the_scaling_state_of_experts(with_experts):
    model = fp8.convert(stored_mixtures.small())
    fp8.load_meta(model, with_experts.folder / "experts.npz")
    histories = {key: meta.amax_history for key, meta in model.model.layers[0].mlp.experts.fp8_meta.items()}
    torch.testing.assert_close(histories, with_experts.expected["histories"], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_with_experts(with_experts):
    model = fp8.convert(stored_mixtures.small(), fuse_loss=True)
    dcp.load({"model": model, "fp8": ScalingState(model)}, checkpoint_id=with_experts.folder / "distributed_experts")
    with_experts.assert_trains(model, "experts")


def test_a_state_dict_with_frozen_experts(with_experts):
    model = frozen(stored_mixtures.small(), "rowwise", None)
    model.load_state_dict(torch.load(with_experts.folder / "frozen_experts_state_dict.pt"))
    with_experts.assert_trains(model, "frozen_experts")


@pytest.mark.parametrize("scheme", stored_mixtures.EXPORTS)
def test_an_export_with_experts_computes_what_transformers_did(scheme, with_experts):
    model = fp8.load(with_experts.folder / f"export_{scheme}")
    limit = 0.1 if scheme == "blockwise" else 0.02  # under blocks on a CPU, transformers rounds no activation
    assert error(model(tokens()).logits, with_experts.expected[f"export_{scheme}"]) < limit
