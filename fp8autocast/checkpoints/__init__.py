"""FP8 checkpoints, as transformers, vLLM and SGLang read them."""

from .exporting import export
from .loading import load

__all__ = ["export", "load"]
