"""The ways to run a case: bf16, ours, the peers, and the GEMMs alone."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..autocast import fp8_autocast
from ..conversion.convert import convert
from ..recipe import as_recipe
from ..torch_private.checkpoints import in_checkpoint
from ..torch_private.dynamo import room_to_compile
from . import peers
from .options import CAST_MODES, FORWARD, ProfileError
from .steps import Block, Case, CastStep, FloorStep, GraphedStep, ModelStep, Step
from .workloads import LlamaStack

BF16, OURS, TORCHAO, TE_SWAP, TE_FUSED, FLOOR = "bf16", "ours", "torchao", "te_swap", "te_fused", "floor"
_PACKAGES = {TORCHAO: "torchao", TE_SWAP: "transformer_engine", TE_FUSED: "transformer_engine"}
WARM_UP_STEPS = 3


def _outermost_lists(module: nn.Module) -> list[nn.ModuleList]:
    if isinstance(module, nn.ModuleList):
        return [module] if len(module) else []
    return [found for child in module.children() for found in _outermost_lists(child)]


def _compiled(model: nn.Module) -> nn.Module:
    if not isinstance(model, LlamaStack):
        return torch.compile(model, dynamic=False)  # type: ignore[return-value]
    for layer in model.llama.layers:
        layer.compile(dynamic=False)
    return model


def _checkpointed(model: nn.Module, compile: bool) -> nn.Module:
    """Each block of a stack, or else the whole model. A block is compiled inside its checkpoint."""

    def wrapped(block: nn.Module) -> nn.Module:
        return in_checkpoint(_compiled(block) if compile else block)

    stacks = _outermost_lists(model)
    for stack in stacks:
        for index, block in enumerate(stack):
            stack[index] = wrapped(block)
    return model if stacks else wrapped(model)


@dataclass(frozen=True)
class Contender:
    library: str
    recipe: Any = None  # as that library names it
    compile: bool = False
    graph: bool = False
    convert_options: Mapping[str, Any] = field(default_factory=dict)

    def obstacle(self, device: torch.device) -> str | None:
        """Why it cannot run here at all."""
        package = _PACKAGES.get(self.library)
        if package is not None and importlib.util.find_spec(package) is None:
            return f"{package} is not installed"
        if device.type != "cuda" and (self.graph or package == "transformer_engine"):
            return "needs a GPU"
        return None

    def _model(self, case: Case) -> tuple[nn.Module, Block]:
        if self.library == TE_FUSED:
            if case.workload is None:
                raise ProfileError("Only the named workloads have a twin in Transformer Engine's fused layers.")
            return peers.rebuilt_in_te(case.workload), peers.te_block(self.recipe)
        model = case.copy_model()
        if isinstance(model, LlamaStack):
            model.for_capture = self.graph
        if self.library == OURS:
            options = {**case.convert_options, **self.convert_options}
            return convert(model, **options), functools.partial(fp8_autocast, as_recipe(self.recipe))
        if self.library == TORCHAO:
            return peers.with_torchao(model, case.layers, self.recipe), contextlib.nullcontext
        if self.library == TE_SWAP:
            return peers.with_te_linears(model, case.layers), peers.te_block(self.recipe)
        return model, contextlib.nullcontext

    def _step(self, case: Case) -> Step:
        if case.mode in CAST_MODES:
            return CastStep(case, as_recipe(self.recipe) if self.library == OURS else None)
        if self.library == FLOOR:
            return FloorStep(case)
        step = ModelStep(case, *self._model(case))
        if case.mode == FORWARD:  # without gradients nothing is recorded, and scales would stay unset
            step.forward()
        if case.checkpoint:
            step.model = _checkpointed(step.model, self.compile)
        elif self.compile:
            step.model = _compiled(step.model)
        return step

    def warmed_up(self, case: Case) -> Step:
        """Compiled and past its first steps, but not yet captured."""
        with room_to_compile() if self.compile else contextlib.nullcontext():
            step = self._step(case)
            for _ in range(WARM_UP_STEPS):
                step()
        return step

    def finished(self, step: Step, device: torch.device) -> Step:
        return GraphedStep(step, device) if self.graph else step
