"""A frozen weight in a `state_dict`: its FP8 bytes under its own name, and its scales beside them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..formats import E4M3
from ..nn.tensors import is_distributed, local_part
from ..tensor.frozen import FrozenTensor, as_parameter


def is_whole(weight: Any) -> bool:
    return type(weight) is FrozenTensor and not weight.is_part


def is_in_fp8(module: Any, name: str) -> bool:
    return (weight := module._parameters.get(name)) is not None and type(local_part(weight)) is FrozenTensor


def placed_like(local: Tensor, like: Any) -> Tensor:
    """As a DTensor, if `like` is one. FSDP2 shards frozen weights by their first dimension."""
    if not is_distributed(like):
        return local
    whole = torch.empty(len(like), *local.shape[1:], device="meta")
    return type(like).from_local(local, like.device_mesh, like.placements, shape=whole.shape, stride=whole.stride())


def _own_rows(whole: Any, like: Any) -> Any:
    """This rank's part of a tensor that is sharded as `like` is."""
    for dim, placement in enumerate(like.placements):
        if placement.is_shard():
            size = -(-len(whole) // like.device_mesh.size(dim))
            whole = whole[like.device_mesh.get_local_rank(dim) * size :][:size]
    return whole


def _on_own_storage(tensor: Tensor) -> Tensor:
    """The same memory. Siblings lie in one storage, and writers of safetensors would drop all but one as tied."""
    storage, start = tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize
    if tensor.is_meta or not tensor.is_contiguous() or storage.nbytes() == tensor.nbytes:
        return tensor.detach()
    return tensor.new_empty(0).set_(storage[start : start + tensor.nbytes], 0, tensor.shape, tensor.stride())


def save_weight(module: Any, name: str, state: dict[str, Any], key: str) -> None:
    if not is_in_fp8(module, name):
        del state[f"{key}_scale"]
        return
    weight = getattr(module, name)
    if is_whole(weight) and not weight.is_meta:  # it may have been moved without its module
        module._buffers[f"{name}_scale"] = weight.scale
    state[key] = placed_like(_on_own_storage(local_part(weight).fp8_data), weight)  # type: ignore[attr-defined]
    state[f"{key}_scale"] = _on_own_storage(module._buffers[f"{name}_scale"])


def _scale_key(state: dict[str, Any], key: str) -> str:
    """Exports in blocks have the other name."""
    return f"{key}_scale_inv" if f"{key}_scale_inv" in state else f"{key}_scale"


def why_unfit(module: Any, name: str, state: dict[str, Any], key: str) -> str | None:
    data, scale = state.get(key), state.get(_scale_key(state, key))
    if data is None and scale is None:
        return None
    if isinstance(data, Tensor) and data.dtype != E4M3.dtype:
        return f"{key} is {data.dtype}, but it is frozen in FP8; load before quantising."
    if not (isinstance(data, Tensor) and isinstance(scale, Tensor)):
        return f"{key} and {key}_scale load only together; open other tools' FP8 files with fp8autocast.load."
    weight: Any = module._parameters[name]
    needed = (len(weight), *local_part(weight).fp8_data.shape[1:]), tuple(module._buffers[f"{name}_scale"].shape)  # type: ignore[attr-defined]
    if (found := (tuple(data.shape), tuple(scale.shape))) != needed:
        return f"size mismatch for {key}: it and its scales have the shapes {found}, and this model needs {needed}."
    return None


def load_weight(module: Any, name: str, state: dict[str, Any], key: str, assign: bool) -> None:
    """It takes both tensors out of the state, which is torch's own copy."""
    data, scale, weight = state.pop(key).detach(), state.pop(_scale_key(state, key)).detach(), getattr(module, name)
    old: Any = local_part(weight)
    scale = scale.float() if assign else module._buffers[f"{name}_scale"].copy_(scale)
    new = old.replaced(data=local_part(data), scale=scale)
    if is_distributed(weight):
        rows = _own_rows(
            old.replaced(data=torch.empty(data.shape, dtype=data.dtype, device="meta"), scale=scale), weight
        )
        new = rows.replaced(data=new.fp8_data if is_distributed(data) else _own_rows(data, weight))
    if assign:
        module._parameters[name] = as_parameter(placed_like(new.mapped(Tensor.contiguous), weight))
        module._buffers[f"{name}_scale"] = scale
    else:
        old.store(*new.stored())
