"""The stream and the memory that a module's CUDA graphs share. The only file here that calls CUDA."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..kernels import extension
from ..kernels.quantized import round_up
from ..torch_private import abandon_capture

ALIGNMENT = 512  # as the allocator's, so that kernels are chosen as in eager mode


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all pools, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


class GraphPool:
    """Nothing in the pool outlives a backward pass, so all graphs reuse the same memory, one pass at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.size = device, 0
        self._handle: Any = None
        self._owner: Any = None  # CUDA frees a pool with its last graph

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda" and extension.backend(device).name != extension.REFERENCE

    def random_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self.device)

    def set_random_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state, self.device)

    @contextlib.contextmanager
    def on_capture_stream(self) -> Iterator[None]:
        stream, current = _capture_stream(self.device), torch.cuda.current_stream(self.device)
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            current.wait_stream(stream)

    def reserve(self, size: int, most: float) -> None:
        """Grows by one large block. Many small ones, each made for one tensor, would not serve a longer batch."""
        if self._owner is not None and size <= self.size * 17 / 16:
            return
        growth = int(max(size - self.size, min(self.size / 4, most - self.size), ALIGNMENT))
        torch.cuda.empty_cache()  # the allocator cannot do so during a capture

        def allocate() -> None:
            reserved, blocks = torch.cuda.memory_reserved(self.device), list[Tensor]()
            for _ in range(self.size // growth + 1):  # the first few may fit into the blocks that it has
                if torch.cuda.memory_reserved(self.device) == reserved:
                    blocks.append(torch.empty(growth, dtype=torch.uint8, device=self.device))
            blocks[-1][:1].zero_()  # a graph must not be empty

        self._owner = self.capture(allocate)

    def capture(self, work: Callable[[], None]) -> Any:
        """A graph of the kernels that `work` launches. Unlike `torch.cuda.graph`, this keeps the allocator's cache."""
        graph, reserved, collects = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved(self.device), gc.isenabled()
        self._handle = self._handle or torch.cuda.graph_pool_handle()
        gc.disable()  # it might free another graph, which CUDA forbids now
        try:
            with self.on_capture_stream():
                # A data loader's thread may pin memory meanwhile.
                graph.capture_begin(self._handle, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    self._end(graph)
        finally:
            if collects:
                gc.enable()
        self.size += torch.cuda.memory_reserved(self.device) - reserved
        return graph

    def _end(self, graph: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            abandon_capture(self.device, self._handle)
            raise


class Staging:
    """The fixed addresses at which graphs take their inputs and leave their results. All graphs use the same ones."""

    def __init__(self, device: torch.device) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8, device=device)

    def like(self, tensors: list[Tensor]) -> list[Tensor]:
        sizes = [round_up(tensor.nbytes, ALIGNMENT) for tensor in tensors]
        if sum(sizes) > len(self._bytes):  # earlier graphs keep the smaller buffer
            self._bytes = self._bytes.new_empty(max(sum(sizes), 2 * len(self._bytes)))
        parts, found = self._bytes[: sum(sizes)].split_with_sizes(sizes), []
        for tensor, part in zip(tensors, parts, strict=True):
            strides = torch.empty_like(tensor, device="meta").stride()
            found.append(part.view(tensor.dtype).as_strided(tensor.shape, strides).data)  # `.data` has its own version
        return found
