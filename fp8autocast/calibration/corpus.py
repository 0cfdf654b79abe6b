"""The one reader of users' text: plain or JSON Lines, read only as far as needed."""

from __future__ import annotations

import codecs
import io
import itertools
import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..errors import FP8Warning
from ..inference.plan import CalibrationError
from ..text import some

MAX_LINE = 1 << 24  # characters in one JSON record; plain lines may be of any length
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MOST_CHARACTERS_PER_TOKEN = 64
_AS_WINDOWS_1252 = "fp8autocast.windows-1252"

Chat = list[dict[str, Any]]


def _as_windows_1252(error: Any) -> tuple[str, int]:
    warnings.warn("Text that is not UTF-8 is read as Windows-1252; see --encoding.", FP8Warning, stacklevel=1)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


def _encoding_of(start: bytes) -> str:
    """By its byte-order mark or its zero bytes. UTF-16 has none of those until its first Latin character."""
    at = max(start.find(0), 0) // 2 * 2
    return json.detect_encoding(start[at : at + 2] if json.detect_encoding(start) == "utf-8" else start)


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """With plain newlines. By default the file is UTF-8, UTF-16 or UTF-32, and a byte that is none is Windows-1252."""
    codecs.register_error(_AS_WINDOWS_1252, _as_windows_1252)
    try:
        with path.open("rb") as raw:
            found = encoding or _encoding_of(raw.peek(4096)[:4096])
            errors = _AS_WINDOWS_1252 if encoding is None and found.startswith("utf-8") else "strict"
            with io.TextIOWrapper(raw, found, errors) as file:
                for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), "")):
                    if "\0" in line or (not number and line.startswith("%PDF-")):
                        raise CalibrationError(f"{path} is not plain text; unpack it, or save it as UTF-8.")
                    yield line.lstrip("\ufeff")  # files joined with `cat` have marks inside
    except (UnicodeError, LookupError) as error:
        raise CalibrationError(f"{path} is not plain text in {found} ({error}); pass the right --encoding.") from None
    except OSError as error:
        raise CalibrationError(f"Cannot read {path}: {error.strerror or error}.") from None


def _is_record(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return line.lstrip().startswith('{"')


def _parsed(line: str, where: str) -> dict[str, Any]:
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
    return record


def _is_message(value: object) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        return False
    return isinstance(value.get("content"), (str, list)) or "tool_calls" in value


def _example_in(record: dict[str, Any], field: str | None, where: str) -> str | Chat:
    if field is None:
        field = "messages" if "messages" in record and not isinstance(record.get("text"), str) else "text"
    if field not in record:
        raise CalibrationError(f"{where} has no field {field!r}, only {some(record) or 'none'}; name one with --field.")
    value = record[field]
    if not (isinstance(value, str) or (isinstance(value, list) and value and all(map(_is_message, value)))):
        raise CalibrationError(
            f"{where} holds a {type(value).__name__} in {field!r}; it needs text, "
            'or a list of messages that each have a "role" and a "content".'
        )
    return value


def _as_text(example: str | Chat, tokenizer: Any, where: str) -> str:
    if isinstance(example, str):
        return example + "\n\n" if example.strip() else ""
    if not getattr(tokenizer, "chat_template", None):
        raise CalibrationError(f'{where} is a chat, but the tokenizer has no chat template; give records a "text".')
    try:
        return tokenizer.apply_chat_template(example, tokenize=False)
    except Exception as error:  # a template may raise anything
        raise CalibrationError(f"{where} does not fit the model's chat template ({error}).") from None


def _numbered(path: Path, field: str | None, encoding: str | None) -> tuple[bool, Iterator[tuple[int, str]]]:
    """Whether the file is JSON Lines, and its lines from the first that is not blank."""
    lines = itertools.dropwhile(lambda numbered: not numbered[1].strip(), enumerate(read_lines(path, encoding), 1))
    first = list(itertools.islice(lines, 1))
    is_json = field is not None or path.suffix.lower() in _JSON_SUFFIXES or any(_is_record(one) for _, one in first)
    return is_json, itertools.chain(first, lines)


def _records(lines: Iterable[tuple[int, str]], path: Path, field: str | None) -> Iterator[tuple[str | Chat, str]]:
    for number, line in lines:
        if line.strip():
            where = f"Line {number} of {path}"
            yield _example_in(_parsed(line, where), field, where), where


def read_examples(path: Path, field: str | None = None, encoding: str | None = None) -> list[str | Chat]:
    """The text or the chat of each JSON record. A plain file is one text."""
    is_json, lines = _numbered(path, field, encoding)
    examples: list[Any] = (
        [one for one, _ in _records(lines, path, field)] if is_json else ["".join(one for _, one in lines)]
    )
    if not any(examples):
        raise CalibrationError(f"{path} is empty; pass a file with text in it.")
    return examples


def read_pieces(
    path: Path, field: str | None = None, encoding: str | None = None, tokenizer: Any = None
) -> Iterator[str]:
    """The text, piece by piece. Records are separated by a blank line, and chats go through the chat template."""
    is_json, lines = _numbered(path, field, encoding)
    if not is_json:
        yield from (line for _, line in lines)
        return
    for example, where in _records(lines, path, field):
        # JSON can spell half a surrogate pair, which tokenizers refuse.
        yield _as_text(example, tokenizer, where).encode("utf-8", "replace").decode().replace("\r\n", "\n")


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
