"""What a checkpoint's folder holds: file names, and tensors' names and shapes."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import FP8Error
from ..formats import E4M3
from ..inference.frozen import FrozenModule
from ..kernels.enums import TILE
from ..nn.layers import named_modules
from ..tensor.encoding import BLOCKWISE, STATIC, Encoded

FORMAT_VERSION = 1
CONFIG, MANIFEST = "config.json", "fp8autocast.json"
SINGLE_SHARD, INDEX = "model.safetensors", "model.safetensors.index.json"


class CheckpointError(FP8Error, ValueError):
    """A checkpoint cannot be written or read. No folder and no model has changed."""


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> Spec:
        return cls(tensor.dtype, tuple(tensor.shape))

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def on_meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"


ONE_SCALE = Spec(torch.float32, (1,))


def dotted(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def is_wide_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def main_dtype(specs: Mapping[str, Spec]) -> torch.dtype:
    """The type of the largest tensor in high precision."""
    wide = [spec for name, spec in specs.items() if is_wide_float(spec.dtype) and "_scale" not in name]
    return max(wide, key=lambda spec: spec.nbytes).dtype if wide else torch.float32


def scale_name(weight: str, field: str) -> str:
    """`field` is its name beside a layer's `weight`. A stack of experts has its own name in front."""
    if f".{weight}".endswith(".weight"):
        return weight.removesuffix("weight") + field
    return f"{weight}_{field.removeprefix('weight_')}"


def encoded_specs(
    weight: str, shape: tuple[int, ...], scheme: str, scales: tuple[str, str], transposed: bool
) -> dict[str, Spec]:
    """The tensors that stand for one weight, in the order of Encoded's fields. `shape` is as the file has it."""
    specs = {weight: Spec(E4M3.dtype, shape)}
    if scheme == STATIC:
        return specs | dict.fromkeys(scales, ONE_SCALE)
    *stack, rows, columns = shape
    by_row = (1, columns) if transposed else (rows, 1)
    grid = (-(-rows // TILE), -(-columns // TILE)) if scheme == BLOCKWISE else by_row
    return specs | {scales[0]: Spec(torch.float32, (*stack, *grid))}


def flipped(encoded: Encoded, transposed: bool) -> Encoded:
    """Between [experts, out, in] and the order of a stack that is stored transposed."""
    return Encoded(encoded.weight.mT, encoded.weight_scale.mT, None) if transposed else encoded


def as_bytes(tensor: Tensor) -> memoryview:
    return (
        tensor.detach().contiguous().view(-1).view(torch.uint8).cpu().numpy().data
        if tensor.numel()
        else memoryview(b"")
    )


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(as_bytes(tensor), zlib.crc32(str(Spec.of(tensor)).encode()))


def config_checksum(config: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(config, sort_keys=True).encode())


class Tied(NamedTuple):
    """One parameter or buffer, and every place that holds it. A file has it once."""

    tensor: Tensor
    places: dict[str, tuple[nn.Module, str]]  # by full name

    def replace(self, values: Tensor, only: str | None = None) -> None:
        """In all its places, or in one."""
        if isinstance(self.tensor, nn.Parameter):
            values = nn.Parameter(values, self.tensor.requires_grad)
        for module, attribute in self.places.values() if only is None else [self.places[only]]:
            setattr(module, attribute, values)


def tensors_of(model: nn.Module) -> list[Tied]:
    """All that a checkpoint stands for. A frozen weight is there as it was before, without its scales."""
    found: dict[int, Tied] = {}
    for path, module in named_modules(model):
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise CheckpointError(f"Module {path!r} has extra state, which safetensors cannot hold; make it a buffer.")
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None or name in module._non_persistent_buffers_set:
                continue
            is_frozen = isinstance(module, FrozenModule) and module._is_frozen_buffer(name)
            if not is_frozen or name in module._parameters:
                tied = found.setdefault(id(tensor), Tied(getattr(module, name) if is_frozen else tensor, {}))
                tied.places[dotted(path, name)] = module, name
    return list(found.values())
