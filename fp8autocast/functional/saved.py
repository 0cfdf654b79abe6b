"""What forward leaves for backward: the input and the weight, each to be multiplied transposed."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ..kernels.cast import ScaleAccess
from ..kernels.producers import Producer
from ..kernels.quantized import CastOutputs, Quantized
from ..quantizers.base import Quantizer

_ONE_WAY, _BOTH_WAYS, _TRANSPOSED = CastOutputs(), CastOutputs(data_t=True), CastOutputs(data=False, data_t=True)


class Recast(NamedTuple):
    """An operand that backward casts again, which takes less memory than holding its FP8 transpose."""

    producer: Producer
    stats: Tensor | None  # forward's scale, where that is one number


class Saved(NamedTuple):
    """None where no gradient needs it."""

    input_t: Quantized | Recast | None
    weight_t: Quantized | Recast | None


def quantize_and_save(
    x: Producer,
    quantizer: Quantizer,
    quantizer_t: Quantizer | None,
    scales: ScaleAccess | None,
    role: int,
    save: bool,
    recast: bool,
) -> tuple[Quantized, Quantized | Recast | None]:
    """An operand for forward, and with `save` its transpose. `quantizer_t` is the transpose's own quantiser, if any."""
    in_one_cast = save and quantizer_t is None and not recast
    x8 = quantizer.quantize(x, _BOTH_WAYS if in_one_cast else _ONE_WAY, scales, role).matrix
    if not save:
        return x8, None
    if quantizer_t is not None:
        return x8, quantizer_t.quantize(x, _TRANSPOSED).matrix.t()
    return x8, Recast(x, x8.scale if quantizer.per_tensor else None) if recast else x8.t()


def restored(operand: Quantized | Recast | None, quantizer: Quantizer, after: Tensor) -> Quantized:
    if operand is None:
        raise RuntimeError("Forward did not save this operand.")
    if isinstance(operand, Recast):
        return quantizer.recast_transposed(operand.producer, operand.stats, after)
    return operand


def save_for_backward(ctx: Any, *operands: Quantized | Recast | None) -> None:
    """Tensors must go through autograd's own saving, or checkpointing and offloading would not see them."""
    tensors: list[Tensor | None] = []
    forms: list[Any] = []
    for operand in operands:
        if isinstance(operand, Recast):
            tensors += [operand.stats, *operand.producer.tensors]
            forms.append((len(operand.producer.tensors), operand.producer.kind, operand.producer.variant))
        else:
            tensors += [] if operand is None else [operand.data, operand.scale]
            forms.append(None if operand is None else operand.granularity)
    ctx.forms = forms
    ctx.save_for_backward(*tensors)


def saved_operands(ctx: Any) -> list[Quantized | Recast | None]:
    tensors, at = ctx.saved_tensors, 0
    operands: list[Quantized | Recast | None] = []
    for form in ctx.forms:
        if isinstance(form, tuple):
            count, kind, variant = form
            operands.append(Recast(Producer(list(tensors[at + 1 : at + 1 + count]), kind, variant), tensors[at]))
            at += 1 + count
        else:
            operands.append(None if form is None else Quantized(tensors[at], tensors[at + 1], form))
            at += 0 if form is None else 2
    return operands
