"""Warns when a converted model takes a training step in high precision because no block was open.

It looks once for each optimizer step, so that a layer's call pays nothing.
"""

from __future__ import annotations

import warnings
import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from ..errors import FP8Warning
from ..frames import local
from ..nn.tensors import local_part
from ..process import after_each_optimizer_step, is_pinned, process


@dataclass
class _LastStep:
    blocks: int = 0
    unrelated: weakref.WeakSet[nn.Module] = field(default_factory=weakref.WeakSet)  # models that it does not train


_blocks_at_conversion: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
_warned: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_last_steps: weakref.WeakKeyDictionary[Optimizer, _LastStep] = weakref.WeakKeyDictionary()


def no_block_since(blocks: int) -> bool:
    """`blocks` is an earlier `process.training_blocks`. A CUDA graph replays its blocks without opening them."""
    return blocks == process.training_blocks and not local.frame.depth and not is_pinned()


def warn_of_high_precision(model: nn.Module) -> None:
    if model in _warned:
        return
    _warned.update(model.modules())
    warnings.warn(
        f"This {type(model).__name__} is converted, but a training step ran without FP8, since no block was open. "
        "Run the forward pass in `with fp8_autocast():`, or call always_fp8 on the module that the step calls. "
        "If high precision is meant, use `fp8_autocast(enabled=False)`.",
        FP8Warning,
        stacklevel=2,
    )


def _has_gradient(weight: Tensor) -> bool:
    """Loading a distributed checkpoint steps once with zeros. This waits for the device, but only before a warning."""
    return weight.grad is not None and not weight.is_meta and bool(local_part(weight.grad).any())


def _check_models(optimizer: Optimizer, last: _LastStep) -> None:
    # Outer models come last, and one warning then covers the converted parts within them.
    for model, blocks in reversed(list(_blocks_at_conversion.items())):
        if model in _warned or model in last.unrelated or not no_block_since(max(blocks, last.blocks)):
            continue
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        trained = [parameter for parameter in model.parameters() if id(parameter) in held]
        if not trained:
            last.unrelated.add(model)
        elif any(map(_has_gradient, trained)):
            warn_of_high_precision(model)


def _after_step(optimizer: Optimizer) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    last = _last_steps.get(optimizer)
    if last is None:
        last = _last_steps[optimizer] = _LastStep()
    _check_models(optimizer, last)
    last.blocks = process.training_blocks


def expect_blocks(model: nn.Module) -> None:
    """From now on, the model's training steps should open a block."""
    after_each_optimizer_step(_after_step)
    _blocks_at_conversion[model] = process.training_blocks
