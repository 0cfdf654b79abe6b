import gc
import os
import sys
from unittest import mock

import hypothesis
import pytest
import torch

import fp8autocast as fp8
from fp8autocast.process import process
from tests.support.graphs import pretend_graphs
from tests.support.processes import tune_process

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")
# Inductor would compile and run a probe for each vector extension, in every process. The tests need none.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the processes that tests start
tune_process()


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    # Whole runs of tests stay with one worker, which then loads a model or starts its ranks only once.
    if getattr(config.option, "dist", None) == "load":
        config.option.dist = "worksteal"


def pytest_collection_modifyitems(items):
    # The longest first, or one worker is left with them at the end and another loads their model again.
    items.sort(key=lambda item: not item.get_closest_marker("hub"))
    available, reason = fp8.is_fp8_available()
    for item in items:
        if not available and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=reason))


def pytest_collection_finish():
    gc.freeze()  # a million imported objects, which every full collection would visit


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report their frozen objects as leaks


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    with mock.patch.dict(os.environ):
        yield
    process.reset()
    if accelerate := sys.modules.get("accelerate.state"):  # it keeps its settings for the whole process
        accelerate.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def graphs(device, monkeypatch):
    """A device with CUDA graphs, or the CPU with an imitation of them."""
    if device.type == "cpu":
        pretend_graphs(monkeypatch)
    return device
