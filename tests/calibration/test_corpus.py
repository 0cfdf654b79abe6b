"""Data files as people save them."""

import csv
import gzip
import io
import json
import re
import sys
import types
from pathlib import Path

import pytest

import fp8autocast as fp8
from fp8autocast.calibration import data_files
from fp8autocast.calibration.corpus import first_tokens, read_examples, read_pieces

LINES = ["Grüße, 世界\u2028 🙂", "{braces} and مرحبا"]
TEXTS = ['She said "go", and left;\nthen came back.', "Café [1] “two”"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


def read(folder, name, data, *options):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return "".join(read_pieces(folder / name, *options))


def as_table(delimiter=",", above="", header=("id", "text")):
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows([header, *(row.values() for row in ROWS), ["", ""]])
    return above + out.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", ["plain.txt", "records.jsonl", "records.txt"])
def test_files_as_people_save_them_read_like_clean_ones(encoding, newline, name, tmp_path):
    records = [json.dumps({"id": 1, "text": line}, ensure_ascii=False) for line in LINES]
    first, second = LINES if name == "plain.txt" else records
    (tmp_path / name).write_bytes(newline.join(["", first, "", second, "", ""]).encode(encoding))
    assert "".join(read_pieces(tmp_path / name)) == "\n\n".join(LINES) + "\n\n"


@pytest.mark.parametrize("line", [b"word " * 20 + b"\n", b'{"text": "word word word"}\n'])
def test_a_long_file_is_read_only_as_far_as_needed(line, tmp_path):
    (tmp_path / "long").write_bytes(line * 10_000 + b"\xff\0 damage that is never reached")
    assert first_tokens(read_pieces(tmp_path / "long"), str.split, 1000) == ["word"] * 1000


FILES = {
    "a.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "array": json.dumps(ROWS),
    "a.jsonl.gz": gzip.compress("\n".join(map(json.dumps, ROWS)).encode()),
    "a.csv": as_table(),
    "a.tsv": as_table("\t"),
    "windows.CSV": as_table(";", "sep=;\r\n", ("Id", " Text")).encode("cp1252"),
    "titled.csv": as_table(above="Reviews, all\r\n,\r\n").encode("utf-8-sig"),
    "unicode.csv.gz": gzip.compress(as_table("\t").encode("utf-16")),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_text(name, tmp_path):
    assert read(tmp_path, name, FILES[name]) == "\n\n".join(TEXTS) + "\n\n"


def test_parquet_and_data_sets_do_too(tmp_path):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    parquet.write_table(arrow.Table.from_pylist(ROWS), tmp_path / "train.parquet")
    assert read_examples(tmp_path / "train.parquet", 1000) == TEXTS
    pytest.importorskip("datasets")
    assert read_examples(tmp_path, 1000) == TEXTS


def test_a_data_set_is_streamed_by_name_subset_and_split(monkeypatch):
    def load_dataset(*names, streaming):
        assert names == ("some/set", "raw") and streaming
        return {"train": [{"text": " "}, {"text": "a"}], "test": [{"text": "b"}]}

    monkeypatch.setitem(sys.modules, "datasets", types.SimpleNamespace(load_dataset=load_dataset))
    assert [read_examples(Path(f"some/set:raw{split}"), 1000) for split in ("", ":test")] == [["a"], ["b"]]
    with pytest.raises(fp8.CalibrationError, match="no split 'dev', only 'train', 'test'"):
        read_examples(Path("some/set:raw:dev"), 1000)


@pytest.mark.parametrize("shift", range(4))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_sample_may_end_inside_a_character(encoding, shift, tmp_path):
    text = "a" * shift + "世界 🙂🙂🙂, é\n" * 6000
    assert read(tmp_path, "a.txt", text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Съешь же ещё этих мягких французских булок.\n", "cp1251"),
        ("Zażółć gęślą jaźń, właśnie będę mówił.\n", "cp1250"),
        ("Le café où j\u2019ai déjeuné était à côté.\n", "cp1252"),
        ("café, thé", "cp1252"),
        ('<meta charset="windows-1252"> A page about a café.\n', "utf-8"),
        ("日本語の文章をここに書いています。\n", "shift_jis"),
        ("A ação não é tão fácil, coração.\n", "utf-8"),
    ],
)
@pytest.mark.parametrize("count", [1, 20])
def test_an_encoding_is_never_guessed_wrongly(text, encoding, count, tmp_path):
    data = (text := text * count).encode(encoding)
    assert read(tmp_path, "a.txt", data, None, encoding) == text
    try:
        assert read(tmp_path, "a.txt", data) == text
    except fp8.CalibrationError as error:
        assert "--encoding" in str(error) and encoding != "utf-8"


@pytest.fixture
def tokenizer():
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    template = (
        "{% for one in tools or [] %}({{ one.name }}){% endfor %}{% for one in messages %}<{{ one.role }}>"
        "{{ one.content if one.content is string }}{% for call in one.tool_calls or [] %}"
        "{% for name, value in call.function.arguments.items() %}"
        "{{ name }}={{ value }}{% endfor %}{% endfor %}{% endfor %}"
    )
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)


def turns(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


CALL, SHAREGPT = {"name": "tide", "arguments": '{"port": "Brest"}'}, ("from", "value")
PARTS = [{"type": "image_url", "image_url": {}}, {"type": "text", "text": "Q"}]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "P", "messages": turns(("user", PARTS), ("assistant", "A"))}, "<user>Q<assistant>A"),
        (
            {"system": "S", "conversations": turns(("human", "Q"), ("gpt", "A"), keys=SHAREGPT)},
            "<system>S<user>Q<assistant>A",
        ),
        (
            {"instruction": "Q", "input": "I", "output": "A", "history": [["q", "a"]]},
            "<user>q<assistant>a<user>Q\nI<assistant>A",
        ),
        ({"prompt": "Q", "completion": " A"}, "Q A\n\n"),
        ({"prompt": turns(("user", "Q")), "completion": turns(("assistant", "A"))}, "<user>Q<assistant>A"),
        (
            {
                "tools": [{"name": "tide"}],
                "messages": [{"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]}],
            },
            "(tide)<assistant>port=Brest",
        ),
        (
            {
                "tools": '[{"name": "tide"}]',
                "conversations": turns(("function_call", json.dumps(CALL)), ("observation", "4 m"), keys=SHAREGPT),
            },
            "(tide)<assistant>port=Brest<tool>4 m",
        ),
    ],
)
def test_each_form_of_record_reaches_the_template_whole(record, expected, tokenizer, tmp_path):
    assert read(tmp_path, "a.jsonl", json.dumps(record), None, None, tokenizer) == expected


def test_a_template_gets_the_form_of_content_that_it_prints(tokenizer, tmp_path):
    record, tokenizer.chat_template = (
        json.dumps({"messages": turns(("user", "Q"))}),
        "{{ messages[0].content[0].text }}",
    )
    assert read(tmp_path, "a.jsonl", record, None, None, tokenizer) == "Q"
    tokenizer.chat_template = "{{ messages[0].role }}"
    with pytest.raises(fp8.CalibrationError, match=r"Line 1 .*its text is left out"):
        read(tmp_path, "a.jsonl", record, None, None, tokenizer)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": " "}', "Line 2 .* has no text in 'text'"),
        ("a.jsonl", json.dumps({"messages": turns(("user", PARTS[:1]))}), "Line 1 .* has no text in 'messages'"),
        ("a.json", '[{"text": "a"}, {"text": null}]', "Record 2 .* has no text"),
        ("a.json", '[{"text": "a"},\n{"text": "b', "Record 2 .* cut short"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "goes on after its array"),
        ("a.json", '[{"text": "' + "a\n" * 600, "Record 1 .* over 1000 characters"),
        ("a.jsonl", '{"text": "' + "a" * 1000, "Line 1 .* limit of 1000"),
        ("a.csv", "id,body\n1,a", "no column 'text'.* under 'id,body'"),
        ("a.csv", "id,text\n1,a\n2,b, c", "Line 3 .* 3 cells under 2 titles"),
        ("a.csv", 'id,text\n1,"a', "Line 2 .* not valid CSV"),
        ("a.txt", "The ferry leaves at dawn.\0\n" + "and so on\n" * 50, "not plain text"),
        ("a.txt.gz", gzip.compress(b"words " * 50, mtime=0)[:-9], "Cannot read"),
        ("a.parquet", b"PAR1", "as Parquet|needs pyarrow"),
    ],
    ids=lambda value: re.sub(r"\W", "", str(value))[:16],
)
def test_bad_data_is_named_with_its_place(name, data, message, tmp_path, monkeypatch):
    monkeypatch.setattr(data_files, "MAX_RECORD", 1000)
    with pytest.raises(fp8.CalibrationError, match=message):
        read(tmp_path, name, data)


@pytest.mark.parametrize(("name", "start", "row"), [("a.json", "[", '{"text": "a b"},'), ("a.csv", "text\n", "a b\n")])
def test_arrays_and_tables_are_read_only_as_far_as_needed(name, start, row, tmp_path, monkeypatch):
    monkeypatch.setattr(data_files, "MAX_RECORD", 1000)
    (tmp_path / name).write_bytes((start + row * 50_000).encode() + b"\xff\0")
    assert first_tokens(read_pieces(tmp_path / name), str.split, 1000) == ["a", "b"] * 500


def test_the_limit_counts_what_is_unpacked(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"words\n" * 10_000))
    with pytest.raises(fp8.CalibrationError, match="over the limit of 1,000"):
        read_examples(tmp_path / "a.txt.gz", 1000)
