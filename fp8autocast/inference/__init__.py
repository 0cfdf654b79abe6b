"""Frozen FP8 layers, for inference."""

from .quantize import quantize_model_fp8

__all__ = ["quantize_model_fp8"]
