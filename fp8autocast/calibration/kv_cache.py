"""The amaxes of what Hugging Face attention layers put into their cache: keys after RoPE, and values."""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..inference.plan import CalibrationError
from ..nn.layers import named_modules
from .padding import Padding

_KEYWORDS = ("cache", "past_key_values", "past_key_value")


def attention_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By the prefix of their tensors' names. The amaxes are kept in the output slots of k_proj and v_proj."""
    modules = named_modules(model)
    found = {
        f"{name}.".lstrip("."): module for name, module in modules if {"k_proj", "v_proj"} <= module._modules.keys()
    }
    if not found or not all(_keyword(attention) for attention in found.values()):
        raise CalibrationError(
            "kv_cache=True needs Hugging Face attention layers that have a k_proj and a v_proj and take a cache. "
            "This model's do not; drop the option."
        )
    return found


def _keyword(attention: nn.Module) -> str | None:
    parameters = inspect.signature(attention.forward).parameters
    return next((name for name in _KEYWORDS if name in parameters), None)


class _Recorder:
    """Stands in for the cache, and passes everything on to the real one if there is one."""

    def __init__(self, cache: Any, prefix: str, amaxes: dict[str, Tensor], padding: Padding) -> None:
        self._cache, self._prefix, self._amaxes, self._padding = cache, prefix, amaxes, padding

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        for name, tensor in ((self._prefix + "k_proj", keys), (self._prefix + "v_proj", values)):
            amax = self._padding.removed(name, tensor.transpose(1, 2)).abs().max().float()
            self._amaxes[name] = torch.maximum(self._amaxes.get(name, amax), amax)
        return (keys, values) if self._cache is None else self._cache.update(keys, values, *args, **kwargs)


def watch_caches(layers: dict[str, nn.Module], hooks: contextlib.ExitStack, padding: Padding) -> dict[str, Tensor]:
    """The returned dict fills as the model runs."""
    amaxes: dict[str, Tensor] = {}

    def intercept(prefix: str, keyword: Any, _: nn.Module, args: Any, kwargs: Any) -> Any:
        return args, kwargs | {keyword: _Recorder(kwargs.get(keyword), prefix, amaxes, padding)}

    for prefix, attention in layers.items():
        hook = functools.partial(intercept, prefix, _keyword(attention))
        hooks.enter_context(attention.register_forward_pre_hook(hook, with_kwargs=True))
    return amaxes
