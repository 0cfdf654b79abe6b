"""The one reader of users' data: from a file or a data set to examples, text or tokens."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..inference.plan import CalibrationError
from .data_files import Records, read_records
from .examples import FIELDS, Chat, as_text, example_in

_MOST_CHARACTERS_PER_TOKEN = 64


def _examples(path: Path, field: str | None, encoding: str | None) -> Iterator[tuple[str, str | Chat]]:
    for where, record in read_records(path, [field] if field else FIELDS, encoding, field is not None):
        yield where, example_in(record, field, where) if where else record


def up_to(limit: int, records: Records, path: Path) -> Records:
    """For readers that hold everything. A file's size says little where it is compressed."""
    size = 0
    for where, record in records:
        if (size := size + len(str(record))) > limit:
            raise CalibrationError(f"{path} is over the limit of {limit:,} characters; pass a part of it.")
        yield where, record


def read_examples(path: Path, limit: int, field: str | None = None, encoding: str | None = None) -> list[str | Chat]:
    """The text or the chat of each record. A plain file is one text."""
    found: list[Any] = list(up_to(limit, _examples(path, field, encoding), path))
    if not found:
        raise CalibrationError(f"{path} is empty; pass a file with text in it.")
    return [piece for _, piece in found] if found[0][0] else ["".join(piece for _, piece in found)]


def read_pieces(
    path: Path, field: str | None = None, encoding: str | None = None, tokenizer: Any = None
) -> Iterator[str]:
    """The text, piece by piece. Records are separated by a blank line, and chats go through the chat template."""
    lacks_template = tokenizer is not None and not getattr(tokenizer, "chat_template", None)
    for where, example in _examples(path, field, encoding):
        if lacks_template and isinstance(example, Chat) and example.needs_template:
            raise CalibrationError(f'{where} is a chat, but the tokenizer has no chat template; give records a "text".')
        yield as_text(example, tokenizer, "\n\n" if where else "", where)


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
