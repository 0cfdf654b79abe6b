"""Some contenders of one workload, which speed.py keeps in one worker process."""

from __future__ import annotations

import contextlib
import gc
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from speed_plan import CONTENDERS

from fp8autocast.profiler import run, timing
from fp8autocast.profiler.steps import Case, Step
from fp8autocast.profiler.workloads import Workload


class Team:
    def __init__(self, workload: Workload, names: list[str], device: torch.device, _room: object) -> None:
        warnings.simplefilter("ignore")
        self.workload, self.names, self.device = workload, names, device
        self.case: Case | None = None
        self.steps: dict[str, Step] = {}
        self.errors: dict[str, str] = {}

    def _release(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    @contextlib.contextmanager
    def _failing_alone(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.errors[name] = run.describe_error(error)
            self.steps.pop(name, None)

    def _warm_up(self, name: str) -> None:
        if obstacle := CONTENDERS[name].obstacle(self.device):
            self.errors[name] = obstacle
            return
        with self._failing_alone(name):
            if self.case is None:
                torch.manual_seed(0)
                model, x = self.workload.build(self.device)
                self.case = Case(model, (x,))
            self.steps[name] = CONTENDERS[name].warmed_up(self.case)

    def prepare(self) -> None:
        """Runs beside all other processes. Eager contenders are quick to build again, so they free their memory."""
        for name in self.names:
            self._warm_up(name)
            if not CONTENDERS[name].compile:
                self.steps.pop(name, None)
                self.case = None
            self._release()
        # Transformer Engine would go on updating the scales of the freed layers, and be charged for it.
        if quantization := sys.modules.get("transformer_engine.pytorch.quantization"):
            quantization.FP8GlobalStateManager.reset()

    def take_device(self) -> tuple[str, dict[str, str]]:
        """Runs alone, so whatever ran out of memory beside the others gets another try. Gives the failures."""
        crowded = re.compile("memory|alloc|cublas|cudnn", re.IGNORECASE)
        self.errors = {name: text for name, text in self.errors.items() if not crowded.search(text)}
        for name in self.names:
            if name not in self.steps and name not in self.errors:
                self._warm_up(name)
        for name, step in list(self.steps.items()):
            with self._failing_alone(name):
                self.steps[name] = CONTENDERS[name].finished(step, self.device)
        return run.device_name(self.device), self.errors

    def time(self, name: str, count: int) -> float:
        return timing.time_steps(self.steps[name], self.device, count)

    def resources(self, name: str) -> dict[str, Any]:
        return run.resources(self.steps[name], self.device)

    def kernels(self, name: str) -> dict[str, Any]:
        assert self.case is not None
        return run.kernels(self.steps[name], self.case)
