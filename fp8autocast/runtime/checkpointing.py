"""Activation checkpointing reruns forward during backward, when the block has closed and the scales have moved on.

Recomputation must see the first pass's block and scales, and record nothing twice. torch carries its own autocast
state there but has no hook for anyone else's, so both passes are wrapped. That is exact for any nesting, thread and
order of backward passes, which inspecting the autograd graph is not.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from ..errors import StateError
from ..frames import gradients_on, local
from ..process import process
from ..scaling.tables import ModelScales
from ..scaling.update import PendingUpdate
from ..torch_private import has_saved_tensor_hooks, in_backward, in_function_forward
from ..torch_private.checkpoints import wrap_checkpoints
from ..torch_private.dynamo import tracing_checkpoint

Key = TypeVar("Key")
Value = TypeVar("Value")


@contextlib.contextmanager
def replaced_locals(**fields: object) -> Iterator[None]:
    before = {name: getattr(local, name) for name in fields}
    vars(local).update(fields)
    process.forget_compiled_inputs()
    try:
        yield
    finally:
        vars(local).update(before)
        process.forget_compiled_inputs()


class CheckpointCall:
    """One call of torch.utils.checkpoint."""

    def __init__(self) -> None:
        self.frame, self.gradients = local.frame, gradients_on()
        self.updates: list[PendingUpdate] = []  # of the outermost blocks that the function opens itself

    def first_pass(self) -> contextlib.AbstractContextManager[None]:
        first_passes = (*local.first_passes, self.updates)
        return replaced_locals(first_passes=first_passes, checkpointed=True, grad_under_checkpoint=self.gradients)

    def recomputation(self) -> contextlib.AbstractContextManager[None]:
        return replaced_locals(
            frame=dataclasses.replace(self.frame, closed=False),
            first_passes=(),
            recomputing=iter(self.updates),
            checkpointed=True,
            grad_under_checkpoint=self.gradients,
        )


def _instead_of_checkpoint() -> contextlib.AbstractContextManager[None] | None:
    """A context in which the function runs as if it were not checkpointed, if its activations fit.

    Not inside another checkpoint, nor under hooks that offload what is saved.
    """
    if local.keep_activations is None or local.checkpointed or has_saved_tensor_hooks() or not torch.is_grad_enabled():
        return None
    return local.keep_activations()


@functools.cache
def watch_checkpoints() -> None:
    """Called as soon as an FP8 layer is made. A first block can be too late, since it may open inside a checkpoint."""
    wrap_checkpoints(CheckpointCall, _instead_of_checkpoint)


def under_checkpoint() -> bool:
    """In either pass, whether the checkpoint lies around compiled code or within it."""
    return local.checkpointed or (torch.compiler.is_dynamo_compiling() and tracing_checkpoint())


def _another_path(what: str) -> StateError:
    return StateError(
        f"A checkpointed function {what}, so the original scales are unknown. Make it take the same path both times."
    )


def open_update() -> PendingUpdate:
    """For an outermost block: a new update, or in recomputation the one that this block had in the first pass."""
    if local.recomputing is None:
        update: PendingUpdate | None = PendingUpdate(recording=gradients_on())
        process.blocks_opened += 1
    else:
        update = next(local.recomputing, None)
    if update is None:
        raise _another_path("opened more fp8_autocast blocks when recomputed than it did at first")
    for updates in local.first_passes:
        updates.append(update)
    return update


def from_first_pass(noted: Mapping[Key, Value], key: Key) -> Value:
    if key not in noted:
        raise _another_path("ran an FP8 layer when recomputed that it did not run the same way at first")
    return noted[key]


def matches_of_first_pass(module: nn.Module) -> dict[Hashable, list[Any]] | None:
    """The fusions that the module ran, by kind of call. None outside a checkpoint, or if a CUDA graph ran them."""
    if (update := local.frame.update) is None:
        return None
    if local.recomputing is not None:
        return update.fusion_matches.get(id(module))
    return update.fusion_matches.setdefault(id(module), {}) if local.first_passes else None


def as_in_first_pass(matches: dict[Hashable, list[Any]], call: Hashable, match: Any) -> Any:
    """A hook that kept a module unfused may be gone by backward, but recomputation must save the same tensors."""
    earlier = matches.setdefault(call, [])
    if local.recomputing is None and match not in earlier:
        earlier.append(match)
    return match if match in earlier else next(iter(earlier), None)


def refuse_foreign_recomputation(model: ModelScales) -> None:
    """Other libraries' checkpoints are autograd functions that rerun the model in backward, unseen by the block."""
    if torch.compiler.is_dynamo_compiling() or not model.ran_in_foreign_function or local.recomputing is not None:
        return
    if in_backward():
        raise StateError(
            "An FP8 layer is being recomputed by a checkpoint that is not torch.utils.checkpoint, "
            "so its original scales are unknown. Use torch.utils.checkpoint.checkpoint."
        )
    if in_function_forward():
        model.ran_in_foreign_function = False
