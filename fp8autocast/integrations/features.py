"""The options that all integrations share, beside the recipe."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from ..conversion.unsharded import unsharded_shapes
from ..fusions.loss import plan_fused_loss
from ..runner.runner import IF_NEEDED
from ..runner.setup import check_options, configure


@dataclass(frozen=True)
class Features:
    """As `convert` takes them. None means wherever it is safe, and leaves on what `convert` was told to turn on."""

    fuse_loss: bool | None = None
    unpad: bool | None = None
    cuda_graphs: bool | None = None
    recompute: str = IF_NEEDED

    def __post_init__(self) -> None:
        check_options(**vars(self))

    def apply(self, model: nn.Module) -> None:
        with unsharded_shapes(model):
            plan_fused_loss(model, self.fuse_loss)()
        configure(model, unpad=self.unpad, cuda_graphs=self.cuda_graphs, recompute=self.recompute)
