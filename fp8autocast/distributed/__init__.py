"""Several ranks: saved scaling state, FP8 all-gather for FSDP2, and tensor-parallel styles."""

from .sync import sync_meta

__all__ = ["sync_meta"]
