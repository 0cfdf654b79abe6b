"""Whose code runs. A forward that is no longer its library's own may do anything, and so has to run."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from ..torch_private.dynamo import run_while_tracing

_STOCK = {
    "torch.nn.modules.linear.Linear.forward",
    "torch.nn.modules.linear.Identity.forward",
    "torch.nn.modules.dropout.Dropout.forward",
    "transformers.pytorch_utils.Conv1D.forward",
    "peft.tuners.lora.layer.Linear.forward",
    "peft.tuners.lora.layer.ParamWrapper.forward",
    "peft.tuners.trainable_tokens.layer.TrainableTokensLayer.forward",
}


@run_while_tracing
def written_at(function: Any) -> str:
    """The module in which its code stands, whatever `functools.wraps` says, and its name."""
    return f"{getattr(function, '__globals__', {}).get('__name__')}.{getattr(function, '__qualname__', '')}"


@functools.lru_cache(64)
def _is_stock(forward: Any) -> bool:
    return written_at(forward) in _STOCK


@run_while_tracing
def is_stock(*forwards: Any) -> bool:
    """Of linear layers or of the parts of an adapter."""
    return all(map(_is_stock, forwards))


def is_ours(function: Any) -> bool:
    return written_at(function).startswith("fp8autocast.")


def takes_norm(kind: Any) -> bool:
    """Whether the class's forward only leads to its `_fp8_forward`, which can be told the norm that made its input."""
    if not is_ours(kind.forward):
        return False
    owner = next(base for base in kind.__mro__ if "forward" in vars(base) and "_fp8_bases" not in vars(base))
    return "_fp8_forward" in vars(owner)


def calling_trainer() -> Any:
    """The innermost Trainer on the call stack, or None. Neither a callback nor a model is given its trainer."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if any(kind.__module__ == "transformers.trainer" for kind in type(owner).__mro__):
                return owner
        frame = frame.f_back
    return None
