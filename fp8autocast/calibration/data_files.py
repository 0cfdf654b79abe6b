"""Users' data as lines of text or as records, read only as far as it is needed."""

from __future__ import annotations

import contextlib
import csv
import gzip
import io
import itertools
import json
import math
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import charset_normalizer

from ..inference.plan import CalibrationError
from ..text import library, one_line, some

MAX_RECORD = 1 << 24  # characters; plain lines may be of any length
SAMPLE_BYTES, HEADER_ROWS = 1 << 16, 20  # in which the encoding, and a table's header, are looked for
_ENCODINGS = [
    *("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"),
    *(f"cp{page}" for page in (*range(1250, 1257), 932, 949, 950)),  # Windows'
]
_DATA_SET = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]*){0,2}")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")

Records = Iterator[tuple[str, Any]]  # each with its place, for errors


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield io.BufferedReader(file, SAMPLE_BYTES)  # type: ignore[type-var]
    except (OSError, EOFError, zlib.error) as error:
        raise CalibrationError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _encoding_of(sample: bytes, path: Path) -> str:
    """Guesses between code pages are often wrong, so of those only Windows-1252 is believed."""
    if len(sample) == SAMPLE_BYTES:  # it must end between two characters
        step = 4 if b"\0" in sample else 1
        sample = sample[: next((at for at in range(SAMPLE_BYTES - 4, 0, -step) if sample[at] in b"\0\n ,"), None)]
    matches = charset_normalizer.from_bytes(
        sample, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    # Almost any bytes decode as UTF-16, but then without white space.
    names = [
        match.could_be_from_charset
        for match in matches
        if match.bom or {*"\n "} & {*str(match)} or "utf_16" not in match.encoding
    ]
    if b"\0" not in sample and any("utf_8" in aliases for aliases in names):
        return "utf_8"
    if believed := [
        encoding for best in names[:1] for encoding in best if encoding.startswith(("utf_16", "utf_32", "cp1252"))
    ]:
        return believed[0]
    if b"\0" in sample or not names:
        raise CalibrationError(f"{path} is not plain text; unpack it, or save it as UTF-8.")
    raise CalibrationError(f"{path} is not Unicode; pass its --encoding, such as cp1252 or {names[0][0]}.")


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """With plain newlines. A line longer than MAX_RECORD comes in parts."""
    with _opened(path) as raw:
        encoding = encoding or _encoding_of(raw.peek(SAMPLE_BYTES)[:SAMPLE_BYTES], path)
        try:
            file = io.TextIOWrapper(raw, encoding)
            for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD), "")):
                if "\0" in line or (not number and line.startswith("%PDF-")):
                    raise CalibrationError(f"{path} is not plain text; unpack it, or save it as UTF-8.")
                yield line.lstrip("\ufeff")  # files joined with `cat` have marks inside
        except (UnicodeError, LookupError) as error:
            raise CalibrationError(f"{path} is not text in {encoding} ({error}); pass the right --encoding.") from None


def _too_long(where: str) -> CalibrationError:
    return CalibrationError(f"{where} is longer than the limit of {MAX_RECORD} characters; split the record.")


def _json_lines(lines: Iterable[str], path: Path) -> Records:
    for number, line in enumerate(lines, 1):
        where = f"Line {number} of {path}"
        if len(line) >= MAX_RECORD:
            raise _too_long(where)
        try:
            yield from [(where, json.loads(line))] if line.strip() else ()
        except (ValueError, RecursionError) as error:
            raise CalibrationError(
                f"{where} is not valid JSON ({error}); write one object on each line, or an array of objects."
            ) from None


def _json_array(lines: Iterator[str], path: Path) -> Records:
    """An item at a time, since `json.load` would read the whole file."""
    text = next(filter(str.strip, lines))
    at, number = text.index("[") + 1, 1
    while not text.startswith("]", at := _BETWEEN_ITEMS.match(text, at).end()):  # type: ignore[union-attr]
        where = f"Record {number} of {path}"
        try:
            record, at = json.JSONDecoder().raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            more = "".join(itertools.islice(lines, 1 + text.count("\n", at)))  # doubling keeps the time linear
            if not more or len(text) - at > MAX_RECORD:
                reason = getattr(error, "msg", error)
                raise CalibrationError(
                    f"{where} is not valid JSON ({reason}), is cut short, or has over {MAX_RECORD} characters."
                ) from None
            text, at = text[at:] + more, 0
        else:
            yield where, record
            number += 1
    if text[at + 1 :].strip() or any(map(str.strip, lines)):
        raise CalibrationError(f"{path} goes on after its array has ended; write one array, or JSON Lines of objects.")


def _table(lines: Iterator[str], path: Path, columns: Collection[str]) -> Records:
    """The header is the first row that names a wanted column, and shows the delimiter. Titles may stand above."""
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    top, wanted = list(itertools.islice(lines, HEADER_ROWS)), {column.lower(): column for column in columns}
    delimiters = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
    for above, delimiter in itertools.product(range(len(top)), delimiters):
        header = [
            wanted.get(column.strip().lower(), column) for column in next(csv.reader([top[above]], delimiter=delimiter))
        ]
        if not set(header).isdisjoint(columns):
            break
    else:
        first = next(filter(str.strip, top), "").strip()[:80]
        raise CalibrationError(f"{path} is CSV with no column {some(columns)}, under {first!r}; name one with --field.")
    rows = csv.reader(itertools.chain(top[above + 1 :], lines), delimiter=delimiter, strict=True)
    try:
        for row in filter(lambda cells: "".join(cells).strip(), rows):
            where = f"Line {above + 1 + rows.line_num} of {path}"
            if "".join(row[len(header) :]).strip():
                raise csv.Error(f"it has {len(row)} cells under {len(header)} titles; quote those with {delimiter!r}")
            yield where, dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise CalibrationError(f"Line {above + 1 + rows.line_num} of {path} is not valid CSV: {error}.") from None


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the fields of all the others too."""
    if isinstance(value, dict):
        return {name: _without_nulls(entry) for name, entry in value.items() if entry is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _from_arrow(rows: Callable[[], Iterable[Any]], path: Path, kind: str) -> Records:
    try:
        for number, row in enumerate(rows(), 1):
            yield f"Record {number} of {path}", _without_nulls(row)
    except CalibrationError:
        raise
    except Exception as error:  # pyarrow, datasets and the hub's client each have their own
        raise CalibrationError(f"Cannot read {path} as {kind} ({one_line(error)}).") from error


def _parquet(path: Path) -> Iterator[Any]:
    parquet = library("pyarrow.parquet", "Parquet", CalibrationError)
    with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for batch in file.iter_batches(64, use_threads=False):
            yield from batch.to_pylist()


def _data_set(path: Path) -> Iterator[Any]:
    """A row that is only blank text is left out, since sets such as WikiText have a row for each line."""
    name, subset, split = (str(path), "", "") if path.is_dir() else (*path.as_posix().split(":"), "", "")[:3]
    datasets = library("datasets", "A data set", CalibrationError)
    splits = datasets.load_dataset(name, subset or None, streaming=True)
    if (split := split or ("train" if "train" in splits else next(iter(splits)))) not in splits:
        raise CalibrationError(f"{name} has no split {split!r}, only {some(splits)}.")
    return (row for row in splits[split] if list(row) != ["text"] or (row["text"] or "").strip())


def _begins_json(line: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', line))


def read_records(path: Path, columns: Collection[str], encoding: str | None, must_have_fields: bool) -> Records:
    """A table needs one of the `columns`. Each record of a plain text file is a line, and has no place."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    is_file_name = suffix in (".txt", ".md", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
    if path.is_dir() or (not (is_file_name or path.exists()) and _DATA_SET.fullmatch(path.as_posix())):
        return _from_arrow(
            lambda: _data_set(path), path, "a data set, which a directory or a name that is no file must be"
        )
    if suffix == ".parquet":
        return _from_arrow(lambda: _parquet(path), path, "Parquet")
    lines = read_lines(path, encoding)
    if suffix in (".csv", ".tsv"):
        return _table(lines, path, columns)
    top = list(itertools.islice(lines, 1))
    while top and not top[-1].strip() and len(top) < SAMPLE_BYTES and (line := next(lines, "")):
        top.append(line)
    first, lines = "".join(top), itertools.chain(top, lines)
    if must_have_fields or suffix in (".json", ".jsonl", ".ndjson") or _begins_json(first):
        return (_json_array if first.lstrip().startswith("[") else _json_lines)(lines, path)
    return (("", line) for line in itertools.dropwhile(str.isspace, lines))
