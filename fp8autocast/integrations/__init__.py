"""FP8 inside other people's trainers. Each submodule imports its own trainer; this one imports none."""

from .always import always_fp8

__all__ = ["always_fp8"]
