"""A fusion is one file, and a place in a list. This one runs `tanh(layer(x))` with the tanh in place."""

from typing import NamedTuple

import pytest
import torch
from torch import nn

import fp8autocast as fp8
from fp8autocast import fusions
from fp8autocast.fusions.base import Fusion, layers_of
from fp8autocast.fusions.tracing.graph import LAYER, NotFusable
from fp8autocast.nn.base import LinearLayer, project, weight_of
from tests.support.zoo import error


class TanhMatch(NamedTuple):
    layers: tuple
    stacked: int = 1


class LinearTanh(Fusion):
    name = "linear + tanh"

    def input_width(self, module, layers):
        return weight_of(*layers.values()).shape[1] if len(layers) == 1 else None

    def match(self, module, trace):
        trace.require_complete_and_pure()
        if [step.op for step in trace.steps] != [LAYER, "tanh"]:
            raise NotFusable("it is not one layer and a tanh")
        layer, tanh = trace.steps
        if (layer.args, tanh.args, trace.result) != ((trace.input,), (layer,), tanh):
            raise NotFusable("they do not follow each other")
        return TanhMatch((layer.path,))

    def can_run(self, module, match, x):
        (layer,) = layers_of(module, match)
        return isinstance(layer, LinearLayer) and layer._fp8_can_fuse([layer], x)

    def forward(self, module, match, call):
        return project(layers_of(module, match), call.x, call.norm)[0].tanh_()

    def describe(self, module, match):
        return "tanh in place"


def ops_of(run, x):
    with torch.profiler.profile() as profile, fp8.fp8_autocast(), torch.no_grad():
        y = run(x)
    return y, {event.name for event in profile.events()}


@pytest.mark.parametrize("frozen", [False, True])
def test_it_serves_training_and_frozen_layers_until_the_module_changes(monkeypatch, frozen):
    monkeypatch.setattr("fp8autocast.fusions.planning.FUSIONS", [*fusions.FUSIONS, LinearTanh()])
    model, x = nn.Sequential(nn.Linear(32, 48), nn.Tanh()), torch.randn(8, 32)
    exact = model(x)
    (fp8.quantize_model_fp8 if frozen else fp8.convert)(model)
    y, ops = ops_of(model, x)
    assert fp8.summary(model).fused == {"": "tanh in place"} and "aten::tanh_" in ops and error(y, exact) < 0.06
    y, ops = ops_of(model.append(nn.ReLU()), x)
    assert "aten::tanh_" not in ops and error(y, exact.relu()) < 0.06
    assert "not one layer and a tanh" in fp8.summary(model).not_fused[""]
