"""Cross entropy of a chunk of logits, whose columns from `classes` on are padding.

The softmax takes `inner * logits`, or with a soft cap `outer * tanh(inner * logits)`. Without one, `outer` is zero.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..formats import E5M2, encode
from .library import define
from .quantized import empty_data, padded


def _shaped(logits: Tensor, classes: int, inner: float, outer: float) -> Tensor:
    values = logits[:, :classes].float() * inner
    return values.tanh_() * outer if outer else values


def _log_probs(logits: Tensor, labels: Tensor, classes: int, inner: float, outer: float) -> tuple[Tensor, Tensor]:
    values, inside = _shaped(logits, classes, inner, outer), labels.clamp(0, classes - 1)
    normalizers = values.logsumexp(1).where(inside == labels, torch.nan)
    return values.gather(1, inside[:, None])[:, 0] - normalizers, normalizers


def softmax_grad(
    logits: Tensor, labels: Tensor, classes: int, inner: float, outer: float, normalizers: Tensor, weights: Tensor
) -> Tensor:
    """In float32: the gradient of the weighted sum of log-probabilities, without the factors `inner` and `outer`."""
    values = _shaped(logits, classes, inner, outer)
    grad = (values - normalizers[:, None]).exp_().neg_()
    grad.scatter_add_(1, labels.clamp(0, classes - 1)[:, None], torch.ones_like(weights)[:, None])
    if outer:
        grad *= 1 - (values / outer).square_()
    return torch.constant_pad_nd(grad.mul_(weights[:, None]), (0, logits.shape[1] - classes))


def _softmax_grad(logits: Tensor, labels: Tensor, classes: int, *rest: Any) -> tuple[Tensor | None, ...]:
    *inputs, want_data, want_data_t, want_sums = rest
    grad, label = softmax_grad(logits, labels, classes, *inputs), labels.clamp(0, classes - 1)[:, None]
    scale, own = grad.new_full((), E5M2.max), grad.gather(1, label)[:, 0]
    data = encode(grad, scale, E5M2)
    return (
        data if want_data else None,
        padded(data.t()) if want_data_t else None,
        grad.sum(0) if want_sums else None,
        own - encode(own, scale, E5M2).float() / scale,
    )


def _fake_softmax_grad(logits: Tensor, *rest: object) -> tuple[Tensor | None, ...]:
    (*_, want_data, want_data_t, want_sums), (rows, cols) = rest, logits.shape
    return (
        empty_data(logits, True, rows, cols, E5M2.code) if want_data else None,
        empty_data(logits, True, cols, rows, E5M2.code) if want_data_t else None,
        logits.new_empty(cols, dtype=torch.float32) if want_sums else None,
        logits.new_empty(rows, dtype=torch.float32),
    )


_LOGITS = "Tensor logits, Tensor labels, int classes, float inner, float outer"
# A label that is no class gives NaN in both, and so in the gradient.
log_probs_op = define(
    f"log_probs({_LOGITS}) -> (Tensor log_probs, Tensor normalizers)",
    _log_probs,
    lambda logits, *_: tuple(logits.new_empty(logits.shape[0], dtype=torch.float32) for _ in range(2)),
)
# With weights of at most one the gradient lies in [-1, 1], so its scale is fixed: E5M2's maximum.
# E4M3 would flush the rows of rare words. `residuals` are what the cast took from each label's own term.
softmax_grad_op = define(
    f"softmax_grad({_LOGITS}, Tensor normalizers, Tensor weights, bool want_data, bool want_data_t, bool want_sums)"
    " -> (Tensor? data, Tensor? data_t, Tensor? sums, Tensor residuals)",
    _softmax_grad,
    _fake_softmax_grad,
)
# torch would round the factor to a 16-bit matrix's type first.
rescale_op = define(
    "rescale(Tensor x, Tensor factor, ScalarType dtype) -> Tensor",
    lambda x, factor, dtype: (x.float() * factor.reshape(())).to(dtype).contiguous(),
    lambda x, factor, dtype: x.new_empty(x.shape, dtype=dtype),
)
