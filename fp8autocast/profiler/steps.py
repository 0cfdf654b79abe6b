"""What is timed: one step of a model, of its GEMMs alone, or of one cast."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ..conversion.selection import select_layers
from ..formats import E4M3
from ..inference.choice import matrices_of
from ..kernels.cast import ScaleAccess
from ..kernels.enums import BACKWARD_SLOTS, FORWARD_SLOTS, Role
from ..kernels.gemm import accumulates_fast
from ..kernels.producers import Producer
from ..kernels.quantized import CastOutputs, matrix_shape, round_up
from ..nn.base import weight_of
from ..nn.expert_forms import is_experts
from ..recipe import MXFP8Scaling, Recipe
from ..scaling.tables import ScaleTable
from ..scaling.update import update_tables
from ..torch_private import tensors_in
from .options import TRAIN, ProfileError
from .workloads import Workload

Block = Callable[[], AbstractContextManager[Any]]


def _new_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


@dataclass
class Case:
    """The work that all contenders do. Its model and inputs are never run or changed."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    mode: str = TRAIN
    checkpoint: bool = False
    convert_options: Mapping[str, Any] = field(default_factory=dict)
    _output_grads: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)

    @property
    def workload(self) -> Workload | None:
        return self.model.__dict__.get("_fp8_workload")

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        return [*tensors_in((self.args, self.kwargs)), *self.model.parameters()]

    @functools.cached_property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in self.tensors if tensor.device.type != "cpu"), torch.device("cpu"))

    @functools.cached_property
    def is_bf16(self) -> bool:
        return all(tensor.dtype == torch.bfloat16 for tensor in self.tensors if tensor.is_floating_point())

    @functools.cached_property
    def _taken(self) -> dict[str, nn.Module]:
        skip, filter_fn = self.convert_options.get("skip", ()), self.convert_options.get("filter_fn")
        found = select_layers(self.model, skip, filter_fn, experts=True)
        return {candidate.name: candidate.module for candidate in found if candidate.reason is None}

    @functools.cached_property
    def layers(self) -> list[str]:
        """The linear layers that `convert` takes, and so the ones that the peers are given too."""
        return [name for name, module in self._taken.items() if not is_experts(module)]

    @functools.cached_property
    def experts(self) -> list[str]:
        """The modules of experts that `convert` takes. The peers leave those as they are."""
        return [name for name, module in self._taken.items() if is_experts(module)]

    def copy_model(self) -> nn.Module:
        """Its parameters are new, with gradients of their own, but share the originals' memory."""
        plain = (parameter for parameter in self.model.parameters() if type(parameter) is nn.Parameter)
        try:
            return copy.deepcopy(
                self.model,
                {id(parameter): nn.Parameter(parameter.detach(), parameter.requires_grad) for parameter in plain},
            )
        except (TypeError, RuntimeError) as error:
            raise ProfileError(f"The profiler works on copies, and copy.deepcopy(module) failed: {error}") from error

    def output_grad(self, output: Tensor, index: int) -> Tensor:
        key = index, output.shape, output.dtype
        if key not in self._output_grads:
            self._output_grads[key] = torch.randn_like(output)
        return self._output_grads[key]


class Step:
    """Calling it queues one step. `direct` does the same without any CUDA graph."""

    def direct(self, after_forward: Callable[[], None] | None = None) -> None:
        raise NotImplementedError

    def __call__(self) -> None:
        self.direct()


class ModelStep(Step):
    def __init__(self, case: Case, model: nn.Module, block: Block) -> None:
        self.case, self.model, self.block = case, model, block
        self.args, self.kwargs = pytree.tree_map_only(Tensor, _new_leaf, (case.args, case.kwargs))
        self.leaves = [*tensors_in((self.args, self.kwargs)), *model.parameters()]
        self.train = case.mode == TRAIN
        self.precision: Block = contextlib.nullcontext
        if not case.is_bf16:
            self.precision = functools.partial(torch.autocast, case.device.type, torch.bfloat16, cache_enabled=False)

    def forward(self) -> Any:
        with self.precision(), self.block():
            return self.model(*self.args, **self.kwargs)

    def infer(self) -> Any:
        with torch.no_grad():
            return self.forward()

    def _backward(self, result: Any) -> None:
        if not isinstance(result, Tensor) and isinstance(loss := getattr(result, "loss", None), Tensor):
            result = loss
        outputs = [
            tensor
            for tensor in ([result] if isinstance(result, Tensor) else tensors_in(result))
            if tensor.requires_grad
        ]
        if not outputs:
            raise ProfileError('No output of the module needs a gradient; unfreeze it, or pass mode="forward".')
        torch.autograd.backward(outputs, [self.case.output_grad(output, i) for i, output in enumerate(outputs)])

    def direct(self, after_forward: Callable[[], None] | None = None) -> None:
        result = self.forward() if self.train else self.infer()
        if after_forward is not None:
            after_forward()
        if self.train:
            try:
                self._backward(result)
            finally:
                for leaf in self.leaves:
                    leaf.grad = None


class GraphedStep(Step):
    """A whole step, the update of scales included, as one CUDA graph."""

    def __init__(self, inner: Step, device: torch.device) -> None:
        self.inner, self.graph, stream = inner, torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        torch.cuda.synchronize(device)
        # Autograd and cuBLAS bind state to the stream, and cannot during capture.
        with torch.cuda.stream(stream):
            inner()
            inner()
        current = torch.cuda.current_stream(device)
        try:
            with torch.cuda.graph(self.graph, stream=stream):
                inner()
        except RuntimeError as error:
            torch.cuda.set_stream(current)  # a failed capture leaves its stream current
            raise ProfileError(f"The step cannot be captured, so drop the CUDA graph option: {error}") from error

    def direct(self, after_forward: Callable[[], None] | None = None) -> None:
        self.inner.direct(after_forward)

    def __call__(self) -> None:
        self.graph.replay()


def _gemms(case: Case) -> list[tuple[int, int, int, bool]]:
    """(m, k, n, fast accumulation) of every GEMM in a step, from one forward pass."""
    found, model = [], case.copy_model()

    def note(tokens: int, weight: Tensor) -> None:
        outputs, inputs = weight.shape[-2:]
        found.append((tokens, inputs, outputs, accumulates_fast(None, inputs)))
        if case.mode == TRAIN:
            found.append((tokens, outputs, inputs, False))
        if case.mode == TRAIN and weight.requires_grad:
            found.append((outputs, tokens, inputs, False))

    def note_layer(layer: nn.Module, _: Any, output: Tensor) -> None:
        note(matrix_shape(output)[0], weight_of(layer))

    def note_experts(module: Any, args: Any, kwargs: Any, output: Tensor) -> None:
        """As if one expert took all the rows. Llama 4's and GroupedLinear get no choices, but a row for each slot."""
        choices = [
            tensor for tensor in tensors_in((args, kwargs)) if tensor.dim() == 2 and not tensor.is_floating_point()
        ]
        slots = choices[0].numel() if choices else matrix_shape(output)[0]
        for weight in matrices_of(module).values():
            note(slots, weight)

    for name in case.layers:
        model.get_submodule(name).register_forward_hook(note_layer)
    for name in case.experts:
        model.get_submodule(name).register_forward_hook(note_experts, with_kwargs=True)
    ModelStep(case, model, contextlib.nullcontext).infer()
    return [(m, round_up(k), round_up(n), forward) for m, k, n, forward in found if m * k * n]


class FloorStep(Step):
    """The model's FP8 GEMMs through torch, on operands that are already cast, and nothing else."""

    def __init__(self, case: Case) -> None:
        @functools.cache
        def operand(side: str, rows: int, cols: int) -> Tensor:
            # Real bit patterns, because a card multiplies zeros with less power and so at a higher clock.
            return torch.randn(rows, cols, device=case.device).mul_(64).clamp_(-E4M3.max, E4M3.max).to(E4M3.dtype)

        self.scale = torch.ones((), device=case.device)
        self.gemms = [(operand("left", m, k), operand("right", n, k).t(), fast) for m, k, n, fast in _gemms(case)]
        operand.cache_clear()

    def direct(self, after_forward: Callable[[], None] | None = None) -> None:
        for left, right, fast in self.gemms:
            torch._scaled_mm(left, right, self.scale, self.scale, out_dtype=torch.bfloat16, use_fast_accum=fast)


class CastStep(Step):
    """One cast of the first input. Without a recipe, a plain copy of it, which shows the memory's speed."""

    def __init__(self, case: Case, recipe: Recipe | None) -> None:
        found = [
            tensor for tensor in tensors_in((case.args, case.kwargs)) if tensor.is_floating_point() and tensor.numel()
        ]
        if not found or not found[0].dim():
            raise ProfileError(f"mode={case.mode!r} casts the first floating-point input, and there is none; pass one.")
        matrix = found[0].detach().reshape(-1, found[0].shape[-1]).bfloat16().contiguous()
        self.run: Callable[[], Any] = functools.partial(torch.mul, matrix, 1)
        if recipe is None:
            return
        quantizer = (MXFP8Scaling() if case.mode == "cast_mx" else recipe).quantizers.input
        table = ScaleTable(1, FORWARD_SLOTS, matrix.device)
        scales = ScaleAccess(table.slots, table.slots, torch.zeros(1, dtype=torch.int32, device=matrix.device))
        outputs = CastOutputs(data_t=case.mode == "cast_both")
        self.run = functools.partial(quantizer.quantize, Producer([matrix]), outputs, scales, Role.INPUT)
        if recipe.delayed is not None:  # an unset scale would be repaired on every call
            self.run()
            update_tables(table, ScaleTable(1, BACKWARD_SLOTS, matrix.device), None, recipe.delayed, calibrating=False)

    def direct(self, after_forward: Callable[[], None] | None = None) -> None:
        self.run()
