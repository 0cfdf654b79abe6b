"""What the autograd functions share: which gradients are needed, and how a stack's are handed out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import StateError
from ..kernels import layout as L
from ..torch_private import apply_function, in_forward_mode


class Needs(NamedTuple):
    """Which gradients backward must give, and in which types."""

    input: bool
    weight: bool
    bias: bool
    input_dtype: torch.dtype
    weight_dtype: torch.dtype

    def wants(self) -> int:
        return L.WANT_ROW * self.input | L.WANT_COL * self.weight | L.WANT_SUMS * self.bias


def needs_of(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Needs:
    on = torch.is_grad_enabled()
    weight = on and any([one.requires_grad for one in weights])
    bias = on and any([one is not None and one.requires_grad for one in biases])
    return Needs(on and x.requires_grad, weight, bias, x.dtype, weights[0].dtype)


class _NoBackward:
    def save_for_backward(self, *_: Tensor) -> None:
        pass


def run(function: Any, differentiable: bool, *arguments: Any) -> Any:
    """`function.apply`. Without gradients Dynamo miscounts a forward's *args, and eager mode can save the time."""
    if differentiable:
        return apply_function(function, *arguments)
    if in_forward_mode():  # which `apply` refuses, and the bare ops would answer with zeros
        raise StateError("FP8 layers have no forward-mode derivative; run jvp outside the block.")
    return function.forward(_NoBackward(), *arguments)


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise StateError("FP8 layers have no second derivative; run what needs create_graph=True outside the block.")


def split_rows(stacked: Tensor | None, sizes: Sequence[int]) -> Sequence[Tensor | None]:
    if stacked is None or len(sizes) == 1:
        return [stacked] * len(sizes)
    return stacked.split(list(sizes))


def bias_grads(sums: Tensor | None, sizes: Sequence[int], dtypes: Sequence[torch.dtype | None]) -> list[Tensor | None]:
    parts = zip(split_rows(sums, sizes), dtypes, strict=True)
    return [None if part is None or dtype is None else part.to(dtype) for part, dtype in parts]


def dtypes_of(biases: Sequence[Tensor | None]) -> list[torch.dtype | None]:
    return [None if bias is None else bias.dtype for bias in biases]
