"""Calibration text: plain or JSON Lines, in any Unicode encoding, read only as far as needed."""

from __future__ import annotations

import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ..inference.plan import CalibrationError
from ..text import some

MAX_LINE = 1 << 24  # characters in one JSON record; plain lines may be of any length
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MOST_CHARACTERS_PER_TOKEN = 64


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as raw:
            # By byte-order mark, or by where the zero bytes of UTF-16 and UTF-32 fall.
            encoding = json.detect_encoding(raw.peek(4)[:4])
            with io.TextIOWrapper(raw, encoding) as file:
                while line := file.readline(MAX_LINE):
                    if "\0" in line:
                        raise UnicodeError("it holds zero bytes")
                    yield line.lstrip("\ufeff")  # files joined with `cat` have marks inside
    except UnicodeError as error:
        raise CalibrationError(f"{path} is not UTF-8 or UTF-16 text ({error}); save it as UTF-8.") from None
    except OSError as error:
        raise CalibrationError(f"Cannot read {path}: {error.strerror or error}.") from None


def _is_record(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return line.lstrip().startswith('{"')


def _field_of(line: str, field: str, where: str) -> str:
    if len(line) >= MAX_LINE:
        raise CalibrationError(f"{where} is longer than the limit of {MAX_LINE} characters; split the record.")
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise CalibrationError(
            f"{where} is not valid JSON ({error}); JSON Lines has one object on each line."
        ) from None
    if not isinstance(record, dict):
        raise CalibrationError(f"{where} holds a {type(record).__name__}; JSON Lines has one object on each line.")
    if field not in record:
        raise CalibrationError(f"{where} has no field {field!r}, only {some(record) or 'none'}; name one with --field.")
    if not isinstance(record[field], str):
        raise CalibrationError(f"{where} holds a {type(record[field]).__name__} in {field!r}; --field must name text.")
    # JSON can spell half a surrogate pair, which tokenizers refuse.
    return record[field].encode("utf-8", "replace").decode().replace("\r\n", "\n")


def read_pieces(path: Path, field: str | None = None) -> Iterator[str]:
    """The text, piece by piece. Records are separated by a blank line."""
    lines = itertools.dropwhile(lambda numbered: not numbered[1].strip(), enumerate(_lines(path), 1))
    first = next(lines, None)
    if first is None:
        return
    is_json = field is not None or path.suffix.lower() in _JSON_SUFFIXES or _is_record(first[1])
    for number, line in itertools.chain([first], lines):
        if not is_json:
            yield line
        elif line.strip() and (text := _field_of(line, field or "text", f"Line {number} of {path}")).strip():
            yield text + "\n\n"


def first_tokens(pieces: Iterable[str], tokenize: Callable[[str], list[int]], count: int) -> list[int]:
    """At most `count` tokens, from little more text than that takes."""
    text, remaining, wanted = io.StringIO(), iter(pieces), 4 * count
    while True:
        while text.tell() < wanted and (piece := next(remaining, None)) is not None:
            text.write(piece)
        tokens = tokenize(text.getvalue()[:wanted])
        # More than `count`, because the last token may be cut short.
        if len(tokens) > count or text.tell() < wanted or wanted > _MOST_CHARACTERS_PER_TOKEN * count:
            return tokens[:count]
        wanted += wanted // 2
