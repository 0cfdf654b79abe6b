"""transformers drops an attention mask that masks nothing, except while a CUDA graph is captured.

A replay would then run another attention kernel than the eager call, and one that takes several times as long.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..frames import local
from ..graphs.capturable import NotCapturable


def with_eager_masks(forward: Callable[..., Any], may_build_masks: bool, /, **given: Any) -> Any:
    """A capture drops the masks that need no look at the data. It refuses the others, unless it may build them."""
    if not local.on_capture_stream:
        return forward(**given)
    from transformers import masking_utils

    def is_tracing(tensor: Any = None) -> bool:
        if tensor is not None and not may_build_masks:
            raise NotCapturable(
                "transformers would capture a slower attention, with a mask; cuda_graphs=True allows it"
            )
        return tensor is not None

    stock, masking_utils.is_tracing = masking_utils.is_tracing, is_tracing
    try:
        return forward(**given)
    finally:
        masking_utils.is_tracing = stock
