"""The name under which the docs show titan_model_converter.py."""

from .titan_model_converter import FP8ModelConverter, register, scaling_state

__all__ = ["FP8ModelConverter", "register", "scaling_state"]
