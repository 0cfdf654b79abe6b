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
from torch.nn import functional as F

from ..errors import ConversionError
from ..frames import local
from ..functional.head import fetch_labels
from ..functional.loss import Shaping, head_loss
from ..functional.plan import autocast_dtype
from ..nn.class_swap import Mixin, hides_forward, mix_in, original_class
from ..nn.forwards import is_ours, is_stock, written_at
from ..nn.layers import is_pretrained, named_modules
from ..nn.linear import FP8Layer
from ..nn.tensors import is_plain
from ..tensor.decoded import plain
from ..torch_private import forward_hooks, has_backward_hooks, has_global_readers, is_sharded
from .lazy_logits import LazyLogits, Reads, with_lazy_logits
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
        logits = Logits(args[0], self.weight.shape[0], autocast or args[0].dtype, Shaping(), loss)
        if local.logit_reads is None:
            return logits
        reads = local.logit_reads
        # The logits may be read after an optimizer's step, and must then still be this call's.
        operands = (
            [
                operand.clone() if operand is not None and operand.requires_grad else operand
                for operand in self._fp8_operands()
            ]
            if reads.may_come_late
            else ()
        )
        return LazyLogits(logits, functools.partial(self._fp8_logits, autocast, args[0], *operands), reads)

    def _fp8_logits(self, autocast: torch.dtype | None, hidden: Tensor, *operands: Any) -> Tensor:
        with torch.autocast(hidden.device.type, autocast, enabled=autocast is not None):
            return F.linear(hidden, *operands) if operands else super().__call__(hidden)

    def _fp8_loss(self, autocast: torch.dtype | None, hidden: Tensor, *request: Any) -> Tensor:
        """Under the autocast state of the head's call, which the model's loss may have left."""
        with torch.autocast(hidden.device.type, autocast, enabled=autocast is not None):
            return super().__call__(hidden, fp8_loss=request)

    def _fp8_multiplies(self) -> bool:
        return True

    def _fp8_operands(self: Any) -> tuple[Tensor, Tensor | None]:
        return plain(self.weight), self.bias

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


def _foreign(hooks: list[Any]) -> bool:
    owners = [getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks]
    return not all([owner.startswith(_GATHERERS) for owner in owners])


def _require_no_readers(module: nn.Module) -> None:
    if has_backward_hooks(module) or _foreign(forward_hooks(module)[1]):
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
        return type(result)(**{name: value for name, value in result.items() if not isinstance(value, Logits)})
    return (
        tuple([None if isinstance(value, Logits) else value for value in result]) if type(result) is tuple else result
    )


def labels_of(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    place = _place_of_labels(original_class(model).forward)
    return args[place] if place is not None and len(args) > place else kwargs.get("labels")


def has_stock_loss(model: Any) -> bool:
    """Whether its loss is transformers' own cross entropy, which reads only the logits that have a label."""
    return written_at(model.loss_function).startswith(("transformers.", "liger_kernel."))


def _has_known_forward(model: Any) -> bool:
    forwards = [vars(kind)["forward"] for kind in type(model).__mro__ if "forward" in vars(kind)]
    return all(written_at(forward).startswith(("transformers.", "fp8autocast.", "torch.")) for forward in forwards)


class FusedLoss(Mixin):
    _fp8_labels_at: int
    _fp8_fuse_loss: bool | None = True
    _fp8_trainer_reads_only_loss = False
    _fp8_logits_were_read = False

    def _fp8_note_read(self) -> None:
        vars(self)["_fp8_logits_were_read"] = True  # computing both would be slower than computing them alone

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        own_forward: Callable[..., Any] = super().forward
        labels = args[self._fp8_labels_at] if len(args) > self._fp8_labels_at else kwargs.get("labels")
        if labels is None or not (local.frame.enabled and torch.is_grad_enabled()) or local.frame.calibrating:
            return own_forward(*args, **kwargs)
        reads = None
        if not self._fp8_fuse_loss:
            if is_dynamo_compiling() or kwargs.get("return_dict") is False or _why_unsafe(self):
                return own_forward(*args, **kwargs)
            reads = Reads(self._fp8_note_read, may_come_late=not self._fp8_trainer_reads_only_loss)
        if not is_dynamo_compiling():
            for module, mixin in _heads_in(self.get_output_embeddings()).items():
                mix_in(module, mixin)  # it may have been replaced, as by resizing the vocabulary
            is_stock = has_stock_loss(self) and _has_known_forward(self)  # other code may make labels of its own
            local.given_labels = fetch_labels(kwargs.get("shift_labels", labels)) if is_stock else None
        before, local.deferring_head, local.logit_reads = local.deferring_head, True, reads
        try:
            result = own_forward(*args, **kwargs)
            return _without_logits(result) if reads is None else with_lazy_logits(result)
        finally:
            local.deferring_head, local.given_labels, local.logit_reads = before, None, None
            if reads is not None:
                reads.in_forward = False


def _why_unsafe(model: Any) -> str | None:
    """For a fused loss that was not asked for."""
    if model._fp8_fuse_loss is False:
        return "fuse_loss=False"
    if model._fp8_logits_were_read:
        return "something reads the logits"
    if not (_has_known_forward(model) and has_stock_loss(model) and written_at(F.cross_entropy).startswith("torch.")):
        return "the model's forward or its loss is not transformers' own"
    try:
        heads: Any = _heads_in(model.get_output_embeddings())
    except ConversionError:
        return "its head is no plain nn.Linear, or has a hook"
    if has_global_readers() or any(_foreign(forward_hooks(head)[0]) for head in heads):
        return "its head has a hook"
    if any(hasattr(head.weight, "ds_id") for head in heads):
        return "ZeRO-3 reads every output; pass fuse_loss=True if nothing else reads the logits"
    is_gathered = any(is_sharded(head, head.weight) or not is_plain(head.weight) for head in heads)
    if is_gathered and not model._fp8_trainer_reads_only_loss:
        return "a sharded head cannot give the logits later; pass fuse_loss=True if nothing reads them"
    return None


def why_loss_is_not_fused(model: Any) -> str | None:
    """Of the result of `language_model_in`."""
    if model is None:
        return "it is no language model of transformers"
    if not isinstance(model, FusedLoss):
        return vars(model).get("_fp8_why_unfused", "fuse_loss=False")
    forward = vars(model).get("forward")
    while forward is not None:  # through the wrappers of Accelerate and of always_fp8
        if (library := written_at(forward).partition(".")[0]) in ("trl", "liger_kernel"):
            return f"{library} computes the loss itself, also without logits"
        forward = getattr(forward, "inner", None) or getattr(forward, "__wrapped__", None)
    return None if model._fp8_fuse_loss else _why_unsafe(model)


def _check_what_follows(model: nn.Module, head: nn.Module) -> None:
    """Refuses now what a trace can already see. `Logits` refuses the rest in the first call."""
    signature = Signature((), (("input_ids", PLAIN_VALUE), ("labels", PLAIN_VALUE)), torch.float32, 0, None)
    traces, _ = trace_forward(model, signature, Settings(lambda _: False, inlines=False), FusedLoss)
    for trace in traces[:1]:  # the branches that an ordinary call is not known to take are no reason
        logits: set[Node] = set()
        for step in trace.steps:
            reads = any(
                isinstance(argument, Node) and argument in logits for argument in step.args
            )  # not as part of a tuple
            if step.callee is head or (reads and step.op in SCALINGS | RESHAPINGS):
                logits.add(step)
            elif reads and step.op not in (CALL, "size", "dim", "cross_entropy"):
                refuse(f"applies {step.op} to the logits")


def language_model_in(model: nn.Module) -> Any:
    """The first model of transformers that has a head and takes `labels`, or None."""
    models: list[Any] = [module for _, module in named_modules(model) if is_pretrained(module)]
    with_labels = [
        pretrained for pretrained in models if _place_of_labels(original_class(pretrained).forward) is not None
    ]
    return next((pretrained for pretrained in with_labels if pretrained.get_output_embeddings() is not None), None)


def _checked_heads(model: nn.Module, found: Any) -> dict[nn.Module, type[Head]]:
    if found is None:
        raise ConversionError(
            f"fuse_loss=True needs a Hugging Face language model that has a head and takes `labels`, which this "
            f"{type(model).__name__} is not. Call fp8autocast.linear_cross_entropy on its hidden states instead."
        )
    heads = _heads_in(found.get_output_embeddings())
    # always_fp8's wrapper calls whatever forward the class has, unless it has an inner one.
    if hides_forward(found) and getattr(found.forward, "inner", found) is not None:
        raise ConversionError("fuse_loss=True must come before whatever replaced this model's forward; convert first.")
    _check_what_follows(found, found.get_output_embeddings())
    return heads


def plan_fused_loss(model: nn.Module, setting: bool | None) -> Callable[[], None]:
    """Checks the model, and returns what changes it. Only True raises, and None does not take back an earlier True."""
    found = language_model_in(model)
    if isinstance(found, FusedLoss):
        changes = {} if setting is None and found._fp8_fuse_loss else {"_fp8_fuse_loss": setting}
        return lambda: vars(found).update(changes)
    try:
        heads = {} if setting is False else _checked_heads(model, found)
    except ConversionError as error:
        if setting:
            raise
        heads, reason = {}, str(error).partition(". ")[0].replace("fuse_loss=True", "it")
    else:
        reason = "fuse_loss=False"

    def apply() -> None:
        if not heads:
            if found is not None:
                vars(found)["_fp8_why_unfused"] = reason
            return
        vars(found).update(_fp8_labels_at=_place_of_labels(original_class(found).forward), _fp8_fuse_loss=setting)
        mix_in(found, FusedLoss)
        for module, mixin in heads.items():
            mix_in(module, mixin)

    return apply
