"""Lets the CPU take the path of the C++ twin, whose ops are served here by the Python passes that they mirror."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch

from fp8autocast.functional import experts, linear
from fp8autocast.functional.grouped import GroupedCall
from fp8autocast.functional.plan import GradsNeeded
from fp8autocast.functional.saved import Saved, ready, save_for_backward
from fp8autocast.kernels.cast import ScaleAccess
from fp8autocast.kernels.enums import Granularity, Policy, ProducerKind
from fp8autocast.kernels.linear import MAX_OUTPUTS, BackwardCall, ExpertsBackwardCall, ForwardCall, both_layers
from fp8autocast.kernels.producers import Activation, Producer
from fp8autocast.kernels.quantized import CastOutputs, Quantized
from fp8autocast.quantizers.base import FastAccum, symmetric
from fp8autocast.quantizers.delayed import DelayedQuantizer
from fp8autocast.torch_private import reshaped


def quantizer(call, encoding):
    return DelayedQuantizer(
        encoding, int((448, 57344)[encoding] / call.target).bit_length() - 1, call.policy == Policy.GUARDED
    )


def forward(*args):
    call = ForwardCall(*args)
    scales, cast = ScaleAccess(call.table, call.amax_out, call.rows), quantizer(call, 0)
    x8 = cast.quantize(Producer(*args[:3]), CastOutputs(data_t=call.want_x_t), scales, 0).matrix
    weight8 = Quantized(call.weights[0], call.weight_stats, Granularity.TENSOR)
    if call.weight_stats is None:
        weight8 = cast.quantize(Producer(call.weights), CastOutputs(data_t=call.want_weight_t), scales, 1).matrix
    pairs = zip(weight8.data.split(call.widths), call.biases or [None] * len(call.widths), strict=True)
    ys = [linear.gemm(x8, weight8._replace(data=part), call.dtype, call.fast_accum, bias) for part, bias in pairs]
    ys = [reshaped(y, (*call.inputs[0].shape[:-1], y.shape[1])) for y in ys]
    x_t, weight_t = x8.data_t if call.want_x_t else None, weight8.data_t if call.want_weight_t else None
    return x_t, x8.scale, weight_t, weight8.scale_t, *ys, *[None] * (MAX_OUTPUTS - len(ys))


def backward_setting(call, input_dtype, weight_dtype, rows):
    operand, fast_accum = DelayedQuantizer(), FastAccum(False, call.fast_dgrad, call.fast_wgrad)
    quantizers = symmetric(operand, operand, quantizer(call, call.encoding), fast_accum)
    plan = SimpleNamespace(quantizers=quantizers, input_dtype=input_dtype, weight_dtype=weight_dtype)
    plan.native, plan.adapters = False, ()
    return plan, ScaleAccess(call.table, call.table if call.record else None, rows)


def backward(dys, *args):
    call = BackwardCall(*args)
    setting = backward_setting(call, call.input_dtype, call.weight_dtype, call.rows)
    dx, dw, db = linear.linear_backward(dys, Saved(*args[:3]), Saved(*args[3:6]), call.want_bias, call.total, *setting)
    return dx, dw, db.to(dys[0].dtype) if call.want_bias else None


def feed_forward_backward(*args):
    last, call = both_layers(args)
    dy, pre, pre_stats, activation, hidden_stats, *down_t, want_bias, total, rows, dtype, leaves_dw = last
    want_down = hidden_stats is not None
    down, down_scales = backward_setting(call, dy.dtype, dtype, rows)
    up, scales = backward_setting(call, call.input_dtype, call.weight_dtype, call.rows)
    cast = up.quantizers.grad.quantize
    dy8, d_down_bias, _ = cast(Producer([dy]), CastOutputs(True, want_down, want_bias), down_scales)
    inputs = [
        one
        for one in (pre, linear.input_grad(dy8, Saved(*down_t), down, dy), pre_stats, hidden_stats)
        if one is not None
    ]
    outputs = CastOutputs(bool(call.weight), bool(call.x), call.want_bias, want_down)
    d_pre, db, hidden_t = cast(Producer(inputs, ProducerKind.ACTIVATION_GRAD, activation), outputs, scales)
    dw = linear.weight_grad(d_pre.t(), Saved(*call[:3]), up, call.total) if call.x and not leaves_dw else None
    return (
        linear.input_grad(d_pre, Saved(*call[3:6]), up, dy) if call.weight else None,
        d_pre.data_t if leaves_dw else dw,
        db.to(dy.dtype) if call.want_bias else None,
        linear.weight_grad(dy8.t(), ready(hidden_t), down, total) if want_down else None,
        d_down_bias.to(dy.dtype) if want_bias else None,
        d_pre.scale if leaves_dw else None,
    )


def experts_backward(*args):
    call, projections = ExpertsBackwardCall(*args), []
    dy, pre, pre_stats, variant, scale, weights, x, up, up_kind, down, down_kind, places, *_ = call
    for rows in (call.up_rows, call.down_rows):
        plan, scales = backward_setting(call, call.input_dtype, call.weight_dtype, rows)
        plan.grads, plan.out_dtype = GradsNeeded(True, True, False), dy.dtype
        projections.append(GroupedCall(plan, None, None, scales, False))
    ctx = SimpleNamespace(call=(*projections, Activation.of(variant), False))
    ctx.save_for_backward = lambda *kept: vars(ctx).update(saved_tensors=kept)
    kept = map(Saved, (places, (pre, pre_stats, scale, weights), x))
    save_for_backward(ctx, *kept, Saved(up, up_kind), Saved(down, down_kind))
    with torch.no_grad():
        return experts._Experts.backward(ctx, dy)[2:]


@contextlib.contextmanager
def twin_on_the_cpu():
    with torch.library._scoped_library("fp8autocast", "IMPL") as library:
        library.impl("linear_forward", forward, "CPU")
        library.impl("linear_backward", backward, "CPU")
        library.impl("feed_forward_backward", feed_forward_backward, "CPU")
        library.impl("experts_backward", experts_backward, "CPU")
        with has_extension(True):
            yield


def has_extension(answer):
    return mock.patch("fp8autocast.nn.linear.extension", SimpleNamespace(serves=lambda device: answer))
