import csv
import gzip
import json

import datasets
import pandas
import pytest

from sparsefn.cli import documents
from sparsefn.cli.documents import read_documents
from sparsefn.cli.records import Chat

TEXTS = ['one, "two"\nthree', "2020-01-01", "né"]
ROWS = [{"id": at, "text": text} for at, text in enumerate(TEXTS)]
MESSAGES = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]


def as_csv(file, rows, delimiter=","):
    with file.open("w", newline="", encoding="utf-8-sig") as opened:
        writer = csv.DictWriter(opened, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        for row in rows:
            writer.writerow({k: json.dumps(v) if type(v) is list else v for k, v in row.items()})


def lines(rows):
    return "\n".join(map(json.dumps, rows))


WRITERS = {
    "a.json": lambda file, rows: file.write_text(json.dumps(rows, indent=1)),
    "wrapped.json": lambda file, rows: file.write_text(json.dumps({"v": "one", "data": rows})),
    "columns.json": lambda file, rows: pandas.DataFrame(rows).to_json(file),
    "split.json": lambda file, rows: pandas.DataFrame(rows).to_json(file, orient="split"),
    "lines.json": lambda file, rows: file.write_text(lines(rows)),
    "a.jsonl.gz": lambda file, rows: file.write_bytes(gzip.compress(lines(rows).encode())),
    "a.csv": as_csv,
    "semicolons.csv": lambda file, rows: as_csv(file, rows, ";"),
    "a.tsv": lambda file, rows: as_csv(file, rows, "\t"),
    "a[1].parquet": lambda file, rows: datasets.Dataset.from_list(rows).to_parquet(file),
    "saved": lambda file, rows: datasets.Dataset.from_list(rows).save_to_disk(file),
    "splits": lambda file, rows: datasets.DatasetDict(
        test=datasets.Dataset.from_list(rows[:1]), train=datasets.Dataset.from_list(rows)
    ).save_to_disk(file),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_file_gives_its_texts_and_its_chats(name, tmp_path):
    for rows, wanted in ((ROWS, TEXTS), ([{"messages": MESSAGES}] * 2, [Chat(MESSAGES)] * 2)):
        (file := tmp_path / str(len(rows)) / name).parent.mkdir()
        WRITERS[name](file, rows)
        assert read_documents(file) == wanted


@pytest.mark.parametrize(
    "record",
    [
        MESSAGES,
        {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]},
        {"instruction": "Why?", "input": "", "output": "So."},
        {"Prompt": MESSAGES[:1], "completion": MESSAGES[1:]},
        {"messages": [{**MESSAGES[0], "tool_calls": None}, MESSAGES[1]], "text": None},
        {"chat": [{**m, "content": [{"type": "image"}, {"text": m["content"]}]} for m in MESSAGES]},
    ],
)
def test_the_usual_shapes_of_a_chat_are_one_chat(record, tmp_path):
    (tmp_path / "a.jsonl").write_text(lines([record]))
    assert read_documents(tmp_path / "a.jsonl") == [Chat(MESSAGES)]


@pytest.mark.parametrize("name", ["data.jsonl", "data.ndjson", "DATA.JSON"])
def test_json_lines_give_their_text(name, tmp_path):
    text = '\ufeff{"text": "a\u2028b"}\r\n\r\n{"text": ""}\n{"id": 1, "text": "é"}'
    (tmp_path / name).write_bytes(text.encode())
    assert read_documents(tmp_path / name) == ["a\u2028b", "é"]


def test_a_column_is_guessed_only_if_no_other_holds_words(tmp_path):
    (file := tmp_path / "a.csv").write_text("stars,review\n5,Fine\n")
    assert read_documents(file) == ["Fine"]
    file.write_text("author,review\nAda,Fine\n")
    with pytest.raises(ValueError, match=r"a\.csv, line 2: .*'author', 'review'.*--column"):
        read_documents(file)
    assert read_documents(file, "Review") == ["Fine"]
    with pytest.raises(ValueError, match="none is 'body'"):
        read_documents(file, "body")


def test_a_folder_gives_its_data_files_in_order(tmp_path):
    (tmp_path / "data").mkdir()
    for name, text in (("data/b.jsonl", '"b"'), ("data/a.jsonl", '"a"'), ("README.md", "About")):
        (tmp_path / name).write_text(text)
    assert read_documents(tmp_path) == ["a", "b"]


@pytest.mark.parametrize("name", ["a.json", "wrapped.json", "lines.json"])
def test_only_the_start_of_a_large_file_is_read(name, tmp_path, monkeypatch):
    texts = [f"text {at}" for at in range(100)]
    WRITERS[name](tmp_path / name, [{"text": text} for text in texts])
    monkeypatch.setattr(documents, "MOST_CHARACTERS", 333)
    found = read_documents(tmp_path / name)
    assert 5 < len(found) < 30
    assert found == texts[: len(found)]


def test_a_stray_nul_does_not_make_text_binary(tmp_path):
    (tmp_path / "text.txt").write_text("scraped\0 from a page")
    assert read_documents(tmp_path / "text.txt") == ["scraped\0 from a page"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *(("a.txt", "words".encode(e), "not UTF-8") for e in ("utf-16", "utf-16-le", "utf-32-be")),
        ("a.txt", b" \n", "holds no text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": b}\n', "line 2: this is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"id": 2}\n', "line 2: of the columns 'id'"),
        ("a.csv", b"id,text\n1,one, two\n", "line 2: it has 3 cells under 2 columns"),
        ("a.parquet", b"PAR1 cut", "cannot be read as a data set"),
        ("a.jsonl.gz", gzip.compress(b'"a"\n' * 99, mtime=0)[:-9], "truncated"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.* {message}"):
        read_documents(tmp_path / name)
