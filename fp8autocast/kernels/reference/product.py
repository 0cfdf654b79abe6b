"""The FP8 product, and a layer's two passes."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from ...errors import FP8Warning, InputError
from ...formats import E4M3, E5M2
from .. import extension
from .. import layout as L
from .line_cast import inverse_scales, mx_in_bfloat16
from .tensor_cast import Five, cast_and_record, cast_tensor, record


def _require_what_cublas_does(a: Tensor, b: Tensor) -> None:
    if a.shape[1] != b.shape[1] or a.shape[1] % 16 or b.shape[0] % 16:
        raise InputError(f"A product takes [m, k] and [n, k], n and k padded to 16; got {a.shape} and {b.shape}.")
    if a.dtype == b.dtype == E5M2.dtype:
        raise InputError("FP8 hardware cannot multiply E5M2 by E5M2; make one operand E4M3.")


@functools.cache
def _say_emulated(device: torch.device, granularity: int) -> None:
    kind = "MXFP8" if granularity == L.MX else "block-scaled"
    message = f"fp8autocast: the {kind} product is emulated on {torch.cuda.get_device_name(device)}, "
    warnings.warn(message + "with the right numbers but slower than bf16.", FP8Warning, stacklevel=2)


def _finished(out: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (out if bias is None else out + bias.float()).to(dtype)


def product(
    a: Tensor,
    a_scale: Tensor,
    a_granularity: int,
    b: Tensor,
    b_scale: Tensor,
    b_granularity: int,
    bias: Tensor | None,
    dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    _require_what_cublas_does(a, b)
    on_fp8_gpu = extension.backend(a.device).name != extension.REFERENCE and a.numel() and b.numel()
    if on_fp8_gpu and a_granularity == b_granularity == L.MX:
        _say_emulated(a.device, a_granularity)
        out = torch.mm(mx_in_bfloat16(a, a_scale), mx_in_bfloat16(b, b_scale).t(), torch.float32)
        return _finished(out, bias, dtype)
    a_inverse = inverse_scales(a_scale, a_granularity, *a.shape)
    b_inverse = inverse_scales(b_scale, b_granularity, *b.shape)
    if on_fp8_gpu:
        if a_granularity == L.TENSOR or (a_granularity == L.ROW and dtype == torch.bfloat16):
            a, b, b_inverse = a.contiguous(), b.contiguous().t(), b_inverse.t()
            return torch._scaled_mm(a, b, a_inverse, b_inverse, bias, out_dtype=dtype, use_fast_accum=fast_accum)
        _say_emulated(a.device, a_granularity)
    out = (a.float() * a_inverse) @ (b.float() * b_inverse).t()
    return _finished(out, bias, dtype)


def linear_forward(
    inputs: list[Tensor],
    producer: int,
    variant: int,
    weights: list[Tensor],
    biases: list[Tensor],
    separate: bool,
    table: Tensor,
    layers: Tensor,
    guard: bool,
    target: float,
    keep_input: bool,
    keep_weight: bool,
    dtype: torch.dtype,
    fast_accum: bool,
) -> tuple[Tensor, ...]:
    delayed = E4M3.code, L.GUARDED if guard else L.UNGUARDED, target, table, layers
    x8, x_t, x_info, *_ = cast_tensor(
        inputs, producer, variant, L.WANT_ROW | L.WANT_COL * keep_input, *delayed, L.INPUT
    )
    w8, w_t, w_info, *_ = cast_tensor(weights, L.ROWS, 0, L.WANT_ROW | L.WANT_COL * keep_weight, *delayed, L.WEIGHT)
    results = [L.nothing(x8) for _ in range(L.MAX_OUTPUTS)]
    for at, part in enumerate(w8.split([weight.shape[0] for weight in weights]) if separate else [w8]):
        bias = biases[at] if biases else None
        results[at] = product(x8, x_info, L.TENSOR, part, w_info, L.TENSOR, bias, dtype, fast_accum)
    return x_t, x_info, w_t, w_info, *results


def linear_forward_and_record(*args: Any) -> tuple[Tensor, ...]:
    results, (table, layers) = linear_forward(*args), args[6:8]
    record(table, [layers, layers], [L.INPUT, L.WEIGHT], [results[1], results[3]])
    return results


def linear_backward(
    inputs: list[Tensor],
    producer: int,
    variant: int,
    wants: int,
    x_t: Tensor | None,
    x_info: Tensor,
    weight_t: Tensor | None,
    weight_info: Tensor,
    table: Tensor,
    layers: Tensor,
    guard: bool,
    target: float,
    recording: bool,
    encoding: int,
    input_dtype: torch.dtype,
    weight_dtype: torch.dtype,
    fast_input: bool,
    fast_weight: bool,
) -> Five:
    cast, policy = cast_and_record if recording else cast_tensor, L.GUARDED if guard else L.UNGUARDED
    needed = wants | L.WANT_ROW * (weight_t is not None) | L.WANT_COL * (x_t is not None)
    dy8, dy_t, info, sums, hidden = cast(
        inputs, producer, variant, needed, encoding, policy, target, table, layers, L.GRAD_OUTPUT
    )
    dx, dw = L.nothing(info), L.nothing(info)
    if weight_t is not None:
        dx = product(dy8, info, L.TENSOR, weight_t, weight_info, L.TENSOR, None, input_dtype, fast_input)
    if x_t is not None:
        dw = product(dy_t, info, L.TENSOR, x_t, x_info, L.TENSOR, None, weight_dtype, fast_weight)
    if wants & L.WANT_SUMS:
        sums = sums.to(inputs[int(producer == L.ACTIVATION_GRAD)].dtype)
    return dx, dw, sums, dy_t if wants & L.WANT_COL else hidden, info
