"""Each route through a linear layer gives the bits that it gave in 0.1.1."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.paths import FIXTURES, ROOT
from tests.support.routes import PORTABLE


def test_bytes_and_gradients_are_those_of_the_release(device):
    command = [sys.executable, "-m", "tests.support.routes", device.type]
    child = subprocess.run(command, cwd=ROOT, env=os.environ | PORTABLE, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-3000:]
    ((platform, found),) = json.loads(child.stdout).items()
    records = json.loads((FIXTURES / "routes_0.1.1.json").read_text())
    if platform not in records:
        pytest.skip(f"0.1.1 was recorded on {', '.join(records)}, not on {platform}")
    # A frozen layer's input gradient has become an FP8 GEMM; tests/inference checks it against float64.
    assert found == {name: one for name, one in records[platform].items() if not name.endswith(", gradient")}
