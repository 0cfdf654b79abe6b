"""Tensor subclasses, for the boundaries: users, FSDP2 and DTensor."""

from . import casts, collectives, gemms, views, writes  # noqa: F401  (each adds its ops to the table)
from .float8 import Float8Tensor
from .table import UnsupportedOpError

__all__ = ["Float8Tensor", "UnsupportedOpError"]
