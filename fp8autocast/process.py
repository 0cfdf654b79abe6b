"""The state that belongs to the whole process, and not to a model or a thread."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from .errors import StateError
from .hardware import is_capturing


class Process:
    def __init__(self) -> None:
        self.compiled_inputs: list[dict[str, object]] = []
        self.training_blocks = 0  # outermost ones that were entered with gradients on, and have ended
        self.weight_changes = 0  # optimizer steps and merges, which may leave a weight's version as it is
        self.step_listeners: list[Callable[[Optimizer], None]] = []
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


def _after_step(optimizer: Optimizer, *_: object) -> None:
    for listener in process.step_listeners:
        listener(optimizer)


def after_each_optimizer_step(listener: Callable[[Optimizer], None]) -> None:
    """Of any optimizer. A listener is added only once, and torch gets one hook for them all."""
    if not process.step_listeners:
        register_optimizer_step_post_hook(_after_step)
    if listener not in process.step_listeners:
        process.step_listeners.append(listener)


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
