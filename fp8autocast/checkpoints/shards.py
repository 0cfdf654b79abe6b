"""Reads and writes safetensors shards a tensor at a time. The library's own writer wants a whole shard in memory."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from ..text import library
from .layout import INDEX, SINGLE_SHARD, CheckpointError, Spec, as_bytes, checksum

MAX_JSON_BYTES = 32 << 20
MAPPED_BYTES = 16 << 20  # read through one mapping, whose pages stay in memory until it ends
NAMED_WEIGHTS = "transformers_weights"  # a setting of a config
_DIFFUSERS_SHARD = "diffusion_pytorch_model.safetensors"
_IN_ORDER_OF_CHOICE = SINGLE_SHARD, INDEX, f"{_DIFFUSERS_SHARD}.index.json", _DIFFUSERS_SHARD
_TYPE_NAMES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64", torch.bool: "BOOL"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"},
    **{torch.float8_e8m0fnu: "F8_E8M0"},
}
_TYPES = {name: dtype for dtype, name in _TYPE_NAMES.items()}


class Entry(NamedTuple):
    """Tensors that are made together, only when their turn comes."""

    specs: dict[str, Spec]
    make: Callable[[], Sequence[Tensor | None]]

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs.values())

    def tensors(self) -> dict[str, Tensor]:
        return dict(zip(self.specs, [tensor.contiguous() for tensor in self.make() if tensor is not None], strict=True))


def require_safetensors() -> Any:
    return library("safetensors", "A checkpoint", CheckpointError)


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise CheckpointError(f"{path.name} is missing; copy the whole folder.")
    return path


def read_json(path: Path) -> dict[str, Any]:
    if (size := _existing(path).stat().st_size) > MAX_JSON_BYTES:
        raise CheckpointError(f"{path.name} has {size} bytes; the limit is {MAX_JSON_BYTES}.")
    try:
        contents = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path.name} is damaged or cut short ({error}).") from None
    if not isinstance(contents, dict):
        raise CheckpointError(f"{path.name} holds a {type(contents).__name__}, not a JSON object.")
    return contents


def _files_in(index: Path) -> list[Path]:
    if not isinstance(homes := read_json(index).get("weight_map"), dict):
        raise CheckpointError(f"{index.name} has no weight_map.")
    for name in homes.values():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise CheckpointError(f"{index.name} names {name!r}, which is not a .safetensors file in the folder.")
    return [_existing(index.with_name(name)) for name in sorted(set(homes.values()))]


def weight_files(folder: Path, config: dict[str, Any]) -> list[Path]:
    """Those that `from_pretrained` would read."""
    named = config.get(NAMED_WEIGHTS)
    if named is None:
        found = next((folder / name for name in _IN_ORDER_OF_CHOICE if (folder / name).exists()), None)
    elif str(named).endswith((".safetensors", ".safetensors.index.json")) and not _leaves_folder(Path(named)):
        found = _existing(folder / named)
    else:
        raise CheckpointError(f"its config's {NAMED_WEIGHTS} is {named!r}, which is no safetensors file in the folder.")
    if found is None:
        raise CheckpointError(
            f"it has no safetensors weights: {SINGLE_SHARD} or {INDEX} is missing; copy the whole folder."
        )
    return _files_in(found) if found.suffix == ".json" else [found]


def _leaves_folder(path: Path) -> bool:
    return path.is_absolute() or ".." in path.parts


class Shards:
    """The files' tensors under a prefix. Opening a shard parses its whole header, so one stays open for many reads."""

    def __init__(self, paths: Sequence[Path], prefix: str = "") -> None:
        self.specs: dict[str, Spec] = {}
        self.homes: dict[str, Path] = {}
        self._open: tuple[Path, Any] | None = None
        self._bytes_read, self._prefix = 0, prefix
        for path in paths:
            with self._reading(path) as file:
                for name in [key.removeprefix(prefix) for key in file.keys() if key.startswith(prefix)]:  # noqa: SIM118
                    if self.homes.setdefault(name, path) != path:
                        raise CheckpointError(f"{name!r} is in both {self.homes[name].name} and {path.name}.")
                    part = file.get_slice(prefix + name)
                    if part.get_dtype() not in _TYPES:
                        raise CheckpointError(f"{name!r} has the type {part.get_dtype()}, which is not supported.")
                    self.specs[name] = Spec(_TYPES[part.get_dtype()], tuple(part.get_shape()))
        self.close()

    @contextlib.contextmanager
    def _reading(self, path: Path) -> Iterator[Any]:
        safetensors = require_safetensors()
        try:
            if self._open is None or self._open[0] != path or self._bytes_read > MAPPED_BYTES:
                self.close()
                self._open = path, safetensors.safe_open(path, "pt")
            yield self._open[1]
        except CheckpointError:
            raise
        except (safetensors.SafetensorError, RuntimeError, ValueError, TypeError, OverflowError) as error:
            raise CheckpointError(f"{path.name} is damaged or cut short ({error}).") from None

    def view(self, name: str) -> Tensor:
        """On the file's own pages. Copy what is to last, since the file may change."""
        with self._reading(self.homes[name]) as file:
            self._bytes_read += self.specs[name].nbytes
            return file.get_tensor(self._prefix + name)

    def close(self) -> None:
        self._open, self._bytes_read = None, 0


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


def _write_entry(file: BinaryIO, entry: Entry, offsets: dict[str, int]) -> dict[str, int]:
    tensors = {name: tensor.cpu() for name, tensor in entry.tensors().items()}
    for name, tensor in tensors.items():
        file.seek(offsets[name])
        file.write(as_bytes(tensor))
    return {name: checksum(tensor) for name, tensor in tensors.items()}


def _write_shard(path: Path, entries: list[Entry]) -> dict[str, int]:
    (header, offsets), checksums = _header(entries), dict[str, int]()
    with path.open("xb") as file:
        file.write(header)
        for entry in entries:
            checksums |= _write_entry(file, entry, offsets)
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
    # Without an index, vLLM would read any other safetensors file too, such as an extra head.
    if len(shards) == 1 and not any(folder.glob("*.safetensors")):
        return _write_shard(folder / SINGLE_SHARD, entries)
    checksums: dict[str, int] = {}
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        written = _write_shard(folder / name, shard)
        checksums |= written
        homes |= dict.fromkeys(written, name)
    write_json(
        folder / INDEX, {"metadata": {"total_size": sum(entry.nbytes for entry in entries)}, "weight_map": homes}
    )
    return checksums
