"""A call of attention's function for RoPE, with any norms of queries and keys before it, as one kernel.

Each call is checked against a proof of the function; see rotary_form.py.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..formats import HIGH_PRECISION
from ..functional.rotary import Rotation, rotate
from ..kernels.norm import NormKind
from ..nn.class_swap import original_class
from .rotary_form import Arguments, RotaryForm, prove_rotary
from .tracing.guards import Guards, is_constant
from .tracing.objects import selected_function

# Before any real call: a head's width and its tables', when all of it rotates and when half does.
_LIKELY = [Arguments(torch.float32, 32, torch.float32, width, 3) for width in (32, 16)]
_proofs: weakref.WeakKeyDictionary[Any, dict[Arguments, tuple[RotaryForm | str, Guards]]]
_proofs = weakref.WeakKeyDictionary()


class HeadNorm(NamedTuple):
    weight: Tensor
    kind: NormKind


def _form_of(function: Any, given: Arguments) -> RotaryForm | str:
    known = _proofs.setdefault(function, {})
    if given not in known or not known[given][1].hold(function):
        known[given] = prove_rotary(function, given)
    return known[given][0]


def rotary_functions(module: nn.Module) -> dict[str, Any]:
    """The globals of its forward whose names suggest RoPE."""
    forward = inspect.unwrap(original_class(module).forward)
    names = forward.__code__.co_names if type(forward) is FunctionType else ()
    likely = [name for name in names if "rot" in name.lower() or "rope" in name.lower()]
    return {name: found for name in likely if selected_function(found := forward.__globals__.get(name), module)}


def why_not_rotary(callee: Any, attention: nn.Module) -> str | None:
    forms = [_form_of(selected_function(callee, attention), given) for given in _LIKELY]
    return f"RoPE: {forms[0]}" if all(isinstance(form, str) for form in forms) else None


def fused_rotary(
    callee: Any,
    attention: nn.Module,
    norms: Sequence[Any],
    q: Any,
    k: Any,
    cos: Any,
    sin: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor] | None:
    """The function's result, or None if the kernel cannot give it."""
    if not (type(q) is type(k) is type(cos) is type(sin) is Tensor and q.dim() == k.dim() == 4 and cos.dim()):
        return None
    alike = (q.dtype, q.shape[3], cos.dtype, cos.shape) == (k.dtype, k.shape[3], sin.dtype, sin.shape)
    usable = q.dtype in HIGH_PRECISION and q.device == k.device == cos.device == sin.device and not q.is_meta
    if not (alike and usable and is_constant((*args, *kwargs.values()))) or cos.requires_grad or sin.requires_grad:
        return None
    given = Arguments(q.dtype, q.shape[3], cos.dtype, cos.shape[-1], cos.dim(), args, tuple(kwargs.items()))
    function = selected_function(callee, attention)
    if function is None or isinstance(form := _form_of(function, given), str):
        return None
    for dim in (*form.unsqueezed, *[0] * (4 - cos.dim() - len(form.unsqueezed))):
        cos, sin = cos.unsqueeze(dim), sin.unsqueeze(dim)
    if cos.dim() > 4 or not all(
        [n == 1 or n == a == b for n, a, b in zip(cos.shape[:3], q.shape, k.shape, strict=False)]
    ):
        return None
    if cos.dtype != form.arithmetic:
        cos, sin = cos.to(form.arithmetic), sin.to(form.arithmetic)
    if not norms:
        return rotate(q, k, (), Rotation(cos, sin, form.rotary_dim, form.result))
    (q_weight, q_kind), (k_weight, k_kind) = norms
    rotation = Rotation(cos, sin, form.rotary_dim, form.result, (q_kind.eps, k_kind.eps), q_kind.one_plus)
    return rotate(q, k, (q_weight, k_weight), rotation)
