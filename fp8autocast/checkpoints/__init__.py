"""FP8 checkpoints in the compressed-tensors layout."""

from .exporting import export
from .loading import load

__all__ = ["export", "load"]
