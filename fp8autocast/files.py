"""Files that appear whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


def regular(path: PathLike) -> Path:
    """Where `path` leads. Reading a pipe could hang, and replacing a device would destroy it, so both raise OSError."""
    try:
        target = Path(os.path.realpath(path))
    except ValueError as error:
        raise OSError(errno.EINVAL, str(error), os.fspath(path)) from None
    if (os.path.exists(path) and not os.path.isfile(path)) or target.is_dir():
        raise OSError(errno.EINVAL, "It is not a regular file", os.fspath(path))
    return target


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Writes beside `path`, which changes only once the new file is complete and on disk."""
    target = regular(path)
    temporary = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with temporary.open("xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def writing(path: PathLike, error_type: type[Exception]) -> Iterator[BinaryIO]:
    """`replacing`, with any failure of the file system raised as the caller's own error."""
    try:
        with replacing(path) as file:
            yield file
    except OSError as error:
        raise error_type(f"Cannot write {path}: {error.strerror or error}. Any earlier file is unchanged.") from error
