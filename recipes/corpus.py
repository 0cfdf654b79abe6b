"""Text to train on, as UTF-8 bytes: the user's files, or files that are installed on the machine."""

from __future__ import annotations

import codecs
import hashlib
import itertools
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

MAX_TEXT_BYTES = 1 << 30
MAX_INSTALLED_FILE = 200_000  # longer ones are mostly generated tables
HELD_OUT_SHARE = 0.05
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Python decodes a byte that is not UTF-8 to U+DC80 to U+DCFF. Windows-1252 is the likeliest meaning.
STRAY_BYTES = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(128, 256)}


class Refusal(Exception):
    """The run cannot go ahead as asked. The message says why, and what to do."""


class Corpus(NamedTuple):
    train: bytes
    held_out: bytes


def _guess_encoding(data: bytes) -> str | None:
    for mark, name in MARKS.items():
        if data.startswith(mark):
            return name
    even, odd = data[0:4096:2], data[1:4096:2]
    for name, high, low in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if high.count(0) > len(high) / 2 and low.count(0) < len(low) / 10:
            return name
    return None


def read_text(path: Path, encoding: str | None = None, limit: int = MAX_TEXT_BYTES, used: int = 0) -> bytes:
    """UTF-8 with plain newlines, however the file was saved. Earlier files have `used` part of the limit."""
    name, room = repr(str(path)), limit - used
    try:
        with path.open("rb") as file:
            too_long = path.stat().st_size > room or len(data := file.read(room + 1)) > room
        if too_long:
            raise Refusal(f"With {name} the text is over the limit of {limit:,} bytes; pass a part of it.")
        encoding = encoding or _guess_encoding(data)
        text = data.decode(encoding) if encoding else data.decode("utf-8", "surrogateescape")
    except OSError as error:
        raise Refusal(f"Cannot read {name}: {error.strerror}. Pass text files.") from error
    except (UnicodeError, LookupError) as error:
        raise Refusal(f"Cannot read {name} as {encoding!r}: {error}. Pass the right --encoding.") from error
    if "\0" in text or text.startswith("%PDF-"):
        raise Refusal(f"{name} is not plain text; unpack it or save it as text first.")
    if re.search("[\udc80-\udcff]", text):
        print(f"{name} is not all UTF-8; reading the rest as Windows-1252 (see --encoding).", file=sys.stderr)
        text = text.translate(STRAY_BYTES)
    if not text.strip("\ufeff \t\r\n"):
        raise Refusal(f"{name} is empty; pass a file with text in it.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").encode()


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
