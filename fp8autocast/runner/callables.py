"""`make_graphed_callables`: `cuda_graphs=True` for single modules, captured ahead of their first call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..autocast import fp8_autocast
from ..errors import InputError, StateError
from ..frames import local
from ..graphs.capture import without_trace
from ..graphs.pool import GraphPool
from ..nn.layers import has_fp8_layers
from ..recipe import Recipe, recipe_or_default
from ..scaling.weight_cache import invalidate_all
from ..torch_private import tensors_in, tree_map_only
from .runner import device_of
from .setup import configure


class _WithoutUpdate(fp8_autocast):
    def __exit__(self, *_: object) -> None:
        self._frames.pop().close()


def _check(modules: tuple[Any, ...], samples: tuple[Any, ...]) -> None:
    if local.frame.depth:
        raise StateError("make_graphed_callables opens its own blocks; call it outside fp8_autocast, with recipe=.")
    if not modules or len(modules) != len(samples):
        raise InputError(f"Got {len(modules)} modules and {len(samples)} samples; pass a tuple of arguments for each.")
    for module, sample in zip(modules, samples, strict=True):
        if not has_fp8_layers(module):
            raise InputError(f"{type(module).__name__} has no FP8 layer; call fp8autocast.convert first.")
        if not isinstance(sample, tuple):
            raise InputError(f"A module's sample is a {type(sample).__name__}; pass a tuple of tensors, such as (x,).")
        devices = {tensor.device for tensor in (*module.parameters(), *tensors_in(sample))}
        if others := [str(device) for device in devices if not GraphPool.serves(device)]:
            raise InputError(f"CUDA graphs need the module and its samples on a GPU; found {', '.join(others)}.")


def _capture(module: nn.Module, sample: tuple[Any, ...], recipe: Recipe, cache_weights: bool, calls: int) -> None:
    """The second call captures."""
    configure(module, cuda_graphs=True)
    with without_trace(module, GraphPool(device_of(module))), torch.enable_grad():
        for _ in range(max(calls, 2)):
            with _WithoutUpdate(recipe, is_first_microbatch=cache_weights or None):
                module.forward(
                    *tree_map_only(
                        Tensor, lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), sample
                    )
                )
    invalidate_all()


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
    """Turns CUDA graphs on for a converted module, or each of a tuple, and captures the samples' shapes now.

    `recipe` and `cache_weights` describe the blocks that will call them; any other call is captured when it recurs.
    The last two arguments are torch's, and have no effect: unused inputs are allowed, and each module has its own pool.
    """
    single = isinstance(modules, nn.Module)
    if not single and not isinstance(modules, (tuple, list, nn.ModuleList)):
        raise InputError(f"modules is a {type(modules).__name__}; pass a module or a tuple of modules.")
    listed, samples = ((modules,), (sample_args,)) if single else (tuple(modules), tuple(sample_args))
    recipe = recipe_or_default(recipe)
    _check(listed, samples)
    for module, sample in zip(listed, samples, strict=True):
        _capture(module, sample, recipe, cache_weights, num_warmup_iters)
    return listed[0] if single else listed
