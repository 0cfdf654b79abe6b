"""When each parameter was trained. Fused optimizers leave no sign of that on the tensor."""

from __future__ import annotations

import time
import weakref
from collections import deque

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ..process import after_each_optimizer_step

_by_optimizer: weakref.WeakKeyDictionary[Optimizer, deque[int]] = weakref.WeakKeyDictionary()
_by_parameter = WeakIdKeyDictionary()  # shares its optimizer's times, and so outlives it


def _after_step(optimizer: Optimizer) -> None:
    if optimizer not in _by_optimizer:
        times = _by_optimizer[optimizer] = deque(maxlen=2)
        _by_parameter.update({parameter: times for group in optimizer.param_groups for parameter in group["params"]})
    _by_optimizer[optimizer].append(time.time_ns())


def now() -> int:
    """A time from which on steps are counted. It is the clock's, so that it means something in a pickle."""
    after_each_optimizer_step(_after_step)
    return time.time_ns()


def steps_since(then: int, parameter: Tensor) -> int:
    """Up to two."""
    return sum(stepped_at > then for stepped_at in _by_parameter.get(parameter, ()))
