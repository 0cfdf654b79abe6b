"""A recipe is one file: a quantiser, and a class that hands it out. This one leaves each row two binades of room."""

from dataclasses import dataclass
from functools import cached_property

import pytest
import torch

import fp8autocast as fp8
from fp8autocast.kernels.quantized import CastResult, Quantized, padded
from fp8autocast.quantizers.base import FastAccum, symmetric
from fp8autocast.quantizers.rowwise import RowwiseQuantizer
from tests.support.zoo import batches, error, gradients, loss_of, net


def roomy(values):
    scale_inv = values.abs().amax(1).clamp(min=1e-30) / 112
    return padded((values / scale_inv[:, None]).to(torch.float8_e4m3fn)), scale_inv


@dataclass(frozen=True)
class RoomyQuantizer(RowwiseQuantizer):
    def quantize(self, x, outputs, scales=None, role=0):
        values, hidden = x.reference()
        matrix = Quantized(*roomy(values), self.granularity, *roomy(values.t()))
        hidden_t = Quantized(*roomy(hidden.t()), self.granularity) if outputs.hidden_t else matrix
        return CastResult(matrix, values.sum(0) if outputs.sums else None, hidden_t)

    def recast_transposed(self, x, stats, after):
        return Quantized(*roomy(x.reference()[0].t()), self.granularity)


@dataclass(frozen=True)
class RoomyScaling(fp8.Recipe):
    @cached_property
    def quantizers(self):
        return symmetric(RoomyQuantizer(), RoomyQuantizer(), RoomyQuantizer(), FastAccum())


@pytest.mark.parametrize("large", [False, True])
def test_it_trains_a_fused_model(device, large):
    exact, model, x = net(device, bias=True).double(), net(device, bias=True, large=large), batches(device)[0]
    largest = []

    def note(tensor):
        largest.extend([tensor.float().abs().max().item()] if tensor.itemsize == 1 else [])
        return tensor

    with fp8.fp8_autocast(RoomyScaling()), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = loss_of(model(x))
    (loss + loss_of(exact(x.double()))).backward()
    assert set(largest) == {112}
    assert all(1e-3 < error(gradients(model)[name], grad) < 0.12 for name, grad in gradients(exact).items())
