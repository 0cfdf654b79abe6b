"""Stacked experts that are frozen in FP8. They run on the grouped GEMM, and scale each token as it comes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..errors import ConversionError
from ..functional.grouped import GroupedCall
from ..functional.plan import LinearPlan, plan_for
from ..functional.weights import FrozenWeight
from ..fusions.experts import Experts
from ..kernels.enums import TILE, Granularity
from ..kernels.stored import stored_granularity
from ..nn.class_swap import mix_in, original_class, set_class
from ..nn.expert_forms import is_llama_4s
from ..nn.grouped import Projection
from ..quantizers.frozen import frozen_quantizers
from ..runtime.compiling import note_stateless_run
from ..tensor.encoding import BLOCKWISE, Encoded, scheme_of
from .frozen import FrozenModule, prepare_frozen
from .state_dicts import is_in_fp8


class FrozenProjection(Projection):
    def operand(self, module: Any, x: Tensor) -> Tensor:
        super().operand(module, x)
        module._to_multiply(self.name)
        return module._stored(self.name)[0]

    def quantizers(self, module: Any) -> Any:
        in_blocks = stored_granularity(*module._stored(self.name)) == Granularity.BLOCK_128X128
        return frozen_quantizers(in_blocks, module.fast_accumulation)

    def alignment(self) -> int:
        return 16

    def call(
        self, module: Any, x: Tensor, weight: Tensor, transposed: bool, padded: bool, after: LinearPlan | None = None
    ) -> GroupedCall:
        note_stateless_run()
        source = FrozenWeight([weight.flatten(0, 1)], module._stored(self.name)[1].flatten(0, 1))
        return GroupedCall(plan_for(self.quantizers(module), x, (weight, None), after), source, None, None, False)


@dataclass
class _State:
    weights: dict[str, FrozenProjection]
    takes_sorted_rows: bool
    fuse: bool
    low_memory: bool = False


class FrozenExperts(Experts, FrozenModule):
    """Each weight's bytes are [experts, out, in], also where it stands for the transpose."""

    @property
    def scheme(self) -> str:
        return scheme_of(self.encoded()["down_proj"])

    def encoded(self) -> dict[str, Encoded]:
        return {
            name: Encoded(*self._stored(name), self._buffers.get(f"{name}_input_scale")) for name in self._fp8.weights
        }

    def _fp8_takes_factors(self) -> bool:
        """Also while its weights are shards, since FSDP2 may gather them only in its own call."""
        return all([is_in_fp8(self, name) for name in self._fp8.weights]) and self._fp8_has_stock_forward()

    def _multiplies_transposed(self) -> bool:
        return False

    def _frozen_names(self) -> Collection[str]:
        return self._fp8.weights if "_fp8" in self.__dict__ else ()

    def _is_transposed(self) -> bool:
        return self._fp8_lies_transposed()


def require_whole_blocks(encoded: Mapping[str, Encoded]) -> None:
    for name, projection in encoded.items():
        if scheme_of(projection) == BLOCKWISE and projection.weight.shape[1] % TILE:
            raise ConversionError(
                f"Each expert's {name} has {projection.weight.shape[1]} outputs, "
                f"and block scales need a multiple of {TILE}; use the row-wise scheme, or skip the experts."
            )


def freeze_experts(module: Any, encoded: Mapping[str, Encoded], fuse: bool, fast_accum: bool | None = None) -> None:
    """`encoded` has the first projection, and then the last. An input scale is only kept, for an export."""
    dtype, trained = module.down_proj.dtype, module.down_proj.requires_grad
    set_class(module, original_class(module))
    prepare_frozen()
    weights = {name: FrozenProjection(name) for name in sorted(encoded, key=lambda name: name == "down_proj")}
    vars(module).pop("_fp8_reason", None)
    vars(module).update(_fp8=_State(weights, is_llama_4s(module), fuse), fuse=fuse, fast_accumulation=fast_accum)
    mix_in(module, FrozenExperts)
    for name, (weight, scale, input_scale) in encoded.items():
        module._install(name, weight.contiguous(), scale.contiguous(), dtype)
        if input_scale is not None:
            module._buffers[f"{name}_input_scale"] = input_scale
    if trained:  # otherwise someone has chosen what trains
        module.requires_grad_(False)
