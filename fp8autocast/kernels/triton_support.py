"""What the Triton kernels need to know of a device. Only GPU builds of torch come with Triton."""

from __future__ import annotations

import functools
import importlib.util

import torch

from . import extension


@functools.cache
def has_triton(device: torch.device) -> bool:
    """Whether Triton can read FP8 there."""
    return extension.backend(device).name != extension.REFERENCE and importlib.util.find_spec("triton") is not None


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
