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
OLDEST_CUDA = (12, 9)  # the first with row and block scales in cuBLASLt
_THOR = (10, 1)  # as CUDA 12 numbers it; it does not run the machine code of 10.0
CUDA, TORCH, REFERENCE = "cuda", "torch", "reference"


class Backend(NamedTuple):
    name: str  # CUDA: our kernels. TORCH: reference casts and torch's FP8 GEMM. REFERENCE: no FP8 hardware used.
    reason: str


def build_facts() -> dict[str, list[int]] | None:
    """The CUDA version and GPU generations that the library was built for, read without loading it."""
    if not LIBRARY.exists() or not LIBRARY.stat().st_size:
        return None
    marker = b"FP8AUTOCAST_BUILD"
    with LIBRARY.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = data.find(marker)
        return json.loads(data[start + len(marker) : data.find(b"\0", start)]) if start >= 0 else None


def _torch_cuda() -> tuple[int, ...]:
    return tuple(int(part) for part in (torch.version.cuda or "").split(".")[:2] if part)


def how_to_build() -> str:
    """What gives this torch an extension."""
    if not (used := _torch_cuda()):
        return "to build it, put nvcc 12.9 or later on PATH and run `pip install .` in the source"
    if used < OLDEST_CUDA:
        return f"no build of it runs with CUDA {torch.version.cuda}, so install a torch built for CUDA 12.9 or later"
    wanted = "12.9" if used[0] == 12 else used[0]
    return f"to build it, put nvcc {wanted} on PATH and run `pip install .` in the source"


def _has_code_for(facts: dict[str, list[int]], major: int, minor: int) -> bool:
    """Machine code also serves later GPUs of its generation, and PTX those of later generations."""
    if (major, minor) == _THOR:
        return major * 10 + minor in facts["archs"]
    same_generation = any(arch // 10 == major and arch % 10 <= minor for arch in facts["archs"])
    return same_generation or any(arch // 10 < major for arch in facts.get("ptx", ()))


def _unserved_gpus(facts: dict[str, list[int]]) -> str | None:
    """Once loaded, the kernels take over their ops on every GPU, so they must suit all that have FP8."""
    gpus = [index for index in range(torch.cuda.device_count()) if is_fp8_available(index)[0]]
    kinds = {torch.cuda.get_device_capability(index): index for index in reversed(gpus)}
    lacking = [index for kind, index in kinds.items() if not _has_code_for(facts, *kind)]
    if not lacking:
        return None
    archs = ",".join(f"{major}{minor}" for major, minor in sorted(kinds))
    hide = ", or hide that GPU with CUDA_VISIBLE_DEVICES" if len(lacking) < len(kinds) else ""
    return (
        f"the CUDA extension was built for {facts['archs']}, which leaves out cuda:{min(lacking)}; "
        f"run `FP8AUTOCAST_ARCHS={archs} pip install .` in the source{hide}"
    )


def _load_problem() -> str | None:
    """With its remedy."""
    facts, used = build_facts(), _torch_cuda()
    if facts is None:
        return f"the CUDA extension is not built; {how_to_build()}"
    if used < OLDEST_CUDA or used[0] != facts["cuda"][0]:
        versions = f"was built with CUDA {facts['cuda'][0]}.{facts['cuda'][1]}, and torch with {torch.version.cuda}"
        return f"the CUDA extension {versions}; {how_to_build()}"
    if problem := _unserved_gpus(facts):
        return problem
    try:
        # The library leaves torch's and cuBLASLt's symbols open, so that it binds to the copies torch uses.
        for dependency in (Path(torch.__file__).parent / "lib" / "libtorch_cuda.so", f"libcublasLt.so.{used[0]}"):
            ctypes.CDLL(str(dependency), mode=ctypes.RTLD_GLOBAL)
        torch.ops.load_library(str(LIBRARY))
    except OSError as error:
        return f"the CUDA extension does not load ({error.__cause__ or error}); {how_to_build()}"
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
    problem = _load_problem()
    if problem is None:
        return Backend(CUDA, "the CUDA extension is loaded")
    warnings.warn(f"fp8autocast: casts run in plain torch, which is slow, since {problem}.", FP8Warning, stacklevel=2)
    return Backend(TORCH, problem)


@run_while_tracing
def serves(device: torch.device) -> bool:
    """Whether our kernels run on the device."""
    return backend(device).name == CUDA
