"""The state that belongs to the whole process, and not to a model or a thread."""

from __future__ import annotations

from torch import Tensor

from .errors import StateError
from .hardware import is_capturing


class Process:
    def __init__(self) -> None:
        self.compiled_inputs: list[dict[str, object]] = []
        self.reset()

    def reset(self) -> None:
        self.blocks_opened = 0
        self.optimizer_steps = 0
        self.pinned = False  # CUDA graphs may hold the address of any scaling state
        self.held_by_graphs: list[Tensor] = []  # a replay writes to these even once their model is gone
        self.forget_compiled_inputs()

    def forget_compiled_inputs(self) -> None:
        """See runtime/compiling.py."""
        while self.compiled_inputs:
            self.compiled_inputs.pop().clear()


process = Process()


def is_pinned() -> bool:
    return process.pinned or is_capturing()


def require_movable(what: str) -> None:
    if is_pinned():
        raise StateError(
            f"{what} would move scaling state that CUDA graphs hold by address. "
            "Do it before FP8State.enable_cudagraph() and before capturing, or call disable_cudagraph() and recapture."
        )


def require_not_capturing(what: str) -> None:
    if is_capturing():
        raise StateError(f"{what} cannot happen during CUDA graph capture; run one step the same way before capturing.")
