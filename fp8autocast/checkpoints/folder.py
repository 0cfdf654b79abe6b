"""An output folder that appears whole or not at all."""

from __future__ import annotations

import contextlib
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from ..files import PathLike
from .layout import CheckpointError


def require_vacant(folder: PathLike) -> Path:
    if not isinstance(folder, (str, os.PathLike)) or not os.fspath(folder):
        raise CheckpointError(f"folder={folder!r} is not valid; pass the path of a new or empty folder.")
    try:
        target = Path(folder).resolve()
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise CheckpointError(f"{folder} exists and is not an empty folder; remove it, or name another.")
        above = _nearest_above(target)
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"Cannot write {folder}: {error}.") from error
    # The finished folder is renamed into place, which cannot replace a mount point such as a container's volume.
    if os.path.ismount(target):
        raise CheckpointError(f"{folder} is a mount point; name a folder inside it, such as {target / 'model'}.")
    if not above.is_dir() or not os.access(above, os.W_OK | os.X_OK):
        raise CheckpointError(f"Cannot write {folder}: {above} is not a writable folder.")
    return target


def _nearest_above(target: Path) -> Path:
    return next(parent for parent in target.parents if parent.exists())


@contextlib.contextmanager
def _owning(staging: Path) -> Iterator[None]:
    """Removes the folder at the end. The system releases the lock of a process that is killed."""
    lock = filelock.FileLock(staging.with_suffix(".lock"))
    lock.acquire(timeout=0)
    try:
        yield
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)


def _staging_folder(target: Path) -> Path:
    """A new one. Those that killed runs left for the same target are removed."""
    above, start = _nearest_above(target), f".{target.name[:50]}."
    for left in above.glob(f"{glob.escape(start)}{'[0-9a-f]' * 8}.*"):
        if left.suffix in (".tmp", ".lock"):
            with contextlib.suppress(OSError), _owning(left.with_suffix(".tmp")):  # a Timeout, if its run is alive
                pass
    return above / f"{start}{secrets.token_hex(4)}.tmp"


@contextlib.contextmanager
def appearing_whole(target: Path) -> Iterator[Path]:
    try:
        with _owning(staging := _staging_folder(target)):
            staging.mkdir()
            yield staging
            _move_into_place(staging, target)
    except OSError as error:
        raise CheckpointError(f"Cannot write {target}: {error.strerror or error}. Nothing was written.") from error


def _move_into_place(staging: Path, target: Path) -> None:
    for path in filter(Path.is_file, staging.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    target.parent.mkdir(parents=True, exist_ok=True)
    was_current = target.exists() and target.samefile(".")
    staging.rename(target)  # fails if someone has filled it meanwhile
    if was_current:
        os.chdir(target)
