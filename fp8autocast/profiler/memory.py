"""A step's memory above the resting model, and snapshots of it."""

from __future__ import annotations

import itertools
import pickle
from typing import Any

import torch

from .steps import Step
from .tracing import Event, record

_MARK = "fp8autocast: forward done"


def _mark() -> None:
    with torch.profiler.record_function(_MARK):
        pass


def _host_allocations(step: Step, device: torch.device) -> tuple[list[Event], float]:
    """Each allocation and release in order, and when the forward pass ended."""
    events = record(lambda: step.direct(_mark), device, 1, profile_memory=True)["traceEvents"]
    changes = sorted((event for event in events if event.get("name") == "[memory]"), key=lambda event: event["ts"])
    return changes, next((event["ts"] for event in events if event.get("name") == _MARK), 0)


def footprint(step: Step, device: torch.device) -> dict[str, float]:
    """`peak_mb`, gradients included, and `kept_mb`, which is still held when the forward pass ends. In MiB."""
    if device.type == "cuda":
        resting = torch.cuda.memory_allocated(device)
        held = [resting]
        torch.cuda.reset_peak_memory_stats(device)
        step.direct(lambda: held.append(torch.cuda.memory_allocated(device)))
        peak, kept = torch.cuda.max_memory_allocated(device) - resting, held[-1] - resting
    else:
        changes, forward_end = _host_allocations(step, device)
        peak = max(itertools.accumulate((event["args"]["Bytes"] for event in changes), initial=0))
        kept = sum(event["args"]["Bytes"] for event in changes if event["ts"] < forward_end)
    return {"peak_mb": peak / 2**20, "kept_mb": kept / 2**20}


def _host_snapshot(step: Step, device: torch.device) -> dict[str, Any]:
    entries = []
    for event in _host_allocations(step, device)[0]:
        size = event["args"]["Bytes"]
        entry = {
            "addr": event["args"]["Addr"],
            "size": abs(size),
            "stream": 0,
            "frames": [],
            "time_us": int(event["ts"]),
        }
        entries += [
            entry | {"action": name} for name in (["alloc"] if size > 0 else ["free_requested", "free_completed"])
        ]
    return {"segments": [], "device_traces": [entries]}


def snapshot(step: Step, device: torch.device) -> bytes:
    """One step's allocations, in the format of torch's memory viewer. On the CPU they carry no stacks."""
    if device.type != "cuda":
        return pickle.dumps(_host_snapshot(step, device))
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=1 << 20)
    try:
        step.direct()
        return pickle.dumps(torch.cuda.memory._snapshot())
    finally:
        torch.cuda.memory._record_memory_history(None)
