"""Text to train on, as UTF-8 bytes: the user's files, or files that are installed on the machine."""

from __future__ import annotations

import hashlib
import itertools
import os
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

MAX_TEXT_BYTES = 1 << 30
MAX_INSTALLED_FILE = 200_000  # longer ones are mostly generated tables
HELD_OUT_SHARE = 0.05


class Refusal(Exception):
    """The run cannot go ahead as asked. The message says why, and what to do."""


class Corpus(NamedTuple):
    train: bytes
    held_out: bytes


def read_text(path: Path, encoding: str | None = None, limit: int = MAX_TEXT_BYTES, used: int = 0) -> bytes:
    """UTF-8 with plain newlines, however the file was saved. Earlier files have `used` part of the limit."""
    # Here, since they bring torch, which a study's parent process does without.
    from fp8autocast import CalibrationError
    from fp8autocast.calibration.corpus import read_pieces

    text = bytearray()
    try:
        for piece in read_pieces(path, encoding=encoding):
            text += piece.encode()
            if used + len(text) > limit:
                raise Refusal(f"With {str(path)!r} the text is over the limit of {limit:,} bytes; pass a part of it.")
    except CalibrationError as error:
        raise Refusal(str(error)) from None
    if not text.strip():
        raise Refusal(f"{str(path)!r} is empty; pass a file with text in it.")
    return bytes(text)


def read_texts(paths: Iterable[Path], encoding: str | None = None) -> list[bytes]:
    documents: list[bytes] = []
    for path in paths:
        documents.append(read_text(path, encoding, MAX_TEXT_BYTES, sum(map(len, documents))))
    return documents


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _walk(root: Path, wanted: Callable[[str], bool]) -> Iterator[tuple[bytes, str]]:
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name not in ("__pycache__", "site-packages", "dist-packages")]
        for path in (os.path.join(folder, name) for name in names if wanted(name)):
            yield _digest(os.fsencode(path.removeprefix(str(root)))), path


def _read_installed(name: str) -> bytes:
    path = Path(name)
    try:
        return path.read_text("utf-8").encode() if path.stat().st_size <= MAX_INSTALLED_FILE else b""
    except (OSError, UnicodeError):
        return b""


def installed(roots: Iterable[Path], wanted: Callable[[str], bool], size: int) -> list[bytes]:
    """About `size` bytes of files with wanted names, or all there are: the same sample on every call."""
    paths = [path for _, path in sorted(itertools.chain.from_iterable(_walk(root, wanted) for root in set(roots)))]
    documents: dict[bytes, None] = {}
    with ThreadPoolExecutor(8) as pool:
        for start in range(0, len(paths), 64):
            documents |= dict.fromkeys(filter(None, pool.map(_read_installed, paths[start : start + 64])))
            if sum(map(len, documents)) >= size:
                break
    return list(documents)


def is_python(name: str) -> bool:
    return name.endswith(".py")


def standard_library(size: int = 16 << 20) -> list[bytes]:
    return installed([Path(sysconfig.get_path("stdlib"))], is_python, size)


def split(documents: Iterable[bytes]) -> Corpus:
    """Drops repeated documents and holds out whole ones; with too few for that, the end of the text."""
    shuffled = sorted(set(documents), key=_digest)
    text = b"".join(shuffled)
    size = round(len(text) * HELD_OUT_SHARE)
    wanted = len(text) - size
    boundary = min(itertools.accumulate(map(len, shuffled)), key=lambda end: abs(end - wanted), default=0)
    cut = boundary if abs(boundary - wanted) <= size / 2 else wanted
    return Corpus(text[:cut], text[cut:])
