"""Recipes. Each names a quantiser for every operand of a linear layer's three GEMMs."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from .errors import RecipeError
from .formats import E4M3, Format
from .quantizers.base import FastAccum, LinearQuantizers, mixed, symmetric
from .quantizers.blockwise import BlockQuantizer, TileQuantizer
from .quantizers.current import CurrentQuantizer
from .quantizers.delayed import DelayedQuantizer
from .quantizers.high_precision import HighPrecision
from .quantizers.mx import MXQuantizer
from .quantizers.rowwise import RowwiseQuantizer

MAX_MARGIN = 64
MAX_HISTORY = 1 << 16


def _require(holds: bool, name: str, value: object, remedy: str) -> None:
    if not holds:
        raise RecipeError(f"{name}={value!r} is not valid; {remedy}.")


def _is_integer(value: object, low: int, high: int) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and low <= int(value) <= high


@dataclass(frozen=True)
class Recipe:
    """The base of all recipes."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type == "bool":
                _require(isinstance(value, bool), field.name, value, "pass True or False")
            elif field.type == "bool | None":
                _require(value is None or isinstance(value, bool), field.name, value, "pass True, False or None")
            elif field.type == "Format":
                _require(isinstance(value, Format), field.name, value, "pass Format.HYBRID or Format.E4M3")

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @cached_property
    def quantizers(self) -> LinearQuantizers:
        raise RecipeError(f"{type(self).__name__} is only a base class; pass a recipe such as DelayedScaling().")

    @property
    def delayed(self) -> DelayedScaling | None:
        """The recipe that updates the scaling state, if this one uses any."""
        return None


@dataclass(frozen=True, kw_only=True)
class _Accumulating(Recipe):
    fast_accum_fprop: bool | None = None  # None: where the sum is short enough to stay accurate
    fast_accum_dgrad: bool = False
    fast_accum_wgrad: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"is_as_chosen": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Up to 0.2.0, True was the default, and so nobody's choice.
        vars(self).update(state)
        if not vars(self).pop("is_as_chosen", False) and self.fast_accum_fprop:
            vars(self)["fast_accum_fprop"] = None

    @property
    def _fast_accum(self) -> FastAccum:
        return FastAccum(self.fast_accum_fprop, self.fast_accum_dgrad, self.fast_accum_wgrad)


@dataclass(frozen=True)
class DelayedScaling(_Accumulating):
    """One scale per tensor, from the amaxes of earlier steps; with `guard`, repaired on the device when stale.

    `amax_compute_algo(amax_history)` maps a layer's [length, slots] history to [slots] amaxes.
    `scaling_factor_compute_algo(amax, scale, fp8_max, recipe)` gives its [slots] new scales.
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[[Tensor], Tensor] = "max"
    scaling_factor_compute_algo: Callable[[Tensor, Tensor, float, DelayedScaling], Tensor] | None = None
    reduce_amax: bool = True
    guard: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, low, high in (("margin", 0, MAX_MARGIN), ("amax_history_len", 1, MAX_HISTORY)):
            value = getattr(self, name)
            _require(_is_integer(value, low, high), name, value, f"pass an integer from {low} to {high}")
            object.__setattr__(self, name, int(value))
        amax, scale = self.amax_compute_algo, self.scaling_factor_compute_algo
        known = callable(amax) or amax in ("max", "most_recent")
        _require(known, "amax_compute_algo", amax, 'pass "max", "most_recent" or a callable')
        _require(scale is None or callable(scale), "scaling_factor_compute_algo", scale, "pass None or a callable")

    @cached_property
    def quantizers(self) -> LinearQuantizers:
        forward = DelayedQuantizer(E4M3.code, self.margin, self.guard)
        grad = DelayedQuantizer(self.fp8_format.gradients.code, self.margin, self.guard)
        return symmetric(forward, forward, grad, self._fast_accum)

    @property
    def delayed(self) -> DelayedScaling:
        return self


@dataclass(frozen=True)
class TensorwiseScaling(_Accumulating):
    """One scale per tensor, from the tensor itself, which is therefore read twice."""

    fp8_format: Format = Format.HYBRID

    @cached_property
    def quantizers(self) -> LinearQuantizers:
        grad = CurrentQuantizer(self.fp8_format.gradients.code)
        return symmetric(CurrentQuantizer(), CurrentQuantizer(), grad, self._fast_accum)


@dataclass(frozen=True)
class RowwiseScaling(_Accumulating):
    """A scale for each row of each operand. The weight gradient can stay in high precision.

    `power_of_two=False` gives the float32 scales that serving engines and `export_tensors` use.
    """

    fp8_format: Format = Format.E4M3
    high_precision_weight_grad: bool = False
    power_of_two: bool = True

    @cached_property
    def quantizers(self) -> LinearQuantizers:
        row, grad = (
            RowwiseQuantizer(fp8_type.code, self.power_of_two) for fp8_type in (E4M3, self.fp8_format.gradients)
        )
        if not self.high_precision_weight_grad:
            return symmetric(row, row, grad, self._fast_accum)
        exact, weight_t = HighPrecision(), CurrentQuantizer(pow2=self.power_of_two)
        return LinearQuantizers(row, row, grad, exact, weight_t, exact, self._fast_accum, symmetric=False)


@dataclass(frozen=True)
class BlockwiseScaling(Recipe):
    """Scales for 1 x 128 blocks of activations and gradients, and for 128 x 128 blocks of weights."""

    fp8_format: Format = Format.E4M3
    power_of_two: bool = True

    @cached_property
    def quantizers(self) -> LinearQuantizers:
        x, grad = (BlockQuantizer(fp8_type.code, self.power_of_two) for fp8_type in (E4M3, self.fp8_format.gradients))
        return symmetric(x, TileQuantizer(pow2=self.power_of_two), grad, FastAccum())


@dataclass(frozen=True)
class MXFP8Scaling(Recipe):
    """An E8M0 scale for each 1 x 32 block. Before Blackwell the GEMM is emulated."""

    fp8_format: Format = Format.E4M3

    @cached_property
    def quantizers(self) -> LinearQuantizers:
        return symmetric(MXQuantizer(), MXQuantizer(), MXQuantizer(self.fp8_format.gradients.code), FastAccum())


@dataclass(frozen=True)
class MixedRecipe(Recipe):
    """One recipe for the forward GEMM and another for the two backward GEMMs."""

    forward: Recipe
    backward: Recipe

    def __post_init__(self) -> None:
        for name in ("forward", "backward"):
            object.__setattr__(self, name, as_recipe(getattr(self, name)))
        remedy = "pass a recipe that scales from the tensor itself, such as TensorwiseScaling()"
        _require(self.backward.delayed is None, "backward", self.backward, remedy)

    @cached_property
    def quantizers(self) -> LinearQuantizers:
        return mixed(self.forward.quantizers, self.backward.quantizers)

    @property
    def delayed(self) -> DelayedScaling | None:
        return self.forward.delayed


RECIPES: dict[str, Recipe] = {
    "delayed": DelayedScaling(),
    "tensorwise": TensorwiseScaling(),
    "rowwise": RowwiseScaling(),
    "rowwise_with_gw_hp": RowwiseScaling(high_precision_weight_grad=True),
    "blockwise": BlockwiseScaling(),
    "mxfp8": MXFP8Scaling(),
}


def recipe_from_name(name: str) -> Recipe:
    _require(isinstance(name, str) and name in RECIPES, "name", name, f"pass one of {', '.join(RECIPES)}")
    return RECIPES[name]


_TRANSFORMER_ENGINE: dict[str, type[Recipe]] = {
    "DelayedScaling": DelayedScaling,
    "Float8CurrentScaling": TensorwiseScaling,
    "Float8BlockScaling": BlockwiseScaling,
    "MXFP8BlockScaling": MXFP8Scaling,
}
# Options of those recipes that have no counterpart here, with the value at which they change nothing.
_NEUTRAL = {
    "fp8_dpa": False,
    "fp8_mha": False,
    "backward_override": None,
    "x_block_scaling_dim": 1,
    "w_block_scaling_dim": 2,
    "grad_block_scaling_dim": 1,
    "use_power_2_scales": False,
    "use_f32_scales": False,
    "enable_2d_quantization": False,
    "margin": 0,
}
# The same for each of their `fp8_quant_*`.
_NEUTRAL_CAST = {
    "amax_epsilon": 0.0,
    "random_hadamard_transform": False,
    "stochastic_rounding": False,
    "fp4_2d_quantization": False,
}


def _require_neutral(theirs: object, options: dict[str, Any], prefix: str = "") -> None:
    for name, neutral in options.items():
        value = getattr(theirs, name, neutral)
        if value != neutral:
            raise RecipeError(
                f"{prefix}{name}={value!r} is not valid; fp8autocast has no such option, so leave it at {neutral!r}."
            )


def _from_transformer_engine(theirs: Any, ours: type[Recipe]) -> Recipe:
    names = [field.name for field in dataclasses.fields(ours)]
    _require_neutral(theirs, {name: neutral for name, neutral in _NEUTRAL.items() if name not in names})
    for cast in ("fp8_quant_fwd_inp", "fp8_quant_fwd_weight", "fp8_quant_bwd_grad"):
        if hasattr(theirs, cast):
            neutral = _NEUTRAL_CAST | {"power_2_scale": ours in (BlockwiseScaling, MXFP8Scaling)}
            _require_neutral(getattr(theirs, cast), neutral, f"{cast}.")
    fields = {name: getattr(theirs, name) for name in names if hasattr(theirs, name)}
    for name in ("fprop", "dgrad", "wgrad"):
        if (gemm := getattr(theirs, f"fp8_gemm_{name}", None)) is None:
            continue
        if f"fast_accum_{name}" in names:
            fields[f"fast_accum_{name}"] = not gemm.use_split_accumulator
        else:
            _require_neutral(gemm, {"use_split_accumulator": True}, f"fp8_gemm_{name}.")
    if fields.get("fast_accum_fprop"):  # their default, and so no sign of the user's choice
        del fields["fast_accum_fprop"]
    fields["fp8_format"] = Format.__members__.get(theirs.fp8_format.name, theirs.fp8_format)
    return ours(**fields)


def as_recipe(recipe: object) -> Recipe:
    """Our recipe for one of ours, a name, or one of Transformer Engine's."""
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, str):
        return recipe_from_name(recipe)
    for kind in type(recipe).__mro__:
        if kind.__module__.startswith("transformer_engine") and kind.__name__ in _TRANSFORMER_ENGINE:
            return _from_transformer_engine(recipe, _TRANSFORMER_ENGINE[kind.__name__])
    raise RecipeError(f"recipe={recipe!r} is not a recipe; pass an instance such as DelayedScaling(), or a name.")


def recipe_or_default(recipe: object) -> Recipe:
    return DelayedScaling() if recipe is None else as_recipe(recipe)
