"""The functional collectives' all-gather and wait."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..formats import encode, inverse_for, scale_for
from .float8 import Float8Tensor, dense, encoding_of
from .table import implements
from .views import has_scales_along, on_bytes
from .writes import amax_of

functional = torch.ops._c10d_functional


def largest_of_all(amax: Tensor, group: Any) -> Tensor:
    """The maximum over the ranks. A NaN travels as infinity, since gloo's MAX can drop it."""
    sent = torch.where(amax.isnan(), torch.inf, amax)
    return functional.wait_tensor(functional.all_reduce(sent, "max", group))


def _all_gather(op: Any, x: Float8Tensor, size: int, group: Any) -> Tensor:
    data, scale_inv = x.fp8_data, x.scale_inv
    if has_scales_along(x, 0):
        scale_inv = op(scale_inv.contiguous(), size, group)
    elif x._agreed_in != getattr(group, "group_name", group):
        # The result has one scale where each rank has its own.
        values, encoding = dense(x, torch.float32), encoding_of(data.dtype)
        amax = largest_of_all(amax_of(values, x.axis), group)
        scale = scale_for(amax, encoding.max)
        data, scale_inv = encode(values, scale, encoding), inverse_for(amax, scale)
    # The bytes are awaited as bytes: a compiler sees a change of type as a use of the result.
    gathered = on_bytes(lambda part: functional.wait_tensor(op(part, size, group)), data.contiguous())
    return x._with(
        gathered, functional.wait_tensor(scale_inv) if has_scales_along(x, 0) else scale_inv, _read_only=False
    )


def _wait(op: Any, x: Float8Tensor) -> Tensor:
    """The all-gather has waited already."""
    return x._with(x.fp8_data, x.scale_inv)


if torch.distributed.is_available():
    implements(functional.all_gather_into_tensor.default)(_all_gather)
    # The second is defined only once torch's module of collectives is imported.
    implements(functional.wait_tensor.default, "_c10d_functional._wrap_tensor_autograd.default")(_wait)
