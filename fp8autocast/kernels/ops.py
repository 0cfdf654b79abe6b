"""The torch ops: schema, reference and fake of each. The CUDA library registers its kernels under these names.

Arguments take the constants of layout.py. An output that `wants` did not ask for is an empty tensor.
`after` is never read: it keeps a compiler from moving a backward op into forward, which would hold its result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from . import extension, fakes
from .reference import line_cast, producers, tensor_cast
from .reference import product as products
from .reference import update as updates

_library = torch.library.Library("fp8autocast", "DEF")


def _define(schema: str, reference: Callable[..., Any], fake: Callable[..., Any], native: bool = True) -> Any:
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    op = getattr(torch.ops.fp8autocast, name).default

    def run_reference(*args: Any) -> Any:
        device = (args[0][0] if isinstance(args[0], list) else args[0]).device
        # The first call on a GPU loads the library, whose kernel then takes precedence over this one.
        if native and extension.backend(device).name == extension.CUDA:
            return op(*args)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return reference(*args)

    _library.impl(name, run_reference, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(op, fake, lib=_library)
    return op


_SOURCE = "Tensor[] inputs, int producer, int variant, int wants, int encoding"
_CAST = "(Tensor row, Tensor col, Tensor info, Tensor sums, Tensor hidden)"
_PRODUCT = (
    "(Tensor a, Tensor a_scale, int a_granularity, Tensor b, Tensor b_scale, int b_granularity, Tensor? bias,"
    " ScalarType dtype, bool fast_accum) -> Tensor"
)
_FORWARD = (
    "(Tensor[] inputs, int producer, int variant, Tensor[] weights, Tensor[] biases, bool separate, {} table,"
    " Tensor layers, bool guard, float target, bool keep_input, bool keep_weight, ScalarType dtype, bool fast_accum)"
    " -> (Tensor x_t, Tensor x_info, Tensor weight_t, Tensor weight_info, Tensor y, Tensor y2, Tensor y3)"
)

cast_tensor = _define(
    f"cast_tensor({_SOURCE}, int policy, float target, Tensor? table, Tensor? layers, int role) -> {_CAST}",
    tensor_cast.cast_tensor,
    fakes.cast_tensor,
)
cast_and_record = _define(
    f"cast_and_record({_SOURCE}, int policy, float target, Tensor(a!) table, Tensor layers, int role) -> {_CAST}",
    tensor_cast.cast_and_record,
    fakes.cast_tensor,
)
# These two and linear_backward add to the table's amaxes and counters, which no graph reads, without declaring it.
# Declared, each compiled call bumps the table's version, and torch then refuses it in the backward pass of any block
# whose checkpoint recomputes a random op, attention included.
cast_gradient = _define(
    f"cast_gradient({_SOURCE}, int policy, float target, Tensor table, Tensor layers, int role) -> {_CAST}",
    tensor_cast.cast_and_record,
    fakes.cast_tensor,
)
# Returns a copy of `info`. Use that from there on, or a compiler drops the call.
record_gradient = _define(
    "record_gradient(Tensor table, Tensor layers, int role, Tensor info) -> Tensor",
    tensor_cast.record_gradient,
    fakes.record_gradient,
)
record = _define(
    "record(Tensor(a!) table, Tensor[] layers, int[] roles, Tensor[] infos) -> ()", tensor_cast.record, fakes.in_place
)
# One launch with the scale in `info`: no measuring and no guard.
cast_fixed = _define(
    f"cast_fixed({_SOURCE}, Tensor info, Tensor? after) -> (Tensor row, Tensor col)",
    tensor_cast.cast_fixed,
    fakes.cast_fixed,
)
# Casts into the given buffers, unless int32 `refresh` holds zero and `info` already has a scale.
keep_weight = _define(
    "keep_weight(Tensor[] weights, int policy, float target, Tensor? table, Tensor? layers, int role, Tensor refresh,"
    " Tensor(a!) row, Tensor(b!) col, Tensor(c!) info) -> ()",
    tensor_cast.keep_weight,
    fakes.in_place,
)
cast_lines = _define(
    f"cast_lines({_SOURCE}, int granularity, bool pow2, Tensor? after) -> (Tensor row, Tensor row_scale, Tensor col,"
    " Tensor col_scale, Tensor sums, Tensor hidden, Tensor hidden_scale)",
    line_cast.cast_lines,
    fakes.cast_lines,
)
transpose = _define("transpose(Tensor data, int cols, Tensor? after) -> Tensor", tensor_cast.transpose, fakes.transpose)

# a[m, k] @ b[n, k].T + bias. The portable one serves granularities that cuBLASLt lacks on the device.
product = _define(f"product{_PRODUCT}", products.product, fakes.product)
portable_product = _define(f"portable_product{_PRODUCT}", products.product, fakes.product, native=False)

# A whole pass under delayed scaling. With `separate`, each of up to three weights gets its own output.
linear_forward = _define(f"linear_forward{_FORWARD.format('Tensor')}", products.linear_forward, fakes.linear_forward)
linear_forward_and_record = _define(
    f"linear_forward_and_record{_FORWARD.format('Tensor(a!)')}",
    products.linear_forward_and_record,
    fakes.linear_forward,
)
# `wants` may ask for db, and for one of WANT_COL and WANT_HIDDEN as `extra`.
linear_backward = _define(
    "linear_backward(Tensor[] inputs, int producer, int variant, int wants, Tensor? x_t, Tensor x_info,"
    " Tensor? weight_t, Tensor weight_info, Tensor table, Tensor layers, bool guard, float target, bool record,"
    " int encoding, ScalarType input_dtype, ScalarType weight_dtype, bool fast_input, bool fast_weight)"
    " -> (Tensor dx, Tensor dw, Tensor db, Tensor extra, Tensor info)",
    products.linear_backward,
    fakes.linear_backward,
)

norm = _define(
    "norm(Tensor x, Tensor? weight, Tensor? bias, float eps, bool centered, bool one_plus, bool want_output)"
    " -> (Tensor y, Tensor stats)",
    producers.norm,
    fakes.norm,
)
norm_backward = _define(
    "norm_backward(Tensor dy, Tensor x, Tensor stats, Tensor? weight, bool centered, bool one_plus, bool want_weight,"
    " bool want_bias) -> (Tensor dx, Tensor dw, Tensor db)",
    producers.norm_backward,
    fakes.norm_backward,
)

update = _define(
    "update(Tensor(a!) forward_slots, Tensor(b!) forward_history, Tensor(c!) backward_slots,"
    " Tensor(d!) backward_history, Tensor? layers, float forward_target, float backward_target, bool most_recent,"
    " bool calibrating) -> ()",
    updates.update,
    fakes.in_place,
)

# What a selective checkpointing policy saves so as not to recompute products.
PRODUCT_OPS = frozenset({product, portable_product, linear_forward, linear_forward_and_record})
