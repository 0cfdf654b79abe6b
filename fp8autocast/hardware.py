"""What a device can do."""

from __future__ import annotations

import os

import torch

EMULATE = "FP8AUTOCAST_EMULATE"
OLDEST_CAPABILITY = (8, 9)


def is_fp8_available(device: torch.device | str | int | None = None) -> tuple[bool, str]:
    """Whether `device` (default: the current GPU) has FP8 tensor cores, and if not, why."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
    if device.type != "cuda":
        return False, f"{device} has no FP8 tensor cores; CPU tensors run the plain-torch reference"
    if not torch.cuda.is_available() or torch.version.hip:
        return False, "torch sees no CUDA device; CPU tensors run the plain-torch reference"
    if (device.index or 0) >= torch.cuda.device_count():
        return False, f"there is no {device}; torch sees {torch.cuda.device_count()} GPU(s)"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < OLDEST_CAPABILITY:
        return False, f"{torch.cuda.get_device_name(device)} has compute capability {major}.{minor}; FP8 needs 8.9"
    return True, ""


def is_emulating() -> bool:
    return os.environ.get(EMULATE, "0") not in ("", "0")


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Does not initialise CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
