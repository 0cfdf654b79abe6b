"""Causal attention over a packed row, behind the name under which the model asks transformers for its attention.

The layout travels as the attention mask, which every layer passes on, also when it is recomputed.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..functional.autograd import refuse_double_backward
from ..functional.plan import autocast_dtype
from ..kernels.quantized import round_up
from ..nn.forwards import is_ours, written_at
from .decoding import MAX_FLASH_WIDTH, FixedCache

_CAUSAL_FROM_TOP_LEFT = 1


class Sequences(NamedTuple):
    """Without `ends`, each row of the batch is one whole sequence."""

    ends: Tensor | None = None  # int32: zero, and each sequence's end. The last repeats, to a count that seldom changes
    longest: Any = None  # an empty tensor, as long as any sequence. Graphs that differ only in shapes share a warm-up
    sees: Tensor | None = None  # [tokens, 1, 1]: false from the first blind token on. None if there is none


def as_mask(layout: Sequences | FixedCache, device: torch.device) -> Tensor:
    """transformers passes a 4-D mask on as it is. This one is empty, so code that uses it as a mask raises."""
    mask = torch.empty(1, 1, 0, 0, dtype=torch.bool, device=device)
    vars(mask.untyped_storage())["fp8_layout"] = layout  # which also a detached mask has
    return mask


class _EfficientAttention(torch.autograd.Function):
    """For float32 and very wide heads. torch's own derivative of this op forgets the window."""

    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, ends: Any, longest: int, dropout: float, options: Any) -> Any:
        ctx.longest, ctx.dropout, ctx.options = longest, dropout, options
        out, log_sums, seed, offset, *_ = torch.ops.aten._efficient_attention_forward(
            q, k, v, None, ends, ends, longest, longest, dropout, _CAUSAL_FROM_TOP_LEFT, True, **options
        )
        ctx.save_for_backward(q, k, v, out, ends, log_sums, seed, offset)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        q, k, v, out, ends, log_sums, seed, offset = ctx.saved_tensors
        layout = ends, ends, ctx.longest, ctx.longest, log_sums, ctx.dropout, seed, offset, _CAUSAL_FROM_TOP_LEFT
        grads = torch.ops.aten._efficient_attention_backward(grad, q, k, v, None, out, *layout, False, **ctx.options)
        return *grads[:3], None, None, None, None


def _on_gpu(q: Tensor, k: Tensor, v: Tensor, layout: Any, scale: float, window: int | None, dropout: float) -> Tensor:
    ends, longest = layout.ends, len(layout.longest)
    width, widest = v.shape[2], round_up(max(q.shape[2], v.shape[2]), 8)
    q, k, v = (heads if heads.shape[2] == widest else F.pad(heads, (0, widest - heads.shape[2])) for heads in (q, k, v))
    if q.itemsize == 2 and widest <= MAX_FLASH_WIDTH:
        sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
        out = torch.ops.aten._flash_attention_forward(
            q, k, v, ends, ends, longest, longest, dropout, True, False, scale=scale, **sides
        )[0]
    else:
        k, v = (heads.repeat_interleave(q.shape[1] // heads.shape[1], 1) for heads in (k, v))
        options = {"scale": scale, "window_size": window}
        out = _EfficientAttention.apply(q[None], k[None], v[None], ends, longest, dropout, options).squeeze(0)
    return out if width == widest else out[..., :width]


def _reference(
    q: Tensor, k: Tensor, v: Tensor, layout: Any, scale: float, window: int | None, dropout: float
) -> Tensor:
    outputs, sizes = [], [end - start for start, end in itertools.pairwise(layout.ends.tolist()) if end > start]
    for query, key, value in zip(*[heads.transpose(0, 1)[None].split(sizes, 2) for heads in (q, k, v)], strict=True):
        length, mask = query.shape[2], None
        if window is not None and window < length:
            mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - window)
        outputs.append(
            F.scaled_dot_product_attention(query, key, value, mask, dropout, mask is None, scale=scale, enable_gqa=True)
        )
    return torch.cat(outputs, 2).squeeze(0).transpose(0, 1)


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Sequences, scale: float, window: int | None = None, dropout: float = 0.0
) -> Tensor:
    """All are [tokens, heads, width]. A token sees those before it in its sequence, `window` at most with itself."""
    dtype = autocast_dtype(q) or q.dtype
    q, k, v = (heads.to(dtype) for heads in (q, k, v if layout.sees is None else v * layout.sees))
    return (_on_gpu if q.is_cuda else _reference)(q, k, v, layout, scale, window, dropout)


def _attend(
    stock: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    is_empty = isinstance(attention_mask, Tensor) and not attention_mask.numel()
    layout = getattr(attention_mask.untyped_storage(), "fp8_layout", None) if is_empty else None
    if layout is None or (isinstance(layout, Sequences) and layout.ends is None):
        return stock(module, query, key, value, attention_mask if layout is None else None, *args, **kwargs)
    scale, dropout = kwargs.get("scaling") or query.shape[3] ** -0.5, kwargs.get("dropout", 0.0)
    if isinstance(layout, FixedCache):
        return layout.attend(query, key, value, scale, dropout), None
    q, k, v = (heads.squeeze(0).transpose(0, 1) for heads in (query, key, value))
    return packed_attention(q, k, v, layout, scale, kwargs.get("sliding_window") or None, dropout)[None], None


def serve_attention(name: str) -> bool:
    """Wraps the attention that transformers has under this name, if that is its own. Other calls pass through."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as registry

    stock = registry.get(name)
    if is_ours(stock):
        return True
    if not written_at(stock).startswith(
        ("transformers.integrations.sdpa_attention.", "transformers.integrations.flash_attention.")
    ):
        return False

    @functools.wraps(stock)
    def attention(*args: Any, **kwargs: Any) -> Any:
        return _attend(stock, *args, **kwargs)

    registry[name] = attention
    return True
