"""Chrome traces from torch's profiler."""

from __future__ import annotations

import json
import re
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from ..files import PathLike, writing
from ..torch_private.dynamo import inductor_cache_dir
from .options import ProfileError
from .timing import synchronize

Event = dict[str, Any]
Trace = dict[str, Any]
_GENERATED_CALL = re.compile(r"(c[a-z0-9]{40,}\.py)\(\d+\): call$")


def record(
    run: Callable[[], None], device: torch.device, steps: int, of_device_only: bool = False, **options: Any
) -> Trace:
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU] * (not (on_gpu and of_device_only)) + [ProfilerActivity.CUDA] * on_gpu
    synchronize(device)
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with torch.profiler.profile(activities=activities, record_shapes=True, **options) as profiler:
            for _ in range(steps):
                run()
            synchronize(device)
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        return json.loads(path.read_text(errors="replace"), strict=False)


def _generated_file(event: Event) -> Path | None:
    if event.get("args", {}).get("kernel_file"):
        return Path(event["args"]["kernel_file"])
    if event.get("cat") == "python_function" and (call := _GENERATED_CALL.search(event["name"])):
        return Path(inductor_cache_dir(), call[1][1:3], call[1])
    return None


def attach_source(trace: Trace) -> None:
    """Gives a `source` to each Triton kernel and each compiled graph's call. The latter needs `with_stack`."""
    by_kernel: dict[int, str] = {}
    for event in trace["traceEvents"]:
        path = _generated_file(event)
        if path is not None and path.is_file():
            arguments = event.setdefault("args", {})
            arguments["source"] = path.read_text()
            if event["cat"] == "cpu_op" and "External id" in arguments:
                by_kernel[arguments["External id"]] = arguments["source"]
    for event in trace["traceEvents"]:
        if event.get("cat") == "kernel" and event["args"].get("External id") in by_kernel:
            event["args"]["source"] = by_kernel[event["args"]["External id"]]


def write_file(path: PathLike, data: bytes) -> None:
    with writing(path, ProfileError) as file:
        file.write(data)
