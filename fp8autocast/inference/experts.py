"""Stacked experts that are frozen in FP8. They run on the grouped GEMM, and scale each token as it comes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..errors import ConversionError
from ..functional.grouped import GroupedCall
from ..functional.plan import LinearPlan, plan_for
from ..functional.weights import FrozenWeight
from ..fusions.experts import Experts
from ..kernels.enums import TILE
from ..kernels.stored import stored_granularity
from ..nn.class_swap import mix_in, original_class, set_class
from ..nn.expert_forms import is_llama_4s
from ..nn.grouped import Projection
from ..nn.layer_state import prepare_process
from ..quantizers.frozen import frozen_quantizers
from ..runtime.compiling import note_stateless_run
from .encoding import BLOCKWISE, Encoded, scheme_of
from .frozen import FrozenModule


class FrozenProjection(Projection):
    def operand(self, module: Any, x: Tensor) -> Tensor:
        super().operand(module, x)
        return module._stored(self.name)[0]

    def quantizers(self, module: Any) -> Any:
        return frozen_quantizers(stored_granularity(*module._stored(self.name)), module.fast_accumulation)

    def alignment(self) -> int:
        return 16

    def call(
        self, module: Any, x: Tensor, weight: Tensor, transposed: bool, padded: bool, after: LinearPlan | None = None
    ) -> GroupedCall:
        note_stateless_run()
        source = FrozenWeight(weight.flatten(0, 1), module._stored(self.name)[1].flatten(0, 1))
        return GroupedCall(plan_for(self.quantizers(module), x, (weight, None), after), source, None, None, False)


@dataclass
class _State:
    weights: dict[str, FrozenProjection]
    takes_sorted_rows: bool
    fuse: bool
    low_memory: bool = False


class FrozenExperts(Experts, FrozenModule):
    """Each weight's buffer is [experts, out, in], also in a module whose parameters were transposed."""

    @property
    def scheme(self) -> str:
        return scheme_of(self.encoded()["down_proj"])

    def encoded(self) -> dict[str, Encoded]:
        return {
            name: Encoded(*self._stored(name), self._buffers.get(f"{name}_input_scale")) for name in self._fp8.weights
        }

    def _runs_in_fp8(self) -> bool:
        return True

    def _multiplies_transposed(self) -> bool:
        return False

    def _frozen_names(self) -> Collection[str]:
        return self._fp8.weights if "_fp8" in self.__dict__ else ()

    def _as_unfrozen(self, matrices: Any) -> Tensor:
        return matrices.mT if super()._multiplies_transposed() else matrices


def freeze_experts(
    module: nn.Module, encoded: Mapping[str, Encoded], fuse: bool, fast_accum: bool | None = None
) -> None:
    """`encoded` has the first projection, and then the last. An input scale is only kept, for an export."""
    for name, one in encoded.items():
        if scheme_of(one) == BLOCKWISE and one.weight.shape[1] % TILE:
            raise ConversionError(
                f"Each expert's {name} has {one.weight.shape[1]} outputs, and block scales need a multiple of {TILE}; "
                "use the row-wise scheme, or skip the experts."
            )
    dtype = getattr(module, "down_proj").dtype  # noqa: B009
    set_class(module, original_class(module))
    prepare_process()
    for name, (weight, scale, input_scale) in encoded.items():
        delattr(module, name)
        module._buffers.update({name: weight.contiguous(), f"{name}_scale": scale.contiguous()})
        if input_scale is not None:
            module._buffers[f"{name}_input_scale"] = input_scale
    weights = {name: FrozenProjection(name) for name in sorted(encoded, key=lambda name: name == "down_proj")}
    vars(module).pop("_fp8_reason", None)
    vars(module).update(_fp8=_State(weights, is_llama_4s(module), fuse), weight_dtype=dtype)
    vars(module).update(fuse=fuse, fast_accumulation=fast_accum)
    mix_in(module, FrozenExperts)
    module.requires_grad_(False)
