"""Inputs that the tests of the ops share, and a count of the ops that ran."""

import collections
import contextlib

import torch

from fp8autocast.kernels import cast
from fp8autocast.kernels.enums import ProducerKind, Slot
from fp8autocast.kernels.producers import (
    Producer,
)
from fp8autocast.kernels.quantized import CastOutputs
from fp8autocast.scaling.tables import ScaleTable

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
PLAIN, BOTH, TRANSPOSED = CastOutputs(), CastOutputs(data_t=True), CastOutputs(data=False, data_t=True)
PLAIN_AND_SUMS, BOTH_AND_SUMS = CastOutputs(sums=True), CastOutputs(data_t=True, sums=True)
INDEX = torch.tensor([2, 0], dtype=torch.int32)


def table_with(scale, target=448.0):
    slots = ScaleTable(3, 3, torch.device("cpu"), 1).slots
    if scale is not None:
        slots[..., Slot.SCALE], slots[..., Slot.TARGET] = scale, target
        slots[0, :, Slot.SCALE] *= 2
    return slots


def heavy_tailed(rows, cols, dtype):
    return (torch.randn(rows, cols) * torch.randn(rows, 1).exp()).to(dtype)


def stats_with(scale):
    return torch.tensor([1 / scale, scale, 0, 0])


def both_ways(x, stats, encoding=0):
    return [cast.cast_fixed(Producer([x]), stats, encoding, transposed=one).data for one in (False, True)]


def wants_of(producer):
    return CastOutputs(True, True, True, producer == ProducerKind.ACTIVATION_GRAD)


@contextlib.contextmanager
def counting_ops():
    """Gives a Counter that has the names of all ops and autograd nodes once the context ends."""
    counts = collections.Counter()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield counts
    counts.update(event.name() for event in profile.profiler.kineto_results.events())  # `events()` takes seconds
