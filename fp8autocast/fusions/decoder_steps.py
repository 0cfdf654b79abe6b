"""The steps that a transcribed decoder layer calls in place of its children.

Each step checks what no guard can know beforehand, such as its input's type, and otherwise calls the child after all.
The argument after a step's input is the norm that computed it, which a cast may then read in the input's place.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..formats import HIGH_PRECISION
from ..functional.norm import add_and_normalize, normalize, producer_of
from ..kernels.producers import Producer
from ..nn.forwards import takes_norm
from ..torch_private import has_hooks
from .base import ModuleCall, holders_of
from .fused import Fused, fusions_for
from .modulation import Tail, folded, with_tail
from .norm import NormParameters, kernel_takes, parameters_of_norm
from .rotary import HeadNorm, fused_rotary
from .shared_input import may_lose_none
from .tracing.graph import Path


@dataclass(frozen=True)
class Site:
    """A child's fusion, and the input that it was proved for."""

    fusion: Any
    match: Any
    dtype: torch.dtype
    width: int
    path: Path = ()
    rank: int | None = None

    def takes(self, x: Any, dtype: torch.dtype | None = None) -> bool:
        """With `dtype`, once x is cast to that."""
        is_dense = isinstance(x, Tensor) and not x.is_nested and (self.rank is None or x.dim() == self.rank)
        return is_dense and (dtype or x.dtype) is self.dtype and x.shape[-1:] == (self.width,)

    # The next two are for a norm. A FunctionNorm has them too.

    def call(self, module: Any, x: Any) -> Any:
        return module(x)

    def parameters(self, module: Any, x: Tensor, dtype: torch.dtype) -> NormParameters | None:
        usable = self.takes(x, dtype) and not (is_dynamo_compiling() and not self.fusion.can_run(module, self.match, x))
        return parameters_of_norm(module, self.match) if usable else None


def linear(layer: Any, x: Any, norm: Producer | None) -> Any:
    return layer._fp8_forward(x, norm)


def child(module: Any, x: Any, norm: Producer | None, /, *args: Any, **kwargs: Any) -> Any:
    """A fused module that makes its own choices."""
    return module._fp8_forward(x, norm, args, kwargs)


def fused(site: Site, module: nn.Module, x: Any, norm: Producer | None) -> Any:
    """Such as a feed-forward block."""
    if not (found := site.takes(x) and site.fusion.can_run(module, site.match, x)):
        return module(x)
    return site.fusion.forward(module, site.match, ModuleCall(x, norm, (x,), {}, module, found))


def stacked(site: Site, module: nn.Module, x: Any, norm: Producer | None) -> Sequence[Any]:
    """Such as q, k and v."""
    can_share = site.takes(x) and not (is_dynamo_compiling() and may_lose_none(site.match))
    if not (found := can_share and site.fusion.can_run(module, site.match, x)):
        return [holder(x) for holder in holders_of(module, site.match)]
    return site.fusion.outputs(site.match, found, x, norm)


def _adds_in_kernel(x: Any, addend: Any) -> bool:
    if is_dynamo_compiling() or not type(x) is type(addend) is Tensor:
        return False
    # Under autocast, 16-bit results are added to a float32 stream.
    fits = addend.dtype is x.dtype or (x.dtype is torch.float32 and addend.dtype in HIGH_PRECISION)
    return fits and not (x.is_nested or addend.is_nested) and addend.shape == x.shape and addend.device == x.device


def norm(
    site: Any, module: Any, terms: tuple[Any, ...], passes_on: bool = False, widens: bool = False, tail: Tail = ()
) -> tuple[Any, Producer | None, Any]:
    """The norm of a tensor, or of the sum of two; its producer; and that tensor or sum.

    With `passes_on`, the other readers take the tensor from here, so that backward adds their gradient in its kernel.
    With `widens`, the model casts it to float32 for the norm. `tail` is what the model then does to the result.
    """
    x, addend = terms[0], None
    if len(terms) == 2:
        if _adds_in_kernel(*terms):
            x, addend = terms
        elif _adds_in_kernel(*terms[::-1]):
            addend, x = terms
        else:
            x = terms[0] + terms[1]
    parameters = None
    if isinstance(x, Tensor):
        parameters = site.parameters(module, x, dtype := torch.float32 if widens else x.dtype)
        parameters = folded(parameters, x, dtype, tail) if parameters and tail else parameters
    if parameters is None or not kernel_takes(x, *parameters[:2]):
        x = x if addend is None else x + addend
        return with_tail(site.call(module, x.float() if widens else x), x, tail), None, x
    # Without gradients here, later readers that have them would get a detached tensor.
    if (passes_on and torch.is_grad_enabled() and not is_dynamo_compiling()) or addend is not None:
        y, stats, x = add_and_normalize(x, addend, *parameters)
    else:
        y, stats = normalize(x, *parameters)
    return y, producer_of(x, stats, *parameters), x


def normalized_by(module: Any, x: Any) -> tuple[Any, Producer | None]:
    """A call of any norm, and its producer if it is fused and nothing watches it. For code that is not transcribed."""
    is_fused = isinstance(module, Fused) and module._fp8.is_norm and takes_norm(type(module))
    chosen = is_fused and not has_hooks(module) and fusions_for(module, ModuleCall(x, None, (x,), {}, module))
    return norm(Site(*chosen[0][:2], x.dtype, x.shape[-1]), module, (x,))[:2] if chosen else (module(x), None)


class NormedHeads(NamedTuple):
    site: Site
    module: Any
    transpositions: tuple[tuple[int, int], ...]  # after the norm

    def transposed(self, x: Any) -> Any:
        for dims in self.transpositions:
            x = x.transpose(*dims)
        return x

    def for_kernel(self, x: Any) -> HeadNorm | None:
        weight, _, kind = parameters_of_norm(self.module, self.site.match)
        return HeadNorm(weight, kind) if self.site.takes(x) and x.dim() == 4 and kernel_takes(x, weight, None) else None


def rotary(function: Any, attention: nn.Module, norms: Any, q: Any, k: Any, /, *args: Any, **kwargs: Any) -> Any:
    """RoPE's function. With `norms`, the queries and keys have yet to pass through those."""
    in_kernels = not is_dynamo_compiling()  # Inductor fuses it with its neighbours
    if norms:
        q_norm, k_norm = NormedHeads(*norms[0]), NormedHeads(*norms[1])
        if in_kernels and all(in_kernel := (q_norm.for_kernel(q), k_norm.for_kernel(k))):
            heads = q_norm.transposed(q), k_norm.transposed(k)
            if (result := fused_rotary(function, attention, in_kernel, *heads, *args, **kwargs)) is not None:
                return result
        q, k = q_norm.transposed(q_norm.module(q)), k_norm.transposed(k_norm.module(k))
    rotated = in_kernels and fused_rotary(function, attention, (), q, k, *args, **kwargs)
    return rotated or function(q, k, *args, **kwargs)
