"""What forward leaves for backward: the input and the weight, each to be multiplied transposed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..kernels.cast import ScaleAccess
from ..kernels.enums import READY, Role
from ..kernels.producers import Producer
from ..kernels.quantized import CastOutputs, Quantized, empty_data
from ..quantizers.base import LinearQuantizers, Quantizer
from ..torch_private.checkpoints import recomputation_hook, saved_tensors_are_dropped


class Saved(NamedTuple):
    """Forward's scale, and then either the FP8 transpose or, to hold less memory, a producer's inputs to cast again."""

    tensors: Sequence[Any]  # none if no gradient needs the operand
    kind: int = READY  # or the producer's
    variant: int = 0  # the transpose's granularity, or the producer's variant

    def transposed(self, quantizer: Quantizer, after: Tensor) -> Quantized:
        scale, *tensors = self.tensors
        if self.kind == READY:
            return Quantized(tensors[0], scale, self.variant)
        return quantizer.recast_transposed(Producer(tensors, self.kind, self.variant), scale, after)


NOT_SAVED = Saved(())


def ready(transpose: Quantized) -> Saved:
    return Saved((transpose.scale, transpose.data), READY, transpose.granularity)


def quantize_and_save(
    x: Producer, role: int, recipe: LinearQuantizers, scales: ScaleAccess | None, save: bool, recast: bool
) -> tuple[Quantized, Saved]:
    """The input or the weight for forward, and with `save` its transpose."""
    quantizer, quantizer_t = (recipe.input, recipe.input_t) if role == Role.INPUT else (recipe.weight, recipe.weight_t)
    in_one_cast = save and recipe.symmetric and not recast
    dropped = in_one_cast and quantizer.per_tensor and saved_tensors_are_dropped()
    x8 = quantizer.quantize(x, CastOutputs(data_t=in_one_cast and not dropped), scales, role).matrix
    if dropped:  # a checkpoint's first pass drops saved tensors, and keeps only their shapes
        return x8, Saved((x8.scale, empty_data(x8.data, True, *x.shape()[::-1], quantizer.encoding)))
    if not save:
        return x8, NOT_SAVED
    if not recipe.symmetric:
        return x8, ready(quantizer_t.quantize(x, CastOutputs(data=False, data_t=True)).matrix.t())
    if recast:
        return x8, Saved((x8.scale if quantizer.per_tensor else None, *x.tensors), x.kind, x.variant)
    return x8, ready(x8.t())


def save_for_backward(ctx: Any, *operands: Saved, early: bool = False) -> None:
    """Tensors go through autograd's own saving, or checkpointing and offloading would not see them.

    With `early`, which needs a call that autograd records, a checkpoint's recomputation gets them now. It stops here
    if they are the last that it needs.
    """
    tensors: list[Any] = []
    forms = []
    for own, kind, variant in operands:
        tensors += own
        forms.append((len(own), kind, variant))
    ctx.forms = forms
    if early and not is_dynamo_compiling() and (hand_over := recomputation_hook()) is not None:
        ctx.recomputed = [None if tensor is None else hand_over(tensor) for tensor in tensors]
    else:
        ctx.recomputed = None
        ctx.save_for_backward(*tensors)


def saved_operands(ctx: Any) -> list[Saved]:
    tensors, at, operands = ctx.saved_tensors if ctx.recomputed is None else ctx.recomputed, 0, []
    for count, kind, variant in ctx.forms:
        operands.append(Saved(tensors[at : at + count], kind, variant))
        at += count
    return operands
