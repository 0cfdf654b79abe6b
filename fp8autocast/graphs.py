"""CUDA graphs of single modules. A whole step needs nothing from here: `torch.cuda.graph` captures it as it is."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .autocast import fp8_autocast
from .errors import InputError, StateError
from .frames import FP8State, gradients_on, local
from .nn.layers import model_scales_of, scaled_weights
from .recipe import Recipe, recipe_or_default
from .runtime.noting import note_recording, note_run
from .scaling.tables import DeviceScales, ModelScales
from .scaling.weight_cache import WeightCache, invalidate
from .torch_private import tensors_in


class _WithoutUpdate(fp8_autocast):
    """The update belongs to the block in which the graph is replayed."""

    def __exit__(self, *_: object) -> None:
        self._frames.pop().close()


def _form(args: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    return [(tuple(one.shape), one.dtype, one.requires_grad) for one in tensors_in(args)]


class _Captured(nn.Module):
    """What torch graphs in a module's place: the module's own forward, in a block."""

    def __init__(self, module: nn.Module, recipe: Recipe, refresh: Tensor | None) -> None:
        super().__init__()
        self.weights, self.run = nn.ParameterList(module.parameters()), module.forward
        self.recipe, self.refresh = recipe, refresh

    def forward(self, *args: Any) -> Any:
        with _WithoutUpdate(self.recipe, is_first_microbatch=self.refresh):
            return self.run(*args)


def _caches(module: nn.Module) -> set[WeightCache]:
    return {cast.cache for layer in scaled_weights(module).values() for cast in layer._fp8.scales.casts()}


def _ungraphed(forward: Any) -> Any:
    return forward


class _Replay:
    """A graphed module's forward."""

    def __init__(self, module: nn.Module, graphed: _Captured, sample: tuple[Any, ...]) -> None:
        self.module, self.graphed, self.form, self.training = module, graphed, _form(sample), module.training
        self.rows: dict[tuple[ModelScales, DeviceScales], list[int]] = {}
        for layer in scaled_weights(module).values():
            scales = layer._fp8.scales
            self.rows.setdefault((scales.model, scales.tables), []).append(scales.row)
        self.caches = _caches(module)
        self.replays = 0
        self.own_gradients: dict[Tensor, int] = {}  # the address at which the graph leaves each parameter's
        self.hooks: dict[Tensor, Any] = {}

    def __reduce__(self) -> Any:
        # A copy of the module runs eagerly, because the graphs read the original's weights.
        return _ungraphed, (self.graphed.run,)

    def _protect_gradients(self) -> None:
        """Autograd adopts the graph's buffer as a first `.grad`, which the next replay would overwrite, not add to."""
        for weight, address in self.own_gradients.items():
            if weight.grad is not None and weight.grad.data_ptr() == address:
                weight.grad = weight.grad.clone()
        for weight in self.graphed.weights if not self.replays else ():
            if weight.requires_grad:
                self.hooks[weight] = weight.register_hook(functools.partial(self._note_address, weight))

    def _note_address(self, weight: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.own_gradients[weight] = gradient.data_ptr()
        self.hooks.pop(weight).remove()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        frame, graphed = local.frame, self.graphed
        update = frame.update
        trains = torch.is_grad_enabled() and self.module.training == self.training
        checkpointed = local.first_passes or local.recomputing is not None
        if update is None or not (update.recording and frame.enabled and trains) or frame.calibrating or checkpointed:
            return graphed.run(*args, **kwargs)
        if frame.quantizers != graphed.recipe.quantizers:
            raise StateError(f"This module was graphed under {graphed.recipe}, not {frame.recipe}; use that recipe.")
        if kwargs or _form(args) != self.form:
            raise InputError(
                f"This module was graphed for positional (shape, type, requires_grad) of {self.form}, "
                f"and got {_form(args)} with keywords {list(kwargs)}; pass arguments like the samples."
            )
        if graphed.refresh is not None:
            first = True if frame.first_microbatch is None else frame.first_microbatch
            graphed.refresh.copy_(first) if isinstance(first, Tensor) else graphed.refresh.fill_(first)
        elif frame.caches_weights:
            raise StateError("is_first_microbatch needs make_graphed_callables(..., cache_weights=True).")
        frame.refreshed.update(self.caches)
        for (model, tables), rows in self.rows.items():
            note_run(model, gradients_on())
            if frame.recording:
                note_recording(update, model, tables, rows)
        self._protect_gradients()
        return self._watched(graphed.forward(*args))

    def _watched(self, result: Any) -> Any:
        self.replays = this_replay = self.replays + 1

        def require_latest(_: Tensor) -> None:
            if self.replays != this_replay:
                raise StateError(
                    "A graphed module ran again before this backward pass, and overwrote what it needs. "
                    "Run each backward before the module's next forward."
                )

        for output in tensors_in(result):
            if output.requires_grad:
                output.register_hook(require_latest)
        return result


@contextlib.contextmanager
def _without_trace(modules: tuple[nn.Module, ...], recipe: Recipe) -> Iterator[None]:
    models = {scales for module in modules for scales in model_scales_of(module)}
    tables = [table for scales in models for one in scales.devices for table in (one.forward, one.backward)]
    if recipe.delayed is not None:
        for table in tables:
            table.resize(recipe.delayed.amax_history_len)
    state = [table.slots for table in tables] + [buffer for module in modules for buffer in module.buffers()]
    before = [tensor.clone() for tensor in state]
    try:
        yield
    finally:
        for tensor, copy in zip(state, before, strict=True):
            tensor.data.copy_(copy)
        invalidate([cache for module in modules for cache in _caches(module)])


def _check(modules: tuple[Any, ...], samples: tuple[Any, ...]) -> None:
    if local.frame.depth:
        raise StateError("make_graphed_callables opens its own blocks; call it outside fp8_autocast, with recipe=.")
    if not modules or len(modules) != len(samples):
        raise InputError(f"Got {len(modules)} modules and {len(samples)} samples; pass a tuple of arguments for each.")
    for module, sample in zip(modules, samples, strict=True):
        if not scaled_weights(module):
            raise InputError(f"{type(module).__name__} has no FP8 layer; call fp8autocast.convert first.")
        if isinstance(module.forward, _Replay):
            raise StateError(f"This {type(module).__name__} is already graphed.")
        if not isinstance(sample, tuple):
            raise InputError(f"A module's sample is a {type(sample).__name__}; pass a tuple of tensors, such as (x,).")
        if devices := {str(one.device) for one in (*module.parameters(), *tensors_in(sample)) if not one.is_cuda}:
            raise InputError(f"CUDA graphs need the module and its samples on a GPU; found {', '.join(devices)}.")


def make_graphed_callables(
    modules: Any,
    sample_args: Any,
    *,
    recipe: Any = None,
    cache_weights: bool = False,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: Any = None,
) -> Any:
    """`torch.cuda.make_graphed_callables` for a converted module, or a tuple of them in the order they run.

    The modules replay their graphs when they train in a block with `recipe`, and run eagerly otherwise.
    `cache_weights` lets the graphs follow the block's `is_first_microbatch`.
    """
    single = isinstance(modules, nn.Module)
    if not single and not isinstance(modules, (tuple, list, nn.ModuleList)):
        raise InputError(f"modules is a {type(modules).__name__}; pass a module or a tuple of modules.")
    listed, samples = ((modules,), (sample_args,)) if single else (tuple(modules), tuple(sample_args))
    recipe = recipe_or_default(recipe)
    _check(listed, samples)
    # The graphs' inputs are overwritten on every call, so they must not be the caller's.
    statics = tuple(
        tuple(
            one.detach().clone().requires_grad_(one.requires_grad) if isinstance(one, Tensor) else one for one in sample
        )
        for sample in samples
    )
    flags = [next(one.parameters()).new_ones(1, dtype=torch.int32) if cache_weights else None for one in listed]
    captured = tuple(_Captured(module, recipe, flag) for module, flag in zip(listed, flags, strict=True))
    with _without_trace(listed, recipe), torch.enable_grad():
        torch.cuda.make_graphed_callables(captured, statics, num_warmup_iters, allow_unused_input, pool)
    FP8State.enable_cudagraph()
    for module, graphed, sample in zip(listed, captured, samples, strict=True):
        module.forward = _Replay(module, graphed, sample)
    return listed[0] if single else listed
