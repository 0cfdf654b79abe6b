"""The ops that Float8Tensor implements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import FP8Error, StateError

Handler = TypeVar("Handler", bound=Callable[..., Any])

# By op, or by its name if torch defines it late. Each handler takes the op, and then the op's own arguments.
HANDLERS: dict[Any, Callable[..., Any]] = {}


class UnsupportedOpError(FP8Error, RuntimeError):
    """Float8Tensor has no such op, or it has no meaning for this tensor's scales."""


def implements(*ops: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        for op in ops:
            if op in HANDLERS:
                raise StateError(f"Float8Tensor already implements {op}, in {HANDLERS[op].__name__}; remove one.")
        HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


def unsupported(op: Any, reason: str, remedy: str = "call .dequantize() first") -> UnsupportedOpError:
    return UnsupportedOpError(f"Float8Tensor cannot run {op}: {reason}; {remedy}.")
