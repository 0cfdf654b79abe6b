"""FP8 checkpoints, as transformers, vLLM and SGLang read them."""

from .exporting import export, export_tensors
from .loading import load

__all__ = ["export", "export_tensors", "load"]
