"""Modules whose weights are stacks of matrices, one for each expert."""

from __future__ import annotations

import itertools
import reprlib
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import InputError, StateError
from ..frames import local
from ..functional.experts import project_rows
from ..functional.grouped import GroupedCall
from ..functional.plan import LinearPlan, plan_for
from ..kernels.routing import Routing, route_op
from ..quantizers.base import LinearQuantizers
from ..runtime.checkpointing import refuse_foreign_recomputation, under_checkpoint
from ..scaling.tables import LayerScales, ModelScales
from ..tensor.weights import GatheredWeight, ShardedWeight
from .base import parameter_of
from .layer_state import LayerState
from .scaled import ScaledModule, ScaledWeight
from .tensors import is_distributed, is_plain


class Projection:
    """One stack of matrices in a module, whether it trains or is frozen."""

    def __init__(self, name: str) -> None:
        self.name = name

    def quantizers(self, module: Any) -> LinearQuantizers:
        raise NotImplementedError

    def alignment(self) -> int:
        raise NotImplementedError

    def call(
        self, module: Any, x: Tensor, weight: Tensor, transposed: bool, padded: bool, after: LinearPlan | None = None
    ) -> GroupedCall:
        """With `after`, the input is what that plan makes of x. A `padded` weight is a copy of the parameter."""
        raise NotImplementedError

    def operand(self, module: nn.Module, x: Tensor) -> Tensor:
        """This rank's experts, checked against x."""
        weight = parameter_of(module, self.name)
        if is_distributed(weight):
            if not all([placement.is_replicate() or placement.is_shard(0) for placement in weight.placements]):
                raise InputError(f"{self.name} is placed as {weight.placements}; shard it by experts, or skip them.")
            weight = weight.to_local()
        if not is_plain(x) or not (is_plain(weight) or isinstance(weight, (GatheredWeight, ShardedWeight))):
            kinds = f"a {type(x).__name__} by a {type(weight).__name__}"
            raise InputError(f"FP8 experts cannot multiply {kinds}; pass plain tensors, or skip them.")
        if x.device != weight.device:
            raise InputError(f"The input is on {x.device} and the weight on {weight.device}; move them to one device.")
        if weight.dim() != 3 or x.dim() != 2 or not len(weight):
            shapes = f"The input has shape {tuple(x.shape)} and {self.name} {tuple(weight.shape)}"
            raise InputError(f"{shapes}; pass [tokens, width] to a stack of one matrix or more.")
        return weight

    def padded(self, x: Tensor, weight: Tensor, transposed: bool) -> tuple[Tensor, Tensor, int, bool]:
        """Both with widths that the GEMMs take, the result's true width, and whether they are copies."""
        (_, rows, cols), step = weight.shape, self.alignment()
        inputs, outputs = (rows, cols) if transposed else (cols, rows)
        if x.shape[1] != inputs:
            raise InputError(f"The input has shape {tuple(x.shape)}; {self.name} needs a last dimension of {inputs}.")
        if rows % step == 0 and cols % step == 0:
            return x, weight, outputs, False
        return F.pad(x, (0, -inputs % step)), F.pad(weight, (0, -cols % step, 0, -rows % step)), outputs, True

    def project(self, module: nn.Module, x: Tensor, routing: Routing, transposed: bool, combines: bool) -> Tensor:
        x, weight, width, padded = self.padded(x, self.operand(module, x), transposed)
        y = project_rows(x, weight, routing, self.call(module, x, weight, transposed, padded), combines)
        return y[:, :width].contiguous() if padded else y


class ExpertWeight(ScaledWeight, Projection):
    """One 3-D parameter of a module. To the scaling state it is what a linear layer is."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.owner, self.name = weakref.ref(module), name

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "_fp8": self._fp8}

    @property
    def weight(self) -> Any:
        return parameter_of(*self._home())

    def _home(self) -> tuple[Any, str]:
        return self.owner(), self.name

    def is_last_of_two(self) -> bool:
        module, name = self._home()
        return list(module._fp8.weights).index(name) == 1

    def quantizers(self, module: Any) -> LinearQuantizers:
        return self._fp8.quantizers()

    def alignment(self) -> int:
        quantizers = self._fp8.quantizers()
        return max(quantizers.weight.alignment, quantizers.weight_t.alignment)

    def call(
        self, module: Any, x: Tensor, weight: Tensor, transposed: bool, padded: bool, after: LinearPlan | None = None
    ) -> GroupedCall:
        state = self._fp8
        cast, scales, grad_scales = self._enter((self,), x.device, state.quantizers(), module.training)
        checkpointed = under_checkpoint()
        recast = not checkpointed and state.recasts(module, weight)
        plan = plan_for(
            state.quantizers(), x, (weight, None), after,
            recast_in_backward=recast, checkpointed=checkpointed,
        )  # fmt: skip
        source = state.weight_source((self,), (weight,), cast, plan, padded)
        return GroupedCall(plan, source, scales, grad_scales, transposed)


class GroupedState:
    def __init__(self, module: nn.Module, names: tuple[str, ...], fuse: bool = True, low_memory: bool = False) -> None:
        self.weights = {name: ExpertWeight(module, name) for name in names}
        self.fuse, self.low_memory, self.takes_sorted_rows = fuse, low_memory, False


class GroupedLayer(ScaledModule):
    _fp8: GroupedState

    def _runs_in_fp8(self) -> bool:
        if local.frame.enabled:
            return True
        for weight in self._fp8.weights.values():
            refuse_foreign_recomputation(weight._fp8.scales.model)
        return False

    def _scaled(self) -> Collection[Any]:
        return self._fp8.weights.values()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for weight in self._fp8.weights.values():
            vars(weight).setdefault("owner", weakref.ref(self))  # a shallow copy shares the original's

    def _replicate_for_data_parallel(self) -> Any:
        if local.frame.enabled:
            raise StateError("nn.DataParallel runs its replicas outside the block; use DistributedDataParallel.")
        return super()._replicate_for_data_parallel()


def route_sorted(tokens: int, ends: Tensor) -> Routing:
    """For tokens that are sorted by group. Those after the last end have none."""
    places = torch.arange(tokens, dtype=ends.dtype, device=ends.device)
    return Routing(*route_op(torch.searchsorted(ends.cummax(0).values, places, right=True)[:, None], ends.shape[0]))


def _checked_ends(offsets: Tensor, rows: int) -> list[int]:
    ends = offsets.tolist()
    if any(first > second for first, second in itertools.pairwise([0, *ends, rows])):
        raise InputError(
            f"offsets is {reprlib.repr(ends)}; pass each group's end, in order and from 0 to {rows}, "
            "such as the cumulative sum of the groups' sizes."
        )
    return ends


class GroupedLinear(GroupedLayer):
    """A linear layer for each of `num_groups` runs of rows. Inside `fp8_autocast` they are one grouped FP8 GEMM."""

    bias: Any

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in dict(num_groups=num_groups, in_features=in_features, out_features=out_features).items():
            if type(size) is not int or size < 1:
                raise InputError(f"{name}={size!r} is not valid; pass a positive integer.")
        self.num_groups, self.in_features, self.out_features = num_groups, in_features, out_features
        self.weight = nn.Parameter(torch.empty(num_groups, out_features, in_features, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(num_groups, out_features)) if bias else None)
        self.reset_parameters()
        self._fp8 = GroupedState(self, ("weight",))
        weight, scales = self._fp8.weights["weight"], ModelScales([("weight", num_groups * out_features, in_features)])
        weight._fp8 = LayerState(LayerScales(scales, 0, self.weight.device))
        weight._fp8.link(weight)

    def reset_parameters(self) -> None:
        """Each group as nn.Linear would."""
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -(self.in_features**-0.5), self.in_features**-0.5)

    @property
    def fp8_meta(self) -> dict[str, Any]:
        return self._fp8.weights["weight"].fp8_meta

    def extra_repr(self) -> str:
        return f"{self.num_groups} x ({self.in_features} -> {self.out_features}), bias={self.bias is not None}"

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        """x is sorted by group, and `offsets` holds each group's end. Rows after the last end give zeros."""
        usable = isinstance(offsets, Tensor) and offsets.dtype in (torch.int32, torch.int64)
        if not usable or offsets.shape != (self.weight.shape[0],) or offsets.device != x.device:
            found = (
                f"{offsets.dtype} {tuple(offsets.shape)} on {offsets.device}" if torch.is_tensor(offsets) else offsets
            )
            raise InputError(f"offsets is {found}; pass {self.weight.shape[0]} int32 ends on {x.device}.")
        if not self._runs_in_fp8():
            return self._in_high_precision(x, _checked_ends(offsets, len(x)))
        if offsets.is_cpu and not torch.compiler.is_dynamo_compiling():
            _checked_ends(offsets, len(x))
            return self._in_fp8(x, offsets)
        # The host would have to wait for the device to raise, so bad ends give NaN.
        sizes = offsets.diff(prepend=offsets.new_zeros(1), append=offsets.new_full((1,), x.shape[0]))
        return torch.where((sizes >= 0).all(), self._in_fp8(x, offsets), torch.nan)

    def _in_fp8(self, x: Tensor, offsets: Tensor) -> Tensor:
        routing = route_sorted(x.shape[0], offsets)
        if self.bias is None:
            return self._fp8.weights["weight"].project(self, x, routing, False, True)
        rows = with_bias(self._fp8.weights["weight"].project(self, x, routing, False, False), self.bias, routing)
        return torch.cat([rows.new_zeros(1, rows.shape[1]), rows]).index_select(0, routing.rows[:, 0] + 1)

    def _in_high_precision(self, x: Tensor, ends: list[int]) -> Tensor:
        bounds = itertools.pairwise([0, *ends])
        biases = [None] * len(ends) if self.bias is None else self.bias
        groups = zip(bounds, self.weight, biases, strict=True)
        y = torch.cat([F.linear(x[first:end], weight, bias) for (first, end), weight, bias in groups])
        return F.pad(y, (0, 0, 0, len(x) - len(y)))


def with_bias(rows: Tensor, bias: Tensor, routing: Routing) -> Tensor:
    """Adds each expert's bias to its tiles. Their padding is never combined, and so gives it no gradient."""
    by_tile = bias[routing.experts.clamp(min=0), None].to(rows.dtype)
    return (rows.view(by_tile.shape[0], -1, rows.shape[1]) + by_tile).view(rows.shape)
