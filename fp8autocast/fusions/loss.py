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
from ..nn.forwards import is_ours, is_stock, written_at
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
        defers = local.deferring_head and local.frame.enabled and torch.is_grad_enabled() and self._fp8_multiplies()
        if not defers or len(args) != 1 or kwargs:
            return super().__call__(*args, **kwargs)
        autocast = autocast_dtype(args[0])
        loss = functools.partial(self._fp8_loss, autocast)
        return Logits(args[0], self.weight.shape[0], autocast or args[0].dtype, Shaping(), loss)

    def _fp8_loss(self, autocast: torch.dtype | None, hidden: Tensor, *request: Any) -> Tensor:
        """Under the autocast state of the head's call, which the model's loss may have left."""
        with torch.autocast(hidden.device.type, autocast, enabled=autocast is not None):
            return super().__call__(hidden, fp8_loss=request)

    def _fp8_multiplies(self) -> bool:
        return True

    def _fp8_operands(self: Any) -> tuple[Tensor, Tensor | None]:
        return self.weight.read() if isinstance(self.weight, DecodedWeight) else self.weight, self.bias

    def forward(self: Any, *args: Any, fp8_loss: Any = None, **kwargs: Any) -> Tensor:
        if fp8_loss is None:
            return super().forward(*args, **kwargs)
        converted = self._fp8.quantizers() if isinstance(self, FP8Layer) else None
        (weight, bias), (labels, ignore_index, reduction, shaping) = self._fp8_operands(), fp8_loss
        return head_loss(args[0], weight, bias, labels, ignore_index, reduction, shaping, converted)


class TrainableTokensHead(Head):
    """PEFT's layer that replaces some rows of the head's weight. While it has none to replace, it calls the head."""

    def _fp8_adapters(self: Any) -> list[str]:
        return [name for name in self.active_adapters if name in self.trainable_tokens_delta]

    def _fp8_multiplies(self: Any) -> bool:
        return bool(self._fp8_adapters()) and not (self.disable_adapters or self.merged)

    def _fp8_operands(self: Any) -> tuple[Tensor, Tensor | None]:
        self._check_overlapping_tokens(self._fp8_adapters())
        return self.get_merged_weights(self._fp8_adapters()), self.base_layer.bias


def _require_no_readers(module: nn.Module) -> None:
    _, after = forward_hooks(module)
    owners = [getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in after]
    if has_backward_hooks(module) or not all([owner.startswith(_GATHERERS) for owner in owners]):
        raise ConversionError(
            "fuse_loss=True computes no logits, but the head has a hook or a parallel style that reads them. "
            "Remove it, or convert without fuse_loss."
        )


def _heads_in(head: Any) -> dict[nn.Module, type[Head]]:
    """The modules that may compute the logits, each with its mixin. PEFT wraps a head that trains beside adapters."""
    kind = original_class(head) if isinstance(head, nn.Module) else type(head)
    found: dict[nn.Module, type[Head]]
    forward, parts = getattr(kind, "forward", None), []
    if written_at(forward) == "peft.utils.other.AuxiliaryTrainingWrapper.forward" and not hides_forward(head):
        copies = [*head.modules_to_save.values()] if "modules_to_save" in head._modules else [head.token_adapter]
        found, parts = {}, [head.original_module, *copies]
    elif kind.__name__ == "TrainableTokensLayer" and is_stock(forward) and not hides_forward(head):
        found, parts = {head: TrainableTokensHead}, [head.base_layer]
    elif isinstance(head, nn.Linear) and _is_plain_linear(head) and not hides_forward(head):
        found = {head: Head}
    else:
        raise ConversionError(
            f"fuse_loss=True needs a head that is a plain nn.Linear, and this one is a {kind.__name__} or has its own "
            "forward. Leave the head out of LoRA's targets, or convert without fuse_loss."
        )
    _require_no_readers(head)
    return found | {module: mixin for part in parts for module, mixin in _heads_in(part).items()}


def _is_plain_linear(head: nn.Module) -> bool:
    forward = original_class(head).forward
    return is_stock(nn.Linear.forward if is_ours(forward) else forward)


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
            for module, mixin in _heads_in(head).items():  # it may have been replaced, as by resizing the vocabulary
                mix_in(module, mixin)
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
    heads = _heads_in(head)
    # always_fp8's wrapper calls whatever forward the class has, unless it has an inner one.
    if hides_forward(found) and getattr(found.forward, "inner", found) is not None:
        raise ConversionError("fuse_loss=True must come before whatever replaced this model's forward; convert first.")
    _check_what_follows(found, head)

    def apply() -> None:
        found._fp8_labels_at = _place_of_labels(original_class(found).forward)
        mix_in(found, FusedLoss)
        for module, mixin in heads.items():
            mix_in(module, mixin)

    return apply
