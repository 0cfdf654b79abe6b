"""The weight that FSDP2 shards, and the one that its all-gather gives the layer."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..errors import StateError
from ..torch_private import NO_TORCH_FUNCTION, tree_map_only, written_by
from .float8 import Float8Tensor, wrapper_like

aten = torch.ops.aten

# What FSDP2, DTensor and nn.Module do to a parameter on its way to becoming a shard.
_ALIASES = {aten.detach, aten.alias, aten.view, aten.as_strided, aten.slice, aten.split, aten.split_with_sizes}
_COPIES = {aten.clone, aten._to_copy, aten._pin_memory, aten.empty_like, aten.new_zeros, aten.constant_pad_nd}


class WeightGatherer(Protocol):
    """Takes one layer's weight through FSDP2's all-gather."""

    def send(self, layer: Any, shard: Tensor, dtype: torch.dtype) -> Tensor: ...
    def receive(self, parameter: Any) -> Any: ...


class ShardedWeight(Tensor):
    """An ordinary weight to every op, which also has FSDP2's two all-gather hooks and counts writes to it."""

    plain: Tensor
    name_in_module: str | None = None  # of a stack of experts, since their module has several
    writes: list[int]  # one number, shared with its views; fused optimizers do not bump `_version`

    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, plain: Tensor, writes: list[int] | None = None, name: str | None = None) -> ShardedWeight:
        self = wrapper_like(cls, plain, plain.dtype)
        self.plain, self.writes, self.name_in_module = plain, writes or [0], name
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def fsdp_pre_all_gather(self, mesh: Any, size: Any, stride: Any, module: Any, policy: Any) -> Any:
        layer = module if self.name_in_module is None else module._fp8.weights[self.name_in_module]
        gatherer = layer._fp8.gatherer
        return (gatherer.send(layer, self.plain, policy.param_dtype or self.dtype),), gatherer

    # FSDP2 inspects it at every gather, which would take longer than the cast's launch.
    fsdp_pre_all_gather.__signature__ = inspect.signature(fsdp_pre_all_gather)  # type: ignore[attr-defined]

    def fsdp_post_all_gather(self, outputs: Any, gatherer: Any, dtype: torch.dtype, *, out: Any = None) -> Any:
        return gatherer.receive(out)

    def __tensor_flatten__(self) -> tuple[list[str], str | None]:
        return ["plain"], self.name_in_module

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], name: str | None, size: Any, stride: Any) -> ShardedWeight:
        return ShardedWeight(inner["plain"], None, name)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedWeight({self.plain!r})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op._schema.is_mutable:
            for tensor in written_by(op, args, kwargs or {}):
                if isinstance(tensor, cls):
                    tensor.writes[0] += 1
        plain_args, plain_kwargs = tree_map_only(cls, lambda tensor: tensor.plain, (args, kwargs or {}))
        result = op(*plain_args, **plain_kwargs)
        if op.is_view or op.overloadpacket in _ALIASES:
            return tree_map_only(
                Tensor, lambda tensor: ShardedWeight(tensor, args[0].writes, args[0].name_in_module), result
            )
        return ShardedWeight(result, None, args[0].name_in_module) if op.overloadpacket in _COPIES else result


class GatheredWeight(Tensor):
    """A whole weight between FSDP2's unshard and reshard: in FP8 if `in_fp8`, and otherwise `precise`.

    FSDP2 frees and refills the storage behind both. The layer reads the FP8 form itself. Every op takes the
    precise one, which `fetch` gathers if it is missing.
    """

    fp8_data: Tensor
    stats: Tensor
    precise: Tensor
    in_fp8: bool
    rounded_to: torch.dtype  # on the way to FP8
    recast: bool  # backward transposes what is gathered again
    stack_agrees: bool  # its siblings have the same scale
    fetch: Callable[[], None] | None

    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, dtype: torch.dtype, **fields: Any) -> GatheredWeight:
        like = fields["fp8_data" if fields["in_fp8"] else "precise"]
        self = wrapper_like(cls, like, dtype)
        self.__dict__.update({"fp8_data": None, "stats": None, "precise": None, "fetch": None} | fields)
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        fields = self.dtype, self.in_fp8, self.rounded_to, self.recast, self.stack_agrees
        return ["fp8_data", "stats"] if self.in_fp8 else ["precise"], fields

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], fields: Any, size: Any, stride: Any) -> GatheredWeight:
        names = "dtype", "in_fp8", "rounded_to", "recast", "stack_agrees"
        return GatheredWeight(**dict(zip(names, fields, strict=True)), **inner)

    def _stable_hash_for_caching(self) -> str:
        return repr((self.shape, self.device, self.requires_grad, self.__tensor_flatten__()))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight(shape={tuple(self.shape)}, dtype={self.dtype}, in_fp8={self.in_fp8})"

    def _values(self) -> Tensor:
        if self.fetch is not None:
            self.fetch()
        if self.precise is None:
            raise StateError(
                "Compiled code needs a weight in high precision that FSDP2 holds in FP8. Call reshard() on the FSDP "
                "modules when leaving FP8, or use reshard_after_forward=True. If torch.autocast opens or closes inside "
                "a sharded module, set param_dtype=torch.bfloat16 in its MixedPrecisionPolicy."
            )
        return self.precise

    def _is_only_renamed(self, op: Any, args: Any) -> bool:
        if op.overloadpacket in (aten.view, aten.as_strided):
            return list(args[1]) == list(self.shape) and (op is aten.view.default or tuple(args[2]) == self.stride())
        return op.overloadpacket in (aten.detach, aten.alias)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if isinstance(first, GatheredWeight) and first._is_only_renamed(op, args):
            return GatheredWeight(first.dtype, **{name: getattr(first, name) for name in cls.__annotations__})
        args, kwargs = tree_map_only(cls, GatheredWeight._values, (args, kwargs or {}))
        return op(*args, **kwargs)


def stack_alike(weights: Sequence[Tensor]) -> bool:
    """Whether the weights can be one operand: of one type, and if they are in FP8 already, of one scale."""
    first = weights[0]
    if len(weights) == 1:
        return True
    if isinstance(first, GatheredWeight) and first.in_fp8:
        return all([isinstance(weight, GatheredWeight) and weight.in_fp8 and weight.stack_agrees for weight in weights])
    return all([weight.dtype == first.dtype and not isinstance(weight, Float8Tensor) for weight in weights])


torch.serialization.add_safe_globals([ShardedWeight])
