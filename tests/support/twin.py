"""Lets the CPU take the path of the C++ twin, whose ops are served here by the Python passes that they mirror."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch

from fp8autocast.functional import linear
from fp8autocast.functional.plan import GradsNeeded, PlanKey, make_plan
from fp8autocast.functional.saved import Saved
from fp8autocast.kernels.cast import ScaleAccess
from fp8autocast.kernels.enums import Granularity, Policy
from fp8autocast.kernels.library import nothing
from fp8autocast.kernels.linear import MAX_OUTPUTS, BackwardCall, ForwardCall
from fp8autocast.kernels.producers import Producer
from fp8autocast.kernels.quantized import CastOutputs, Quantized
from fp8autocast.quantizers.base import FastAccum, symmetric
from fp8autocast.quantizers.delayed import DelayedQuantizer
from fp8autocast.torch_private import reshaped


def quantizer(call, encoding):
    return DelayedQuantizer(
        encoding, int((448, 57344)[encoding] / call.target).bit_length() - 1, call.policy == Policy.GUARDED
    )


def forward(record, *args):
    call = ForwardCall(*args)
    scales, cast = ScaleAccess(call.table, call.table if record else None, call.rows), quantizer(call, 0)
    x8 = cast.quantize(Producer(*args[:3]), CastOutputs(data_t=call.want_x_t), scales, 0).matrix
    weight8 = Quantized(call.weights[0], call.weight_stats, Granularity.TENSOR, nothing(x8.data), nothing(x8.data))
    if call.weight_stats is None:
        weight8 = cast.quantize(Producer(call.weights), CastOutputs(data_t=call.want_weight_t), scales, 1).matrix
    pairs = zip(weight8.data.split(call.widths), call.biases or [None] * len(call.widths), strict=True)
    ys = [linear.gemm(x8, weight8._replace(data=part), call.dtype, call.fast_accum, bias) for part, bias in pairs]
    ys = [reshaped(y, (*call.inputs[0].shape[:-1], y.shape[1])) for y in ys]
    return (
        x8.data_t,
        x8.scale,
        weight8.data_t,
        weight8.scale_t,
        *ys,
        *[nothing(x8.data) for _ in range(MAX_OUTPUTS - len(ys))],
    )


def backward(*args):
    call = BackwardCall(*args)
    cast, dy = quantizer(call, call.encoding), call.dy[0]
    wanted = GradsNeeded(call.weight_t is not None, call.x_t is not None or call.want_dy_t, call.want_bias)
    quantizers = symmetric(cast, cast, cast, FastAccum(False, call.fast_dgrad, call.fast_wgrad))
    plan = make_plan(
        PlanKey(quantizers, wanted, call.input_dtype, call.weight_dtype, (), dy.dtype, 0, (), False, False, False)
    )
    pairs = (call.x_t, call.x_stats), (call.weight_t, call.weight_stats)
    saved = Saved(*[None if data is None else Quantized(data, stats, Granularity.TENSOR) for data, stats in pairs])
    grads = linear.linear_backward(
        call.dy, saved, wanted, plan, ScaleAccess(call.table, call.table if call.record else None, call.rows)
    )
    results = (
        grads.input,
        grads.weight,
        grads.bias.to(dy.dtype) if call.want_bias else None,
        grads.dy_t.data if call.want_dy_t else None,
    )
    return *[nothing(dy) if one is None else one for one in results], grads.dy_t.scale if grads.dy_t else dy.new_zeros(
        4
    ).float()


@contextlib.contextmanager
def twin_on_the_cpu():
    with torch.library._scoped_library("fp8autocast", "IMPL") as library:
        library.impl("linear_forward", lambda *args: forward(False, *args), "CPU")
        library.impl("linear_forward_and_record", lambda *args: forward(True, *args), "CPU")
        library.impl("linear_backward", backward, "CPU")
        with has_extension(True):
            yield


def has_extension(answer):
    return mock.patch("fp8autocast.nn.linear.extension", SimpleNamespace(serves=lambda device: answer))
