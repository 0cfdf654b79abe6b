"""`fuse_loss=True`: a Hugging Face model's head and cross entropy as one function.

The model's own forward and loss code run. Its head gives them `Logits`, which do the work when the loss is asked for.
So shifting, `num_items_in_batch`, soft caps and auxiliary losses all stay the model's own.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..errors import ConversionError
from ..frames import local
from ..functional.head import fetch_range
from ..functional.loss import Shaping, head_loss
from ..functional.plan import autocast_dtype
from ..nn.class_swap import Mixin, hides_forward, mix_in, original_class
from ..nn.layers import is_pretrained, named_modules
from ..nn.linear import FP8Layer
from ..tensor.decoded import DecodedWeight
from ..torch_private import forward_hooks, has_backward_hooks
from .logits import RESHAPINGS, SCALINGS, Logits, refuse
from .tracing.graph import CALL, Node
from .tracing.tracer import PLAIN_VALUE, Settings, Signature, trace_forward

_GATHERERS = "torch.distributed.fsdp", "deepspeed."  # whose hooks only fetch and free the weight


class Head(Mixin):
    """Runs its hooks around the loss, since that is when its weight is needed: FSDP2 gathers it in one."""

    stays_outermost = True

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not local.deferring_head or len(args) != 1 or kwargs:
            return super().__call__(*args, **kwargs)
        dtype = autocast_dtype(args[0]) or args[0].dtype
        return Logits(args[0], self.weight.shape[0], dtype, Shaping(), self._fp8_loss)

    def _fp8_loss(self, hidden: Tensor, *request: Any) -> Tensor:
        return super().__call__(hidden, fp8_loss=request)

    def forward(self: Any, input: Tensor, fp8_loss: Any = None) -> Tensor:
        if fp8_loss is None:
            return super().forward(input)
        converted = self._fp8.quantizers() if isinstance(self, FP8Layer) else None
        weight = self.weight
        if isinstance(weight, DecodedWeight):
            weight = weight.read()
        labels, ignore_index, reduction, shaping = fp8_loss
        return head_loss(input, weight, self.bias, labels, ignore_index, reduction, shaping, converted)


def _require_servable(head: Any) -> None:
    kind = original_class(head) if isinstance(head, nn.Module) else type(head)
    is_ours = str(getattr(getattr(kind, "forward", None), "__module__", "")).startswith("fp8autocast.")
    if not isinstance(head, nn.Linear) or not (kind.forward is nn.Linear.forward or is_ours) or hides_forward(head):
        raise ConversionError(
            f"fuse_loss=True needs a head that is a plain nn.Linear, and this one is a {kind.__name__} or has its own "
            "forward. Leave the head out of LoRA's targets, or convert without fuse_loss."
        )
    _, after = forward_hooks(head)
    owners = [getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in after]
    if has_backward_hooks(head) or not all([owner.startswith(_GATHERERS) for owner in owners]):
        raise ConversionError(
            "fuse_loss=True computes no logits, but the head has a hook or a parallel style that reads them. "
            "Remove it, or convert without fuse_loss."
        )


@functools.cache
def _place_of_labels(forward: Any) -> int | None:
    """Among forward's positional arguments."""
    _self, *names = inspect.signature(forward).parameters
    return names.index("labels") if "labels" in names else None


def _without_logits(result: Any) -> Any:
    if isinstance(result, Mapping):
        return type(result)(**{name: one for name, one in result.items() if not isinstance(one, Logits)})
    return tuple([None if isinstance(one, Logits) else one for one in result]) if type(result) is tuple else result


class FusedLoss(Mixin):
    _fp8_labels_at: int

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        own_forward: Callable[..., Any] = super().forward
        labels = args[self._fp8_labels_at] if len(args) > self._fp8_labels_at else kwargs.get("labels")
        if labels is None or not (local.frame.enabled and torch.is_grad_enabled()) or local.frame.calibrating:
            return own_forward(*args, **kwargs)
        head = self.get_output_embeddings()
        if not is_dynamo_compiling():
            _require_servable(head)
            mix_in(head, Head)  # it may have been replaced, as when the vocabulary is resized
            local.label_range = fetch_range(labels)
        before, local.deferring_head = local.deferring_head, True
        try:
            return _without_logits(own_forward(*args, **kwargs))
        finally:
            local.deferring_head, local.label_range = before, None


def _check_what_follows(model: nn.Module, head: nn.Module) -> None:
    """Refuses now what a trace can already see. `Logits` refuses the rest in the first call."""
    signature = Signature((), (("input_ids", PLAIN_VALUE), ("labels", PLAIN_VALUE)), torch.float32, 0, None)
    traces, _ = trace_forward(model, signature, Settings(lambda _: False, inlines=False), FusedLoss)
    for trace in traces[:1]:  # the branches that an ordinary call is not known to take are no reason
        logits: set[Node] = set()
        for step in trace.steps:
            reads = any(isinstance(one, Node) and one in logits for one in step.args)  # not as part of a tuple
            if step.callee is head or (reads and step.op in SCALINGS | RESHAPINGS):
                logits.add(step)
            elif reads and step.op not in (CALL, "size", "dim", "cross_entropy"):
                refuse(f"applies {step.op} to the logits")


def plan_fused_loss(model: nn.Module) -> Callable[[], None]:
    """Checks the model, and returns what changes it."""
    models: list[Any] = [
        one
        for _, one in named_modules(model)
        if is_pretrained(one) and _place_of_labels(original_class(one).forward) is not None
    ]
    found = next((one for one in models if one.get_output_embeddings() is not None), None)
    if found is None:
        raise ConversionError(
            f"fuse_loss=True needs a Hugging Face language model that has a head and takes `labels`, which this "
            f"{type(model).__name__} is not. Call fp8autocast.linear_cross_entropy on its hidden states instead."
        )
    head = found.get_output_embeddings()
    _require_servable(head)
    # always_fp8's wrapper calls whatever forward the class has, unless it has an inner one.
    if hides_forward(found) and getattr(found.forward, "inner", found) is not None:
        raise ConversionError("fuse_loss=True must come before whatever replaced this model's forward; convert first.")
    _check_what_follows(found, head)

    def apply() -> None:
        found._fp8_labels_at = _place_of_labels(original_class(found).forward)
        mix_in(found, FusedLoss)
        mix_in(head, Head)

    return apply
