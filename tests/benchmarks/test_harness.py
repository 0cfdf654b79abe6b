"""A worker serves any object; here it is a module of the standard library, which starts quickly."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import harness
import pytest
import torch
from harness import Worker, WorkerError

from tests.support.paths import ROOT

pytestmark = pytest.mark.timeout(60)


def test_a_worker_keeps_its_object_and_answers_in_order():
    with Worker(list, "ab") as worker:
        worker.send("pop")
        worker.send("pop")
        assert [worker.receive(30), worker.receive(30)] == ["b", "a"]
    assert not worker.process.is_alive()


def test_an_error_is_reported_and_the_worker_goes_on():
    with Worker(list) as worker:
        with pytest.raises(WorkerError, match="IndexError: pop from empty list"):
            worker.call("pop")
        assert worker.call("copy") == []


def test_a_failure_to_build_is_reported():
    with Worker(int, "ten") as worker, pytest.raises(WorkerError, match=r"ValueError: .*'ten'"):
        worker.call("bit_length")


def test_a_worker_that_dies_fails_every_call_at_once():
    with Worker(importlib.import_module, "os") as worker:
        for request in (("_exit", 1), ("getpid",)):
            with pytest.raises(WorkerError, match=harness.DIED):
                worker.call(*request, seconds=600)


def test_a_worker_that_hangs_is_killed_and_gives_no_late_answer():
    with Worker(importlib.import_module, "time") as worker:
        with pytest.raises(WorkerError, match=harness.TIMED_OUT):
            worker.call("sleep", 600, seconds=0.2)
        worker.process.join(30)
        assert not worker.process.is_alive()
        with pytest.raises(WorkerError, match=harness.TIMED_OUT):
            worker.call("time")


def test_the_header_has_the_command_without_the_folder():
    out = Path("some folder/out.json")
    header = harness.header(harness.command_line("speed.py", ["--only", "ours_*", "--out", str(out)], out), "a card")
    assert header["command"] == "python benchmarks/speed.py --only 'ours_*' --out out.json"
    assert header["device"] == "a card" and header["torch"] == header["versions"]["torch"] == torch.__version__


def test_the_parent_of_a_study_does_not_import_torch():
    check = "import convergence, sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], env=os.environ | {"PYTHONPATH": str(ROOT / "benchmarks")}, check=True)
