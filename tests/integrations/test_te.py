"""The take-over without a GPU: stand-ins with Transformer Engine's attributes, holding state that it recorded."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8autocast as fp8
from fp8autocast.integrations.transformer_engine import take_over
from tests.support.paths import FIXTURES

TRACE = FIXTURES / "te_trace.npz"


def stand_in(name, parameters, **attributes):
    module = type(name, (nn.Module,), {"__module__": "transformer_engine.pytorch.module.stand_in"})()
    for key, value in ({"fp8_meta": {}} | attributes).items():
        setattr(module, key, value)
    for key, shape in parameters.items():
        setattr(module, key, nn.Parameter(torch.randn(shape) / 4))
    return module


def linear(**attributes):
    return stand_in("Linear", {"weight": (48, 64)}, bias=torch.empty(0), **attributes)


def recorded(scale, history):
    return SimpleNamespace(scale=torch.as_tensor(scale), amax_history=torch.as_tensor(history))


def relative(ours, theirs):
    return ((ours.double() - theirs.double()).norm() / theirs.double().norm()).item()


@pytest.mark.parametrize("run", [0, 1])
def test_goes_on_from_recorded_state_as_transformer_engine_did(run):
    with np.load(TRACE) as file:
        options = json.loads(str(file["about"]))["recipes"][run]
        trace = {key[2:]: torch.from_numpy(file[key]) for key in file if key.startswith(f"{run}/")}
    recipe = fp8.DelayedScaling(**options | {"fp8_format": fp8.Format[options["fp8_format"]]}, guard=False)
    meta = {
        f"scaling_{way}": recorded(trace[f"scale_{way}"][4], trace[f"amax_history_{way}"][4]) for way in ("fwd", "bwd")
    }
    layer = take_over(linear(fp8_meta=meta).bfloat16())
    for step in range(5, 10):
        layer.weight.data, layer.weight.grad = trace["weight"][step].bfloat16(), None
        with fp8.fp8_autocast(recipe):
            y = layer(trace["x"][step].bfloat16())
        y.backward(trace["grad_output"][step].bfloat16())
        assert relative(y, trace["y"][step]) < 4e-3 and relative(layer.weight.grad, trace["grad_weight"][step]) < 4e-3
        assert torch.equal(layer.fp8_meta["scaling_fwd"].scale, trace["scale_fwd"][step])
        assert torch.equal(layer.fp8_meta["scaling_fwd"].amax_history, trace["amax_history_fwd"][step])
        assert torch.equal(layer.fp8_meta["scaling_bwd"].scale, trace["scale_bwd"][step - 1])


def feed_forward(centered=False, **attributes):
    shapes = {"layer_norm_weight": 32, "fc1_weight": (128, 32), "fc1_bias": 128, "fc2_weight": (32, 64), "fc2_bias": 32}
    defaults = {"layer_norm_bias": None, "eps": 1e-5, "zero_centered_gamma": centered, "activation": "swiglu"}
    return stand_in("LayerNormMLP", shapes, **defaults | attributes)


@pytest.mark.parametrize("centered", [False, True])
def test_layer_norm_mlp_is_fused_and_each_gemm_gets_its_state(centered):
    state = recorded(torch.arange(1.0, 7), torch.tensor([[0.0] * 6, [1, 2, 3, float("inf"), 5, 6]]))
    theirs, x = feed_forward(centered, fp8_meta={"scaling_fwd": state}), torch.randn(16, 32)
    normed = x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * (theirs.layer_norm_weight + centered)
    hidden = F.linear(normed, theirs.fc1_weight, theirs.fc1_bias)
    expected = F.linear(F.silu(hidden[:, :64]) * hidden[:, 64:], theirs.fc2_weight, theirs.fc2_bias)
    ours = take_over(theirs)
    assert fp8.summary(ours).fused == {"norm": "RMSNorm + cast", "mlp": "SwiGLU feed-forward of fc1, fc2"}
    assert ours.mlp.fc2.fp8_meta["scaling_fwd"].scale.tolist() == [4, 5, 6]
    assert ours.mlp.fc2.fp8_meta["scaling_fwd"].amax_history[-1].tolist() == [0, 5, 6]
    assert relative(ours(x), expected) < 1e-5
    with fp8.fp8_autocast():
        assert 0.005 < relative(ours(x), expected) < 0.1


def test_parameters_sharing_and_other_layers_stay():
    shared, norm = linear(), stand_in("RMSNorm", {"weight": 48})
    model = nn.Sequential(shared, norm, nn.Linear(48, 64), shared).eval()
    before = [*map(id, model.parameters())]
    assert take_over(model) is model and [*map(id, model.parameters())] == before
    assert model[0] is model[3] and isinstance(model[0], fp8.Linear) and model[0].bias is None and not model[0].training
    assert model[1] is norm and type(model[2]) is nn.Linear


def test_their_state_dict_loads_and_its_pickle_is_not_read():
    theirs = nn.Sequential(feed_forward(), linear())
    saved = theirs.state_dict() | {"0._extra_state": b"no pickle", "1._extra_state": b"no pickle"}
    ours = take_over(nn.Sequential(feed_forward(), linear()))
    ours.load_state_dict(saved)
    assert all(torch.equal(a, b) for a, b in zip(ours.parameters(), theirs.parameters(), strict=True))
    assert "0._extra_state" in saved


def hooked():
    (layer := linear()).register_forward_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: linear(return_bias=True), "return_bias=True"),
        (lambda: linear(tp_size=2), "tp_size=2"),
        (lambda: linear().double(), "float64"),
        (lambda: feed_forward(activation="qgelu"), "qgelu"),
        (lambda: stand_in("Linear", {"q_weight": (16, 16)}), "parameters_split"),
        (lambda: stand_in("TransformerLayer", {}, inner=linear()), "TransformerLayer"),
        (hooked, "hooks"),
        (lambda: linear(fp8_meta={"scaling_bwd": recorded([0.0, 1.0], [[0.0, 0.0]])}), "scale holds 0"),
    ],
)
def test_what_cannot_be_taken_over_is_named_and_nothing_changes(build, message):
    model = nn.Sequential(first := linear(), build())
    with pytest.raises(fp8.FP8Error, match=f"Cannot take over '1'.*{message}"):
        take_over(model)
    assert model[0] is first


def test_a_model_of_plain_layers_is_pointed_to_convert():
    with pytest.raises(fp8.ConversionError, match="convert"):
        take_over(nn.Linear(16, 16))
