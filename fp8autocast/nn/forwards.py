"""Whether a class's forward is still its library's own. A patched one may do anything, and so has to run."""

from __future__ import annotations

from typing import Any

from ..torch_private.dynamo import run_while_tracing

_STOCK = {
    "torch.nn.modules.linear.Linear.forward",
    "torch.nn.modules.linear.Identity.forward",
    "torch.nn.modules.dropout.Dropout.forward",
    "transformers.pytorch_utils.Conv1D.forward",
    "peft.tuners.lora.layer.Linear.forward",
    "peft.tuners.trainable_tokens.layer.TrainableTokensLayer.forward",
}


@run_while_tracing
def written_at(function: Any) -> str:
    """The module in which its code stands, whatever `functools.wraps` says, and its name."""
    return f"{getattr(function, '__globals__', {}).get('__name__')}.{getattr(function, '__qualname__', '')}"


def is_stock(forward: Any) -> bool:
    """Of a linear layer or of a part of an adapter."""
    return written_at(forward) in _STOCK


def is_ours(function: Any) -> bool:
    return written_at(function).startswith("fp8autocast.")
