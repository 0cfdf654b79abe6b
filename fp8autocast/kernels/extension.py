"""Loads the CUDA library, and says which back end a device uses and why."""

from __future__ import annotations

import ctypes
import functools
import json
import mmap
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from ..errors import FP8Warning, HardwareError
from ..hardware import EMULATE, is_emulating, is_fp8_available
from ..torch_private.dynamo import run_while_tracing

LIBRARY = Path(__file__).with_name("_cuda.so")
HOW_TO_BUILD = "to build it, put nvcc 12.9 or later on PATH and run `pip install .` in the source"
CUDA, TORCH, REFERENCE = "cuda", "torch", "reference"


class Backend(NamedTuple):
    name: str  # CUDA: our kernels. TORCH: reference casts and torch's FP8 product. REFERENCE: no FP8 hardware used.
    reason: str


def build_facts() -> dict[str, list[int]] | None:
    """The CUDA version and GPU generations that the library was built for, read without loading it."""
    if not LIBRARY.exists() or not LIBRARY.stat().st_size:
        return None
    marker = b"FP8AUTOCAST_BUILD"
    with LIBRARY.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = data.find(marker)
        return json.loads(data[start + len(marker) : data.find(b"\0", start)]) if start >= 0 else None


def _load_problem(device: torch.device) -> str | None:
    facts = build_facts()
    if facts is None:
        return "the CUDA extension is not built"
    major, minor = torch.cuda.get_device_capability(device)
    if not any(arch // 10 == major and arch % 10 <= minor for arch in facts["archs"]):
        return f"the CUDA extension was built for {facts['archs']}; set FP8AUTOCAST_ARCHS={major}{minor}"
    used = tuple(int(part) for part in str(torch.version.cuda).split(".")[:2])
    if used[0] != facts["cuda"][0] or used < (12, 9):
        return f"the CUDA extension was built with CUDA {facts['cuda'][0]}, and torch with {torch.version.cuda}"
    try:
        # The library leaves torch's and cuBLASLt's symbols open, so that it binds to the copies torch uses.
        for dependency in (Path(torch.__file__).parent / "lib" / "libtorch_cuda.so", f"libcublasLt.so.{used[0]}"):
            ctypes.CDLL(str(dependency), mode=ctypes.RTLD_GLOBAL)
        torch.ops.load_library(str(LIBRARY))
    except OSError as error:
        return f"the CUDA extension does not load ({error.__cause__ or error})"
    return None


@functools.cache
def backend(device: torch.device) -> Backend:
    if device.type in ("cpu", "meta"):
        return Backend(REFERENCE, "CPU tensors run the plain-torch reference")
    if is_emulating():
        return Backend(REFERENCE, f"{EMULATE} is set")
    available, reason = is_fp8_available(device)
    if not available:
        raise HardwareError(f"{reason}. Set {EMULATE}=1 to emulate FP8 on {device}, with the same numbers but slowly.")
    problem = _load_problem(device)
    if problem is None:
        return Backend(CUDA, "the CUDA extension is loaded")
    message = f"fp8autocast: {problem}, so casts run in plain torch, which is slow; {HOW_TO_BUILD}."
    warnings.warn(message, FP8Warning, stacklevel=2)
    return Backend(TORCH, f"{problem}; {HOW_TO_BUILD}")


@run_while_tracing
def serves(device: torch.device) -> bool:
    """Whether our kernels run on the device."""
    return backend(device).name == CUDA
