"""Sets `is_first_microbatch` for a trainer, by counting the blocks since the last optimizer step."""

from __future__ import annotations

from ..errors import RecipeError
from ..frames import gradients_on
from ..process import is_pinned, process
from ..scaling.weight_cache import watch_optimizers
from ..torch_private.dynamo import never_traced


class WeightCaching:
    """Off unless asked for, since nothing can tell that a weight was written to through `.data`."""

    def __init__(self, keep_weights: bool | None = None) -> None:
        if keep_weights is not None and not isinstance(keep_weights, bool):
            raise RecipeError(f"keep_weights={keep_weights!r} is not valid; pass True, False or None.")
        self.enabled, self.step = keep_weights, -1

    @never_traced
    def flag(self) -> bool | None:
        """Call once for each outermost block."""
        if not self.enabled or not gradients_on() or is_pinned():
            return None
        watch_optimizers()
        is_first, self.step = self.step != process.optimizer_steps, process.optimizer_steps
        return is_first
