"""Producers: matrices that a cast computes as it reads, so that they never exist in high precision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .enums import ActivationKind, ProducerKind, Stat
from .norm import normalized
from .quantized import as_matrix, matrix_shape
from .stored import decode

# Flags in a producer's `variant`, as in csrc/bindings/source.h.
_HAS_WEIGHT, _HAS_BIAS, _ONE_PLUS_WEIGHT = 1, 2, 4
_GATED, _UP_FIRST, _AFTER_PLAIN = 8, 16, 32
_ROUNDINGS = (torch.float32, torch.bfloat16, torch.float16)


class Activation(NamedTuple):
    kind: int
    gated: bool = False  # act(gate) * up, from a matrix that holds the two side by side
    up_first: bool = False

    def variant(self) -> int:
        return self.kind + _GATED * self.gated + _UP_FIRST * self.up_first

    @staticmethod
    def of(variant: int) -> Activation:
        return Activation(variant % _GATED, bool(variant & _GATED), bool(variant & _UP_FIRST))


class Producer(NamedTuple):
    """Ops take these three fields in this order. A tensor's leading dimensions together count as its rows."""

    tensors: list[Tensor]
    kind: int = ProducerKind.ROWS
    variant: int = 0

    def shape(self) -> tuple[int, int]:
        rows, cols = matrix_shape(self.tensors[0])
        if self.kind == ProducerKind.ROWS:
            return sum(matrix_shape(part)[0] for part in self.tensors), cols
        if self.kind == ProducerKind.COLUMNS or self._is_after_plain():
            return rows, sum(part.shape[-1] for part in self.tensors)
        if self.kind == ProducerKind.GATHER:
            return self.tensors[1].shape[0], cols
        halved = self.kind == ProducerKind.ACTIVATION and Activation.of(self.variant).gated
        return rows, cols // 2 if halved else cols

    def _is_after_plain(self) -> bool:
        return self.kind == ProducerKind.ACTIVATION and bool(self.variant & _AFTER_PLAIN)

    def sums(self, values: Tensor) -> Tensor:
        """What a cast of these values adds up: each column, or for a routed gradient each row's weight's gradient."""
        return _routed_grad(self)[2] if self.kind == ProducerKind.ROUTED_GRAD else values.sum(0)

    def reference(self) -> tuple[Tensor, Tensor | None]:
        """The matrix in float32, rounded where the unfused model rounds; for an activation's gradient also `hidden`."""
        if self.kind == ProducerKind.GATHER:
            return _gathered(*self.tensors), None
        if self.kind == ProducerKind.ROUTED_GRAD:
            return _routed_grad(self)[:2]
        if self.kind == ProducerKind.STORED:  # a frozen weight and its scales; the variant is their granularity
            return decode(*self.tensors).bfloat16().float(), None
        # Stats and a norm's parameters are vectors, and the tensors before them are the matrices.
        count = {ProducerKind.NORM: 2, ProducerKind.ACTIVATION_GRAD: 2}.get(self.kind, len(self.tensors))
        tensors, variant = [as_matrix(tensor) for tensor in self.tensors[:count]] + self.tensors[count:], self.variant
        if self.kind in (ProducerKind.ROWS, ProducerKind.COLUMNS):
            whole = tensors[0] if len(tensors) == 1 else torch.cat(tensors, int(self.kind == ProducerKind.COLUMNS))
            return whole.to(_ROUNDINGS[variant]).float(), None
        if self.kind == ProducerKind.NORM:
            x, stats, *affine = tensors
            weight, bias = affine[0] if variant & _HAS_WEIGHT else None, affine[-1] if variant & _HAS_BIAS else None
            return normalized(x, stats, weight, bias, bool(variant & _ONE_PLUS_WEIGHT)).float(), None
        values, hidden = _activation(tensors, Activation.of(variant), self.kind == ProducerKind.ACTIVATION_GRAD)
        return torch.cat([tensors[1].float(), values], 1) if self._is_after_plain() else values, hidden


def narrowed_to(matrices: Sequence[Tensor], dtype: torch.dtype) -> Producer:
    """Stacked by rows. Those in float32 are rounded to `dtype` as the cast reads them."""
    variant = _ROUNDINGS.index(dtype) if matrices[0].dtype == torch.float32 else 0
    return Producer(list(matrices), ProducerKind.ROWS, variant)


def rounded_to(matrix: Tensor, dtype: torch.dtype) -> Producer:
    """`matrix.to(dtype)`."""
    return narrowed_to([matrix if matrix.dtype == torch.float32 else matrix.to(dtype)], dtype)


def side_by_side(matrices: Sequence[Tensor]) -> Producer:
    return Producer(list(matrices), ProducerKind.COLUMNS if len(matrices) > 1 else ProducerKind.ROWS)


def norm_of(x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None, one_plus: bool) -> Producer:
    variant = _HAS_WEIGHT * (weight is not None) + _HAS_BIAS * (bias is not None) + _ONE_PLUS_WEIGHT * one_plus
    return Producer([tensor for tensor in (x, stats, weight, bias) if tensor is not None], ProducerKind.NORM, variant)


def activation_of(pre: Tensor, activation: Activation) -> Producer:
    return Producer([pre], ProducerKind.ACTIVATION, activation.variant())


def activation_after(plain: Tensor, pre: Tensor, kind: int) -> Producer:
    """`torch.cat([plain, activation(pre)], -1)`."""
    return Producer([pre, plain], ProducerKind.ACTIVATION, kind + _AFTER_PLAIN)


def activation_grad(
    pre: Tensor, grad: Tensor, activation: Activation, pre_stats: Tensor | None, hidden_stats: Tensor | None
) -> Producer:
    """The gradient of `pre`, which is in FP8 if it has stats. `hidden_stats` scales a rebuilt output per tensor."""
    tensors = [tensor for tensor in (pre, grad, pre_stats, hidden_stats) if tensor is not None]
    return Producer(tensors, ProducerKind.ACTIVATION_GRAD, activation.variant())


def routed_grad(plain: Producer, weights: Tensor, hidden_scale: Tensor) -> Producer:
    """An activation's gradient whose rows have yet to get their weights. The rebuilt output has its rows' scales."""
    return Producer(
        [*plain.tensors, weights, hidden_scale, weights.new_ones(4)], ProducerKind.ROUTED_GRAD, plain.variant
    )


def _routed_grad(x: Producer) -> tuple[Tensor, Tensor, Tensor]:
    pre, grad, *stats, weights, inverse, _ = x.tensors
    weighted = (grad * weights[:, None]).to(grad.dtype)
    d_pre, hidden = _activation([pre, weighted, *stats], Activation.of(x.variant), True)
    scaled = hidden * inverse.where(inverse != 0, 1).reciprocal()[:, None]  # type: ignore[operator]
    return d_pre, scaled.to(grad.dtype).float(), (grad.float() * hidden).sum(1)  # type: ignore[operator]


def _gathered(matrix: Tensor, places: Tensor, weights: Tensor | None = None) -> Tensor:
    found = (places >= 0) & (places < len(matrix))
    values = F.pad(matrix, (0, 0, 0, 1))[places.where(found, len(matrix))].float()
    return values if weights is None else values * weights.where(found, 0)[:, None]


def _activate(gate: Tensor, kind: int) -> Tensor:
    if kind == ActivationKind.SQUARED_RELU:
        return F.relu(gate).square()
    if kind in (ActivationKind.SILU, ActivationKind.RELU):
        return F.silu(gate) if kind == ActivationKind.SILU else F.relu(gate)
    return F.gelu(gate, approximate="tanh" if kind == ActivationKind.GELU_TANH else "none")


def activate_backward(grad: Tensor, gate: Tensor, kind: int) -> Tensor:
    if kind == ActivationKind.SQUARED_RELU:
        return grad * (2 * F.relu(gate))
    if kind in (ActivationKind.SILU, ActivationKind.RELU):
        return torch.ops.aten.silu_backward(grad, gate) if kind == ActivationKind.SILU else grad * (gate > 0)
    return torch.ops.aten.gelu_backward(grad, gate, approximate="tanh" if kind == ActivationKind.GELU_TANH else "none")


def _activation(tensors: list[Tensor], activation: Activation, backward: bool) -> tuple[Tensor, Tensor | None]:
    pre, dtype = tensors[0].float(), tensors[1 if backward else 0].dtype
    order = -1 if activation.up_first else 1

    def rounded(values: Tensor) -> Tensor:
        return values.to(dtype).float()

    if tensors[0].dtype != dtype:
        pre = rounded(pre * tensors[2][Stat.SCALE_INV])
    gate, up = pre.chunk(2, 1)[::order] if activation.gated else (pre, None)
    activated = rounded(_activate(gate, activation.kind))
    hidden = activated if up is None else rounded(activated * up)
    if not backward:
        return hidden, None
    grad = tensors[1].float()
    if up is None:
        return rounded(activate_backward(grad, gate, activation.kind)), hidden
    halves = [activate_backward(rounded(grad * up), gate, activation.kind), grad * activated]
    return rounded(torch.cat(halves[::order], 1)), hidden
