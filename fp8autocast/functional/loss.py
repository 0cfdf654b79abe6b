"""Cross entropy and token log-probabilities straight from the hidden states."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..errors import InputError
from ..frames import local
from ..kernels.enums import Granularity
from ..kernels.quantized import as_matrix
from ..kernels.softmax import rescale_op
from ..quantizers.base import LinearQuantizers
from ..runtime.compiling import note_stateless_run
from .autograd import refuse_double_backward, run
from .head import head_pass, head_pass_op
from .plan import autocast_dtype, output_dtype

IGNORED_LABEL = -100
_LABEL_TYPES = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8


class Shaping(NamedTuple):
    """What is done to the logits before the softmax: `inner * logits`, or `outer * tanh(inner * logits)`."""

    inner: float = 1.0
    outer: float = 0.0

    def times(self, factor: float) -> Shaping:
        return Shaping(self.inner, self.outer * factor) if self.outer else Shaping(self.inner * factor)


class _Settings(NamedTuple):
    """The fields of a HeadPass from `ignore_index` to `backward_in_fp8`."""

    ignore_index: int
    inner: float
    outer: float
    dtype: torch.dtype
    forward: int
    backward_in_fp8: bool


def _pass(*args: Any) -> tuple[Tensor, ...]:
    if is_dynamo_compiling():
        return head_pass_op(*args)
    with torch.autocast(args[0].device.type, enabled=False):
        return head_pass(*args)


def _scaled(grads: Any, factor: Tensor, ctx: Any) -> list[Tensor | None]:
    factor = factor * (ctx.settings.inner * (ctx.settings.outer or 1.0))
    return [None if to is None else rescale_op(grad, factor, to) for grad, to in zip(grads, ctx.dtypes, strict=True)]


class _SumOfLogProbs(torch.autograd.Function):
    """All tokens weigh the same, so forward computes the gradients while it has the logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, bias: Any, labels: Tensor, settings: _Settings, dtypes: Any) -> Any:
        log_probs, *grads = _pass(
            hidden, weight, bias, labels, None, *settings, *[dtype is not None for dtype in dtypes]
        )
        ctx.settings, ctx.dtypes = settings, dtypes
        ctx.save_for_backward(*grads)
        return log_probs.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        return *_scaled(ctx.saved_tensors, grad, ctx), None, None, None


class _LogProbs(torch.autograd.Function):
    """Only backward learns each token's weight, so it computes the logits again."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, bias: Any, labels: Tensor, settings: _Settings, dtypes: Any) -> Any:
        ctx.settings, ctx.dtypes = settings, dtypes
        ctx.save_for_backward(hidden, weight, bias, labels)
        return _pass(hidden, weight, bias, labels, None, *settings[:-1], False, False, False, False)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        hidden, weight, bias, labels = ctx.saved_tensors
        settings, wanted = ctx.settings, [dtype is not None for dtype in ctx.dtypes]
        grad = grad.where(labels != settings.ignore_index, 0)
        largest = torch.cat([grad.abs(), grad.new_full((1,), 2.0**-100)]).amax()
        _, *grads = _pass(hidden, weight, bias, labels, grad / largest, *settings, *wanted)
        return *_scaled(grads, largest, ctx), None, None, None


def _check(hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None) -> None:
    for name, tensor in (("hidden", hidden), ("weight", weight), ("labels", labels), ("bias", bias)):
        if name == "bias" and tensor is None:
            continue
        if not isinstance(tensor, Tensor) or type(tensor).__name__ == "DTensor":
            raise InputError(f"{name} is a {type(tensor).__name__}; pass a plain tensor, whole on this rank.")
        if tensor.device != hidden.device:
            raise InputError(f"hidden is on {hidden.device} and {name} on {tensor.device}; move them to one device.")
    if weight.dim() != 2 or 0 in weight.shape or hidden.dim() == 0 or hidden.shape[-1] != weight.shape[1]:
        shapes = f"hidden has shape {tuple(hidden.shape)} and weight {tuple(weight.shape)}"
        raise InputError(f"{shapes}; pass [..., width] and [classes, width].")
    if labels.shape != hidden.shape[:-1] or labels.dtype not in _LABEL_TYPES:
        found = f"labels is {labels.dtype} of shape {tuple(labels.shape)}"
        raise InputError(f"{found}; pass integers of shape {tuple(hidden.shape[:-1])}, one for each token.")
    if bias is not None and (bias.shape != weight.shape[:1] or not bias.is_floating_point()):
        raise InputError(f"bias is {bias.dtype} of shape {tuple(bias.shape)}; pass {weight.shape[0]} floats.")


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignore_index: int,
    reduction: str,
    shaping: Shaping,
    converted: LinearQuantizers | None = None,
) -> Tensor:
    """`converted` are the quantisers of a head that is an FP8 layer."""
    _check(hidden, weight, labels, bias)
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"reduction={reduction!r} is not valid; pass 'mean', 'sum' or 'none'.")
    if type(ignore_index) is not int:
        raise InputError(f"ignore_index={ignore_index!r} is not valid; pass an int.")
    dtype, frame = output_dtype(hidden.dtype, weight.dtype, autocast_dtype(hidden)), local.frame
    note_stateless_run()
    forward = Granularity.NONE
    if converted is not None and frame.enabled:
        forward = Granularity.TENSOR if converted.input.per_tensor else Granularity.ROW
    trained = [
        tensor is not None and tensor.requires_grad and torch.is_grad_enabled() for tensor in (hidden, weight, bias)
    ]
    in_fp8 = frame.enabled and (converted or frame.quantizers).wgrad_in_fp8 and any(trained)
    dtypes = tuple([x.dtype if does else None for x, does in zip((hidden, weight, bias), trained, strict=True)])  # type: ignore[union-attr]
    settings, flat = _Settings(ignore_index, *shaping, dtype, forward, in_fp8), labels.reshape(-1).long()
    function = _LogProbs if reduction == "none" else _SumOfLogProbs
    loss = -run(function, any(trained), as_matrix(hidden), weight, bias, flat, settings, dtypes)
    if reduction != "mean":
        return loss if reduction == "sum" else loss.view(labels.shape)
    # As in torch, a mean over no tokens is NaN and has a gradient of zero.
    count = (flat != ignore_index).sum()
    return loss / count.clamp(min=1) + torch.where(count == 0, torch.nan, 0.0)


def _shaping(logit_scale: float, softcap: float | None, temperature: float = 1.0) -> Shaping:
    given = ("logit_scale", logit_scale), ("softcap", 1.0 if softcap is None else softcap), ("temperature", temperature)
    for name, value in given:
        if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 < value < math.inf:
            raise InputError(f"{name}={value!r} is not valid; pass a positive number.")
    shaping = Shaping(float(logit_scale)) if softcap is None else Shaping(logit_scale / softcap, float(softcap))
    return shaping.times(1 / temperature)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = IGNORED_LABEL,
    reduction: str = "mean",
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """The cross entropy of `hidden @ weight.T + bias`, in float32, without ever holding all the logits.

    The logits are multiplied by `logit_scale`, and then capped to `softcap * tanh(logits / softcap)`. Labels are not
    shifted, and ignored tokens are not computed. Inside `fp8_autocast`, both backward GEMMs are in FP8.
    """
    return head_loss(hidden, weight, bias, labels, ignore_index, reduction, _shaping(logit_scale, softcap))


def token_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """Each label's log-probability, in float32 and differentiable; zero where the label is -100.

    As in `linear_cross_entropy`; the logits are divided by `temperature` last.
    """
    return -head_loss(hidden, weight, bias, labels, IGNORED_LABEL, "none", _shaping(logit_scale, softcap, temperature))
