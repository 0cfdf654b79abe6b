"""What a converted layer holds beside its parameters, and from that, where its FP8 weight comes from."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..frames import local
from ..functional.plan import LinearPlan, WeightSource
from ..functional.weights import CAST_EACH_CALL, CachedWeight, CastOnce, GatheredInFP8
from ..kernels.quantized import as_matrix
from ..quantizers.base import LinearQuantizers
from ..runtime.checkpointing import watch_checkpoints
from ..runtime.compiling import FetchedInputs, compiled_scales, fetched
from ..runtime.flop_counting import register_flop_formulas
from ..runtime.usage import CacheAccess, cache_access, note_rounding, note_run
from ..scaling.tables import LayerScales, SharedCast
from ..tensor.weights import GatheredWeight, WeightGatherer
from ..torch_private import has_hooks, is_sharded
from .base import weight_shape
from .lora_layer import watch_wrappers


def prepare_process() -> None:
    """Call whenever an FP8 module of any kind is made or unpickled. Importing the package changes nothing in torch."""
    watch_checkpoints()
    watch_wrappers()
    register_flop_formulas()


def _layers_of(cast: SharedCast) -> list[Any]:
    return [cast.layers[position]() for position in range(cast.size)]


def cached_weight_access(cast: SharedCast, layers: Sequence[Any] = ()) -> CacheAccess | None:
    layers = layers or _layers_of(cast)
    shapes, scales = [weight_shape(layer) for layer in layers], layers[0]._fp8.scales
    shape, parameters = (sum(rows for rows, _ in shapes), shapes[0][1]), [layer.weight for layer in layers]
    return cache_access(note_run(scales.model, False), scales.tables, cast, parameters, shape)


class _CompiledLayer(FetchedInputs):
    """One layer's part of what compiled code fetches."""

    __slots__ = ("_scales",)

    def __init__(self, scales: LayerScales) -> None:
        self._scales = scales

    def _fetch(self, cast: SharedCast | None) -> tuple[CacheAccess | None, list[Tensor]]:
        """The cast's cached weight, with the parameters that it belongs to."""
        if cast is None or not local.frame.caches_weights:
            return None, []
        access = cached_weight_access(cast)
        cast.cache.has_fixed_address = True
        return access, [layer.weight for layer in _layers_of(cast)]

    def fetch_alone(self) -> tuple[CacheAccess | None, list[Tensor]]:
        return self._fetch(self._scales.alone)

    def fetch_stack(self) -> tuple[CacheAccess | None, list[Tensor]]:
        return self._fetch(self._scales.stack)

    def _note_rounding(self, dtype: torch.dtype) -> bool:
        note_rounding(self._scales, dtype)
        return True

    fetch_rounded_to_bfloat16 = functools.partialmethod(_note_rounding, torch.bfloat16)
    fetch_rounded_to_float16 = functools.partialmethod(_note_rounding, torch.float16)
    fetch_rounded_to_float32 = functools.partialmethod(_note_rounding, torch.float32)


class OwnForward(Protocol):
    """The forward of a subclass of nn.Linear; see fusions/linear_map.py."""

    def result_dtype(self, layer: Any, x: Tensor) -> torch.dtype | None: ...


class LayerState:
    def __init__(self, scales: LayerScales, fuse: bool = True, gatherer: WeightGatherer | None = None) -> None:
        self.scales = scales
        self.fuse = fuse  # as `convert` was told, for freezing to follow
        self.gatherer = gatherer
        self.own_forward: OwnForward | None = None

    def __reduce__(self) -> Any:
        return LayerState, (self.scales, self.fuse, self.gatherer), {"own_forward": self.own_forward}

    def link(self, layer: Any) -> None:
        """Call once the layer is made or copied, and whenever its scales get another place."""
        prepare_process()
        scales = self.scales
        self.compiled, self._compiled_layer = compiled_scales(scales.model, scales.tables), _CompiledLayer(scales)
        scales.alone.layers[0] = weakref.ref(layer)
        if scales.stack is not None:
            scales.stack.layers[scales.position] = weakref.ref(layer)

    def quantizers(self) -> LinearQuantizers:
        return local.frame.quantizers if self.scales.quantizers is None else self.scales.quantizers

    def note_rounding(self, dtype: torch.dtype) -> None:
        if torch.compiler.is_dynamo_compiling():
            # Dynamo guards, and so fetches, only a value that is used.
            bool(fetched(self._compiled_layer, f"rounded_to_{str(dtype).removeprefix('torch.')}"))
        else:
            note_rounding(self.scales, dtype)

    def recasts(self, module: nn.Module, weight: Tensor) -> bool:
        """Whether backward casts the operands again, instead of saving FP8 copies."""
        if not torch.compiler.is_dynamo_compiling() and local.keeps_copies and not self.scales.low_memory:
            return False
        return self.scales.recast_in_backward or (self.scales.recast_if_sharded and is_sharded(module, weight))

    def _stays_put(self, layers: Sequence[Any]) -> bool:
        """Whether nothing gathers, offloads or differentiates the weights."""
        for module, name in [layer._home() for layer in layers]:
            weight = module._parameters.get(name)
            if type(weight) is not nn.Parameter or is_sharded(module, weight) or has_hooks(module):
                return False
        return self.quantizers().symmetric and not torch.is_grad_enabled()

    def weight_source(
        self, layers: Sequence[Any], parameters: Sequence[Any], cast: SharedCast, plan: LinearPlan, padded: bool = False
    ) -> WeightSource:
        first = parameters[0]
        for layer in layers if plan.weight_dtype == torch.float32 else ():
            layer._fp8.note_rounding(plan.out_dtype)
        if padded:  # a copy of the weight, made for this call
            return CAST_EACH_CALL
        if not torch.compiler.is_dynamo_compiling() and local.generation is not None and self._stays_put(layers):
            return CastOnce(local.generation, cast)
        if type(first) is nn.Parameter and not local.frame.caches_weights:
            return CAST_EACH_CALL
        quantizers: Any = self.quantizers()
        one_scale = quantizers.weight.per_tensor and quantizers.symmetric
        is_gathered = isinstance(first, GatheredWeight) and first.in_fp8 and one_scale
        # The gather saw the autocast state outside the sharded module, which can differ from this call's.
        if is_gathered and (plan.weight_dtype != torch.float32 or first.rounded_to == plan.out_dtype):
            return GatheredInFP8(
                [as_matrix(weight.fp8_data) for weight in parameters[: len(layers)]], first.stats, first.recast
            )
        # A cache holds a whole weight, which is what sharding is there to avoid.
        if not (
            local.frame.caches_weights and one_scale and all([type(layer.weight) is nn.Parameter for layer in layers])
        ):
            return CAST_EACH_CALL
        if torch.compiler.is_dynamo_compiling():
            access, owners = fetched(self._compiled_layer, "alone" if len(layers) == 1 else "stack")
            if access is None or not all([a is b.weight for a, b in zip(owners, layers, strict=True)]):
                return CAST_EACH_CALL  # torch.func.functional_call has put other weights in
        else:
            access = cached_weight_access(cast, layers)
        return CAST_EACH_CALL if access is None else CachedWeight(access.buffers, access.refresh, quantizers.weight)
