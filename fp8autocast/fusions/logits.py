"""Logits that are never computed. They note what a model does to them, until it asks for their cross entropy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional as F

from ..errors import ConversionError
from ..functional.loss import Shaping

# The names under which a trace shows what is allowed.
SCALINGS = {"mul", "div", "tanh"}
RESHAPINGS = {"float", "to", "contiguous", "view", "reshape", "flatten", "getitem", "cast"}


def refuse(what: str) -> NoReturn:
    raise ConversionError(
        f"fuse_loss=True cannot serve this model: between its head and its cross entropy it {what}. "
        "Convert it without fuse_loss."
    )


def _without_gradients(loss: Callable[..., Tensor], *request: Any) -> Tensor:
    with torch.no_grad():
        return loss(*request)


class Logits:
    """`shaping(head(hidden))`. `loss` takes the hidden states, the labels, ignore_index, a reduction and a shaping."""

    def __init__(
        self, hidden: Tensor, classes: int, dtype: torch.dtype, shaping: Shaping, loss: Callable[..., Tensor]
    ) -> None:
        self.hidden, self.classes, self.dtype, self.shaping, self.loss = hidden, classes, dtype, shaping, loss
        self.shape, self.device, self.ndim = torch.Size((*hidden.shape[:-1], classes)), hidden.device, hidden.dim()

    def _with(self, hidden: Any = None, dtype: Any = None, shaping: Any = None) -> Logits:
        hidden = self.hidden if hidden is None else hidden
        loss = self.loss if torch.is_grad_enabled() else functools.partial(_without_gradients, self.loss)
        return Logits(hidden, self.classes, dtype or self.dtype, shaping or self.shaping, loss)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> Logits:
        return self

    def to(self, *args: Any, **kwargs: Any) -> Logits:
        target = self.hidden.new_empty(0, dtype=self.dtype).to(*args, **kwargs)
        if target.device != self.device or not target.is_floating_point():
            refuse(f"turns the logits into {target.dtype} on {target.device}")
        return self._with(dtype=target.dtype)

    def float(self) -> Logits:
        return self._with(dtype=torch.float32)

    def view(self, *shape: Any) -> Logits:
        *leading, last = shape[0] if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape
        if last != self.classes and (last != -1 or math.prod(leading) != math.prod(self.shape[:-1])):
            refuse(f"reshapes the logits of {self.classes} classes to {(*leading, last)}")
        return self._with(self.hidden.reshape(*leading, self.hidden.shape[-1]))

    reshape = view

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Logits:
        if end_dim % self.ndim == self.ndim - 1:
            refuse("flattens the logits' classes")
        return self._with(self.hidden.flatten(start_dim, end_dim))

    def __getitem__(self, index: Any) -> Logits:
        parts = index if isinstance(index, tuple) else (index,)
        dims = sum([part.dim() if isinstance(part, Tensor) and part.dtype == torch.bool else 1 for part in parts])
        reaches_classes = dims >= self.ndim or any([part is ... for part in parts])
        whole = parts[-1] is ... or (isinstance(parts[-1], slice) and parts[-1] == slice(None))
        if reaches_classes and not whole:
            refuse("takes some of the logits' classes")
        return self._with(self.hidden[index])

    def __mul__(self, factor: Any) -> Logits:
        if isinstance(factor, bool) or not isinstance(factor, (int, float)) or not 0 < abs(factor) < math.inf:
            refuse(f"scales the logits by a {type(factor).__name__}, and not by a plain number")
        return self._with(shaping=self.shaping.times(factor))

    def __truediv__(self, divisor: Any) -> Logits:
        return self * (1 / divisor if isinstance(divisor, (int, float)) else divisor)

    mul = __rmul__ = __mul__
    div = __truediv__

    def tanh(self) -> Logits:
        if self.shaping.outer:
            refuse("caps the logits twice")
        return self._with(shaping=Shaping(self.shaping.inner, 1.0))

    def _cross_entropy(
        self, target: Tensor, ignore_index: int = -100, reduction: str = "mean", **others: Any
    ) -> Tensor:
        unusual = [
            name for name, value in others.items() if value is not None and (name != "label_smoothing" or value != 0)
        ]
        if unusual or self.ndim != 2 or target.is_floating_point():
            refuse(f"asks for {unusual[0] if unusual else 'other targets than one label for each row'}")
        return self.loss(self.hidden, target, ignore_index, reduction, self.shaping)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = "_cross_entropy" if function is F.cross_entropy else function.__name__
        if not args or not isinstance(args[0], Logits) or name not in ("_cross_entropy", "flatten", *SCALINGS):
            refuse(f"gives the logits to {function.__name__}")
        return getattr(args[0], name)(*args[1:], **(kwargs or {}))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        refuse(f"uses the logits' .{name}")


def _refuse_operator(name: str, *_: object) -> NoReturn:
    refuse(f"applies {name} to the logits")


for _name in ("add", "radd", "sub", "rsub", "neg", "pow", "matmul", "rtruediv", "setitem", "lt", "gt", "le", "ge"):
    setattr(Logits, f"__{_name}__", functools.partial(_refuse_operator, _name))
