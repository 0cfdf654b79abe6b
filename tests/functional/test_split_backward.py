"""Zero-bubble pipeline schedules ask for the input's gradient first, and for the weights' later."""

import pytest
import torch
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils.flop_counter import FlopCounterMode

import fp8autocast as fp8
from tests.support.zoo import WIDTH, Gated, Mixer, batches, gradients

OLD_SPLIT = torch.__version__ < "2.12"
MODELS = {
    "layer": lambda: torch.nn.Linear(WIDTH, 64),
    "feed-forward": lambda: Gated(WIDTH, 64, bias=True),
    "stack": lambda: Mixer(WIDTH, True),
}


def backward(name, device, split):
    torch.manual_seed(0)
    model, x = fp8.convert(MODELS[name]().to(device, torch.bfloat16)), batches(device)[0].bfloat16().requires_grad_()
    with fp8.fp8_autocast():
        y = model(x)
    _keeps_the_graph = y * 1  # torch 2.11 lets go of autograd functions between the two passes
    with FlopCounterMode(display=False) as counter:
        if split:
            _, groups = stage_backward_input([y], [torch.ones_like(y)], [x], model.parameters())
            stage_backward_weight(model.parameters(), groups)
        else:
            y.backward(torch.ones_like(y))
    return counter.get_total_flops(), {"x": x.grad, **gradients(model)}


@pytest.mark.parametrize("name", MODELS)
def test_each_gemm_runs_once(device, name):
    if OLD_SPLIT and name == "stack":
        with pytest.raises(fp8.StateError, match="upgrade torch"):
            backward(name, device, True)
        return
    (flops, grads), (whole_flops, whole_grads) = backward(name, device, True), backward(name, device, False)
    torch.testing.assert_close(grads, whole_grads, rtol=0, atol=0)
    # torch 2.11 gives the second pass a copy of the gradient, which cannot be told from a new one.
    assert flops == whole_flops + (2 * 32 * 64 * WIDTH if OLD_SPLIT and name == "feed-forward" else 0)
