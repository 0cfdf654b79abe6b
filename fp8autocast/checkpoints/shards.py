"""Writes safetensors shards a layer at a time. The library's own writer wants a whole shard in memory."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .layout import INDEX, SINGLE_SHARD, CheckpointError, Spec, as_bytes, checksum

_TYPE_NAMES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64", torch.bool: "BOOL"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"},
}


class Entry(NamedTuple):
    """Tensors that are made together, only when their turn comes."""

    specs: dict[str, Spec]
    make: Callable[[], Sequence[Tensor | None]]

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs.values())


def write_json(path: Path, contents: Any) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")


def _header(entries: list[Entry]) -> tuple[bytes, dict[str, int]]:
    """The start of the file, and where each tensor goes. The widest types come first, which aligns them all."""
    specs = sorted(
        (item for entry in entries for item in entry.specs.items()), key=lambda item: -item[1].dtype.itemsize
    )
    ends = list(itertools.accumulate((spec.nbytes for _, spec in specs), initial=0))
    table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for at, (name, spec) in enumerate(specs):
        if spec.dtype not in _TYPE_NAMES:
            raise CheckpointError(f"{name!r} is {spec}, a type that safetensors cannot hold; cast it.")
        table[name] = {"dtype": _TYPE_NAMES[spec.dtype], "shape": spec.shape, "data_offsets": ends[at : at + 2]}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + ends[at] for at, (name, _) in enumerate(specs)}


def _write_shard(path: Path, entries: list[Entry]) -> dict[str, int]:
    (header, offsets), checksums = _header(entries), {}
    with path.open("xb") as file:
        file.write(header)
        for entry in entries:
            for name, tensor in zip(entry.specs, [one.cpu() for one in entry.make() if one is not None], strict=True):
                file.seek(offsets[name])
                file.write(as_bytes(tensor))
                checksums[name] = checksum(tensor)
    return checksums


def write_shards(folder: Path, entries: list[Entry], max_shard_bytes: int) -> dict[str, int]:
    """Returns each tensor's checksum."""
    shards: list[list[Entry]] = []
    room = 0
    for entry in entries:
        if not shards or entry.nbytes > room:
            shards.append([])
            room = max_shard_bytes
        shards[-1].append(entry)
        room -= entry.nbytes
    if len(shards) == 1:
        return _write_shard(folder / SINGLE_SHARD, entries)
    checksums: dict[str, int] = {}
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        written = _write_shard(folder / name, shard)
        checksums |= written
        homes |= dict.fromkeys(written, name)
    write_json(folder / INDEX, {"metadata": {"total_size": sum(one.nbytes for one in entries)}, "weight_map": homes})
    return checksums
