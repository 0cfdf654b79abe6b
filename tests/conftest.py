import os

import hypothesis
import pytest
import torch

import fp8autocast as fp8

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    available, reason = fp8.is_fp8_available()
    for item in items:
        if not available and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    yield
    fp8.FP8State.disable_cudagraph()
