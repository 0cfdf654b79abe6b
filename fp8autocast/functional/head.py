"""A language model's head and its softmax, a chunk of tokens at a time, so that all the logits never exist at once.

    logits = hidden @ W.T + bias        d_hidden = d_logits @ W        dW = d_logits.T @ hidden

The first GEMM is in 16 bits unless the head was converted, since FP8 there raises the loss itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..errors import InputError
from ..formats import E5M2
from ..frames import local
from ..hardware import is_capturing
from ..kernels import extension
from ..kernels.enums import Granularity
from ..kernels.gemm import add_gemm, gemm
from ..kernels.library import define
from ..kernels.producers import Producer
from ..kernels.quantized import CastOutputs, Quantized, ceil_div, round_up
from ..kernels.softmax import log_probs_op, softmax_grad, softmax_grad_op
from ..kernels.sparse import add_sparse_gemm_op
from ..quantizers.current import CurrentQuantizer
from ..quantizers.rowwise import RowwiseQuantizer
from ..runtime.host_copies import HostCopy, fetch

# Logits in a chunk. GEMMs of fewer than some thousand tokens are slow; plain torch holds float32 copies.
CHUNK, CHUNK_IN_PLAIN_TORCH = 2**29, 2**26
MAX_BFLOAT16_TERMS = 8  # of the weight's gradient, each of which rounds the total
_ONE_SCALE, _TRANSPOSED = CurrentQuantizer(), CastOutputs(data=False, data_t=True)


class HeadPass(NamedTuple):
    """The arguments of `head_pass`."""

    hidden: Tensor  # [tokens, width]
    weight: Tensor
    bias: Tensor | None
    labels: Tensor  # int64 [tokens]
    token_weights: Tensor | None  # of the log-probabilities in the sum that is differentiated; at most one in size
    ignore_index: int
    inner: float  # see kernels/softmax.py
    outer: float
    dtype: torch.dtype  # of the logits
    forward: int  # the granularity of the first GEMM
    backward_in_fp8: bool
    want_hidden: bool
    want_weight: bool
    want_bias: bool

    def wanted(self) -> tuple[bool, bool, bool]:
        return self.want_hidden, self.want_weight, self.want_bias


def fetch_labels(labels: object) -> HostCopy | None:
    """For `local.given_labels`, before the model's first layer. A count at the head would wait for its last."""
    usable = type(labels) is Tensor and labels.dtype == torch.int64 and labels.numel() and not labels.is_meta
    return fetch(labels) if usable and not is_capturing() else None  # type: ignore[arg-type]


def _most_tokens(call: HeadPass) -> int | None:
    """From the labels that the model was given, if those are valid. Its shift ignores too few more to matter."""
    if local.given_labels is None or (given := local.given_labels().numpy()).size < len(call.labels):
        return None
    kept = given[given != call.ignore_index]
    is_valid = not len(kept) or (kept.min() >= 0 and kept.max() < len(call.weight))
    return min(len(kept), len(call.labels)) if is_valid else None


def _count_tokens(call: HeadPass, kept: Tensor) -> Callable[[], int]:
    """An upper bound on the tokens that have a label. The GPU goes on working until the CPU asks for it."""
    labels, classes = call.labels, len(call.weight)
    if (known := len(labels) if is_capturing() or labels.is_meta else _most_tokens(call)) is not None:
        return lambda: known
    wrong = kept & ((labels < 0) | (labels >= classes))
    counts = fetch(torch.stack([kept, wrong]).sum(1))

    def result() -> int:
        count, faults = counts().tolist()
        if faults:
            raise InputError(
                f"The label {int(labels[wrong][0])} is not one of the head's {classes} classes; "
                "correct the labels, or set those to be ignored to ignore_index."
            )
        return count

    return result


def _padded(matrix: Tensor, rows: int, cols: int) -> Tensor:
    return matrix if matrix.shape == (rows, cols) else F.pad(matrix, (0, cols - matrix.shape[1], 0, rows - len(matrix)))


class _HeadGemms:
    """The head's three GEMMs, with what all chunks share."""

    def __init__(self, call: HeadPass) -> None:
        self.call, (classes, width) = call, call.weight.shape
        self.weight = weight = _padded(call.weight.to(call.dtype), round_up(classes), round_up(width))
        self.bias = None if call.bias is None else F.pad(call.bias.to(call.dtype), (0, len(weight) - classes))
        self.quantizer = {Granularity.TENSOR: _ONE_SCALE, Granularity.ROW: RowwiseQuantizer()}.get(call.forward)
        if self.quantizer is not None:
            self.weight8 = self.quantizer.quantize(Producer([weight]), CastOutputs()).matrix
        if call.backward_in_fp8 and call.want_hidden:
            self.weight_t = _ONE_SCALE.quantize(Producer([weight]), _TRANSPOSED).matrix.t()
        self.grad_stats = weight.new_full((4,), 1 / E5M2.max, dtype=torch.float32)
        # float16 lacks the range for a sum that the loss has not yet divided.
        self.grad_dtype = torch.bfloat16 if call.dtype == torch.bfloat16 else torch.float32
        self.d_weight: Any = None
        self.d_bias: Any = None

    def logits(self, hidden: Tensor) -> Tensor:
        if self.quantizer is None:
            return F.linear(hidden, self.weight, self.bias)
        hidden8 = self.quantizer.quantize(Producer([hidden]), CastOutputs()).matrix
        return gemm(hidden8, self.weight8, self.call.dtype, False, self.bias)

    def backward(self, softmax: list[Any], hidden: Tensor, labels: Tensor, total_dtype: torch.dtype) -> Tensor | None:
        """Adds to the parameters' gradients, and returns that of `hidden`. It empties `softmax`, to free the logits."""
        call, wanted = self.call, self.call.wanted()
        if not call.backward_in_fp8:
            grad = softmax_grad(*softmax)
            sums, grad = grad.sum(0), grad.to(self.grad_dtype)
            if call.want_weight:
                term = (grad.t() @ hidden.to(grad.dtype)).to(total_dtype)
                self.d_weight = term if self.d_weight is None else self.d_weight.add_(term)
            d_hidden = grad @ self.weight.to(grad.dtype) if call.want_hidden else None
        else:
            data, data_t, sums, residuals = softmax_grad_op(*softmax, *wanted)
            softmax.clear()
            grad8, grad_t = (Quantized(matrix, self.grad_stats, Granularity.TENSOR) for matrix in (data, data_t))
            d_hidden = gemm(grad8, self.weight_t, self.grad_dtype) if call.want_hidden else None
            if call.want_weight:
                hidden_t = _ONE_SCALE.quantize(Producer([hidden]), _TRANSPOSED).matrix.t()
                if self.d_weight is None:
                    self.d_weight = gemm(grad_t, hidden_t, total_dtype)
                else:
                    add_gemm(self.d_weight, grad_t, hidden_t)
            self._restore_label_terms(d_hidden, hidden, labels, residuals)
        if call.want_bias:
            self.d_bias = sums if self.d_bias is None else self.d_bias + sums
        return d_hidden

    def _restore_label_terms(self, d_hidden: Tensor | None, hidden: Tensor, labels: Tensor, residuals: Tensor) -> None:
        """The label's term is `1 - p`, and E5M2 rounds all from 0.93 on up. That bias would raise the final loss."""
        classes = labels.where(residuals != 0, -1)  # or all ignored tokens would queue at class 0
        if d_hidden is not None:
            tokens = torch.arange(len(labels), device=labels.device)
            add_sparse_gemm_op(d_hidden, tokens, classes, residuals, self.weight)
        if self.d_weight is not None:
            classes, tokens = classes.sort(stable=True)
            add_sparse_gemm_op(self.d_weight, classes, tokens, residuals.index_select(0, tokens), hidden)


def _chunk_size(tokens: int, classes: int, in_kernels: bool) -> int:
    """Equal chunks, of whole tiles where they are large."""
    most = max((CHUNK if in_kernels else CHUNK_IN_PLAIN_TORCH) // classes, 16)
    step = 128 if most >= 128 else 16
    return max(round_up(ceil_div(tokens, max(ceil_div(tokens, most // step * step), 1)), step), step)


def head_pass(*args: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each label's log-probability, zero where it is ignored; and the wanted gradients of their weighted sum,
    without the factors `inner` and `outer`."""
    call = HeadPass(*args)
    (classes, width), tokens, kept = call.weight.shape, len(call.labels), call.labels != call.ignore_index
    count_tokens = _count_tokens(call, kept)
    gemms, hidden = _HeadGemms(call), _padded(call.hidden.to(call.dtype), tokens, round_up(width))
    labels, weights = call.labels.where(kept, 0), kept.float()
    if call.token_weights is not None:
        weights = call.token_weights.where(kept, 0)
    count, order = count_tokens(), None
    if count < tokens:
        order = kept.argsort(descending=True, stable=True)[:count]
        hidden, labels, weights = (tensor.index_select(0, order) for tensor in (hidden, labels, weights))

    size = _chunk_size(count, classes, extension.serves(hidden.device) and call.backward_in_fp8 == any(call.wanted()))
    total_dtype = gemms.grad_dtype if ceil_div(count, size) <= MAX_BFLOAT16_TERMS else torch.float32
    log_probs, d_hidden = list[Any](), list[Any]()
    for start in range(0, count, size):
        part = slice(start, start + size)
        softmax = [gemms.logits(hidden[part]), labels[part], classes, call.inner, call.outer]
        found, normalizers = log_probs_op(*softmax)
        log_probs.append(found)
        if any(call.wanted()):
            softmax += normalizers, weights[part]
            d_hidden.append(gemms.backward(softmax, hidden[part], labels[part], total_dtype))
        del softmax

    def for_all_tokens(parts: list[Any], empty: Tensor) -> Tensor:
        if order is None and parts:
            return parts[0] if len(parts) == 1 else torch.cat(parts)
        whole = empty.new_zeros(tokens, *empty.shape[1:])
        return whole.index_copy_(0, order, torch.cat(parts)) if order is not None and parts else whole

    results = list(_fake_head_pass(*args))
    results[0] = for_all_tokens(log_probs, results[0]).where(kept, 0)
    if call.want_hidden:
        results[1] = for_all_tokens([grad[:, :width] for grad in d_hidden], results[1]).contiguous()
    if call.want_weight:
        results[2] = gemms.d_weight[:classes, :width].to(results[2].dtype).contiguous() if count else results[2].zero_()
    if call.want_bias:
        results[3] = gemms.d_bias[:classes].clone() if count else results[3].zero_()
    return results[0], results[1], results[2], results[3]


def _fake_head_pass(*args: Any) -> tuple[Tensor, ...]:
    call = HeadPass(*args)
    hidden, dtype = call.hidden, torch.bfloat16 if call.dtype == torch.bfloat16 else torch.float32
    return (
        hidden.new_empty(hidden.shape[0], dtype=torch.float32),
        hidden.new_empty(hidden.shape, dtype=dtype) if call.want_hidden else hidden.new_empty(0, dtype=torch.float32),
        hidden.new_empty(call.weight.shape, dtype=dtype)
        if call.want_weight
        else hidden.new_empty(0, dtype=torch.float32),
        hidden.new_empty(call.weight.shape[0], dtype=torch.float32)
        if call.want_bias
        else hidden.new_empty(0, dtype=torch.float32),
    )


# For compiled code, which could follow neither the count of tokens nor the loop.
head_pass_op = define(
    "head_pass(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor? token_weights, int ignore_index,"
    " float inner, float outer, ScalarType dtype, int forward, bool backward_in_fp8, bool want_hidden,"
    " bool want_weight, bool want_bias) -> (Tensor log_probs, Tensor d_hidden, Tensor d_weight, Tensor d_bias)",
    head_pass,
    _fake_head_pass,
    has_kernel=False,
)
