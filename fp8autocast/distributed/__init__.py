"""Several ranks: saved scaling state, FP8 all-gather for FSDP2, and tensor-parallel styles."""

from typing import TYPE_CHECKING, Any

from .checkpoint import ScalingState
from .fsdp import enable_fp8_all_gather, precompute_fp8_scales_for_fsdp
from .sync import sync_meta

if TYPE_CHECKING:
    from .styles import Float8ColwiseParallel, Float8RowwiseParallel, PrepareFloat8ModuleInput

__all__ = [
    "Float8ColwiseParallel",
    "Float8RowwiseParallel",
    "PrepareFloat8ModuleInput",
    "ScalingState",
    "enable_fp8_all_gather",
    "precompute_fp8_scales_for_fsdp",
    "sync_meta",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import styles  # imports DTensor, which takes a second

    return getattr(styles, name)
