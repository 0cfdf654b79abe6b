"""Copies of small tensors for the host. One that starts early does not wait for the kernels that come after it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..torch_private import version

HostCopy = Callable[[], Tensor]  # waits for the copy, and returns it
_prefetched = WeakTensorKeyDictionary()


def prefetched(tensor: Tensor) -> HostCopy | None:
    """Unless the tensor has changed since."""
    found = _prefetched.get(tensor)
    return found[1] if found is not None and found[0] == version(tensor) else None


def fetch(tensor: Tensor) -> HostCopy:
    if (started := prefetched(tensor)) is not None:
        return started
    copy = tensor.detach().to("cpu", non_blocking=tensor.is_cuda)
    done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait() -> Tensor:
        if done is not None:
            done.synchronize()
        return copy

    return wait


def prefetch(tensor: object) -> None:
    """Later fetches get this copy. Anything but a plain tensor is left alone."""
    if type(tensor) is Tensor and not (tensor.is_meta or tensor.is_inference()):
        _prefetched[tensor] = version(tensor), fetch(tensor)
