"""A type that the tracer takes for certain is the one that torch gives, on either device and under autocast."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

from fp8autocast.fusions.tracing.graph import INPUT, Node, Trace
from fp8autocast.fusions.tracing.stand_ins import Computed, StandIn
from fp8autocast.fusions.tracing.tracer import Settings, Tracer

WIDTH = 32
FORMULAS = [
    *("x + y", "x - y", "x * y", "x / y", "2 - x", "2 * x", "x / 2", "1 / x", "-x", "x**2", "2**x", "x.square()"),
    *("x.sqrt()", "x.rsqrt()", "x.reciprocal()", "x.erf()", "x.tanh()", "x.sigmoid()", "x.contiguous()"),
    *("F.silu(x)", "F.gelu(x)", "F.relu(x)", "F.dropout(x, 0.5)", "x.clone().pow_(2)", "x.clone().add_(y)"),
    *("x.mean(-1, keepdim=True)", "x.sum(-1, keepdim=True)", "x.var(-1, keepdim=True)", "torch.cat([x, x], dim=-1)"),
    *("F.layer_norm(x, (WIDTH,))", "F.rms_norm(x, (WIDTH,))", "F.rms_norm(x, (WIDTH,), y)"),
]


def traced_type(function, dtypes, autocast):
    tracer = Tracer(function, torch.bfloat16 if autocast else None, Settings(lambda _: False))
    nodes = [Node(INPUT, dtype=dtype, width=WIDTH) for dtype in dtypes]
    root = tracer.begin(Trace(nodes[0]), [])
    return tracer.run_function(root, [StandIn(tracer, Computed(node, True)) for node in nodes], {}).result.dtype


def real_type(function, dtypes, device, autocast):
    """`torch.autocast` would turn itself off for a device that is not there."""
    before = torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, autocast)
    torch.set_autocast_dtype(device, torch.bfloat16)
    try:
        with FakeTensorMode():
            x, y = (
                torch.empty(4, WIDTH, dtype=dtypes[0], device=device),
                torch.empty(WIDTH, dtype=dtypes[1], device=device),
            )
            return function(x, y).dtype
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, before)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("formula", FORMULAS)
def test_a_certain_type_is_torchs(formula):
    function = eval(f"lambda x, y: {formula}", {"torch": torch, "F": F, "WIDTH": WIDTH})
    narrow, wide = torch.bfloat16, torch.float32
    for dtypes in ((narrow, narrow), (narrow, wide), (wide, narrow)):
        assert traced_type(function, dtypes, False) == real_type(function, dtypes, "cpu", False)
        on_either = {real_type(function, dtypes, device, True) for device in ("cpu", "cuda")}
        traced = traced_type(function, dtypes, True)
        assert traced is None or on_either == {traced}
