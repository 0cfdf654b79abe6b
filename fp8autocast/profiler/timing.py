"""The method: contenders take turns, round after round, so that all meet the same clocks and temperature."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

import torch

from .steps import Step

Timer = Callable[[int], float]  # from a number of steps to the milliseconds that each took
MAX_STEPS = 10_000  # in one turn


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_steps(step: Step, device: torch.device, count: int) -> float:
    """Milliseconds per step, back to back, so that a step takes the longer of its CPU time and its GPU time."""
    if device.type != "cuda":
        began = time.perf_counter()
        for _ in range(count):
            step()
        return (time.perf_counter() - began) * 1e3 / count
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    before.record()
    for _ in range(count):
        step()
    after.record()
    after.synchronize()
    return before.elapsed_time(after) / count


def host_ms(step: Step, device: torch.device) -> float:
    """The time to queue one step on an idle device."""
    synchronize(device)
    began = time.perf_counter()
    step()
    elapsed = time.perf_counter() - began
    synchronize(device)
    return elapsed * 1e3


def _steps_per_turn(timer: Timer, seconds: float) -> int:
    timer(1)  # fills the allocator's cache
    if timer(1) >= seconds * 1e3:
        return 1
    return min(max(3, int(seconds * 1e3 / max(timer(3), 1e-3))), MAX_STEPS)


def race(timers: Mapping[str, Timer], rounds: int, seconds: float) -> dict[str, dict[str, float]]:
    """For each contender `ms`, the median of its turns, and `spread`, how far its slowest lies above its fastest."""
    counts = {name: _steps_per_turn(timer, seconds) for name, timer in timers.items()}
    turns: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            turns[name].append(timer(counts[name]))
    return {
        name: {"ms": statistics.median(times), "spread": max(times) / max(min(times), 1e-9) - 1}
        for name, times in turns.items()
    }
