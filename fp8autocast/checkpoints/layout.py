"""What an exported folder holds: file names, tensor names and shapes, and the config that engines read."""

from __future__ import annotations

import json
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import FP8Error
from ..formats import E4M3
from ..inference.encoding import STATIC, Encoded
from ..nn.base import weight_of
from ..nn.layers import named_modules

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

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"


ONE_SCALE = Spec(torch.float32, (1,))


def dotted(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def layer_specs(name: str, layer: nn.Module, scheme: str) -> dict[str, Spec]:
    """In the order of Encoded's fields."""
    outputs, inputs = weight_of(layer).shape
    scales = (ONE_SCALE, ONE_SCALE) if scheme == STATIC else (Spec(torch.float32, (outputs, 1)),)
    specs = Spec(E4M3.dtype, (outputs, inputs)), *scales
    return {dotted(name, field): spec for field, spec in zip(Encoded._fields, specs, strict=False)}


def quantization_config(scheme: str, ignore: Iterable[str], kv_cache: bool) -> dict[str, Any]:
    def arguments(strategy: str) -> dict[str, Any]:
        return {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy, "dynamic": strategy == "token"}

    weights, inputs = ("tensor", "tensor") if scheme == STATIC else ("channel", "token")
    group = {"targets": ["Linear"], "weights": arguments(weights), "input_activations": arguments(inputs)}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": list(ignore),
        "config_groups": {"group_0": group},
        "kv_cache_scheme": arguments("tensor") if kv_cache else None,
    }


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


def plain_tensors(model: nn.Module, frozen: Collection[nn.Module]) -> list[Tied]:
    """All that a checkpoint stores unchanged."""
    found: dict[int, Tied] = {}
    frozen = set(frozen)
    for path, module in named_modules(model):
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise CheckpointError(f"Module {path!r} has extra state, which safetensors cannot hold; make it a buffer.")
        left_out = module._non_persistent_buffers_set | set(Encoded._fields if module in frozen else ())
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in left_out:
                found.setdefault(id(tensor), Tied(tensor, {})).places[dotted(path, name)] = module, name
    return list(found.values())
