"""The .npz of scaling state: `format_version`, and an array named LAYER/DIRECTION/FIELD for each field of each meta."""

from __future__ import annotations

import io
import tokenize
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ..errors import MetaError
from ..files import PathLike, regular, writing
from ..kernels.enums import BACKWARD_SLOTS, FORWARD_SLOTS
from ..text import some
from .meta import FIELDS, Arrays, check_form, validated

FORMAT_VERSION = 1
DIRECTIONS = {"scaling_fwd": FORWARD_SLOTS, "scaling_bwd": BACKWARD_SLOTS}
MAX_BYTES = 2 << 30  # of all arrays; 1,000 layers with the default history take 20 MB
MAX_HEADER = 4096  # numpy writes 128 bytes
Expected = Callable[[Collection[str]], Collection[str]]
Contents = dict[str, dict[str, Arrays]]  # by layer, then direction

_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, OSError),
    *(ValueError, TypeError, SyntaxError, RuntimeError, OverflowError),
)


def write_archive(contents: Contents, path: PathLike) -> None:
    arrays = {"format_version": np.array(FORMAT_VERSION)}
    for layer, directions in contents.items():
        for direction, fields in directions.items():
            arrays |= {f"{layer}/{direction}/{field}": array for field, array in fields.items()}
    if (size := sum(array.nbytes + 128 for array in arrays.values())) > MAX_BYTES:
        raise MetaError(f"Cannot write {path}: {size} bytes are over the limit of {MAX_BYTES}; lower amax_history_len.")
    with writing(path, MetaError) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


def _header(member: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    start = io.BytesIO(member.read(MAX_HEADER))  # numpy would read as much as the header says it needs
    read = npy.read_array_header_1_0 if npy.read_magic(start) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(start)
    return shape, dtype


def _read(archive: zipfile.ZipFile, name: str, field: str | None, slots: int) -> np.ndarray:
    """Checks the declared shape and type before anything is allocated."""
    with archive.open(name) as member:
        shape, dtype = _header(member)
        if field is not None:
            check_form(field, shape, dtype, slots)
        elif shape != () or dtype.kind not in "iu":
            raise MetaError(f"format_version has shape {shape} and type {dtype}; expected one integer.")
        member.seek(0)
        array = npy.read_array(member, allow_pickle=False)
        if member.read(1):  # reaching the end also verifies the checksum
            raise MetaError(f"{name!r} is longer than its header says.")
        return array


def _members(archive: zipfile.ZipFile, expected: Expected | None) -> dict[str, dict[str, list[str]]]:
    names = archive.namelist()
    if "format_version.npy" not in names:
        raise MetaError("it has no format_version, so save_meta did not write it.")
    version = int(_read(archive, "format_version.npy", None, 0))
    if version != FORMAT_VERSION:
        remedy = "upgrade fp8autocast" if version > FORMAT_VERSION else "no release wrote that"
        raise MetaError(f"its format version is {version}, and this release reads {FORMAT_VERSION}; {remedy}.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise MetaError(f"it holds {some(sorted(repeated))} twice.")
    if (size := sum(info.file_size for info in archive.infolist())) > MAX_BYTES:
        raise MetaError(f"it declares {size} bytes of arrays; the limit is {MAX_BYTES}.")
    members: dict[str, dict[str, list[str]]] = {}
    for name in names:
        parts = name.removesuffix(".npy").rsplit("/", 2)
        if len(parts) == 3 and parts[1] in DIRECTIONS and parts[2] in FIELDS and name.endswith(".npy"):
            members.setdefault(parts[0], {direction: [] for direction in DIRECTIONS})[parts[1]].append(parts[2])
        elif name != "format_version.npy":
            raise MetaError(f"it holds an unknown array, {name!r}.")
    remedy, layers = "convert the model as it was when the file was saved.", expected and expected(members)
    if layers is not None and (missing := set(layers) - set(members)):
        raise MetaError(f"it has no state for layer {some(sorted(missing))}; {remedy}")
    if layers is not None and (extra := set(members) - set(layers)):
        raise MetaError(f"it has state for {some(sorted(extra))}, which the model has not converted; {remedy}")
    return members


def _meta(archive: zipfile.ZipFile, layer: str, direction: str, fields: list[str]) -> Arrays:
    slots, prefix = DIRECTIONS[direction], f"{layer}/{direction}"
    try:
        if missing := [field for field in FIELDS if field not in fields]:
            raise MetaError(f"{', '.join(missing)} is missing.")
        return validated({field: _read(archive, f"{prefix}/{field}.npy", field, slots) for field in fields}, slots)
    except MetaError as error:
        raise MetaError(f"in {prefix!r}, {error}") from None


def read_archive(path: PathLike, expected: Expected | None = None) -> Contents:
    """The whole file, checked. It must hold exactly the layers that `expected` names, given those that it has."""
    try:
        file = regular(path).open("rb")
    except OSError as error:
        raise MetaError(f"Cannot load {path}: {error.strerror}. Pass a file that save_meta wrote.") from error
    try:
        with file, zipfile.ZipFile(file) as archive:
            if any(info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for info in archive.infolist()):
                raise MetaError("it uses a compression that numpy does not write.")
            return {
                layer: {direction: _meta(archive, layer, direction, fields) for direction, fields in directions.items()}
                for layer, directions in _members(archive, expected).items()
            }
    except MetaError as error:
        raise MetaError(f"Cannot load {path}: {error}") from None
    except _DAMAGE as error:
        raise MetaError(
            f"Cannot load {path}: it is damaged, cut short or not an .npz file ({error!r:.200})."
        ) from error
