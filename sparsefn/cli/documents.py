"""Reading what `--data` names: plain text, or records that hold texts, chats or tokens."""

from __future__ import annotations

import contextlib
import csv
import glob
import gzip
import io
import itertools
import json
import lzma
import re
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic_core

from sparsefn.base.optional_imports import import_optional
from sparsefn.cli.records import (
    KNOWN_COLUMNS,
    Document,
    documents_in,
    is_one_document,
    plain_name,
    size_of,
)

MOST_CHARACTERS = 2**24  # of one path, which is more than any calibration reads

_LOADERS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_ROWS_ABOVE_HEADER = 20  # at most, such as a spreadsheet's title
_NOT_SPACE = re.compile(r"\S")


_Records = Iterator[tuple[str, Any]]  # each with where it is in its file


def read_documents(path: Path, column: str | None = None) -> list[Document]:
    """The documents at the start of a file, a saved data set or a folder of files.

    Args:
        column: the column of the records to read. By default it is told by its name.
    """
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Name a file or a folder for --data.")
    documents, size = [], 0
    for document in _documents(path, column):
        documents.append(document)
        if (size := size + size_of(document)) >= MOST_CHARACTERS:
            break
    if not documents:
        raise ValueError(f"{path} holds no text. Name another file for --data.")
    return documents


def _documents(path: Path, column: str | None) -> Iterator[Document]:
    if path.is_dir() and not _is_saved_dataset(path):
        for file in _data_files(path):
            yield from _documents(file, column)
    elif path.is_dir() or _loader_of(path):
        for place, record in _records(path, column):
            try:
                yield from documents_in(record, column)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{path}, {place}: {error}") from None
    elif column is not None:
        raise ValueError(f"{path} is plain text, and has no columns. Leave --column out.")
    elif (text := _start_of(path)).strip():
        yield text


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def _data_files(folder: Path) -> list[Path]:
    """Its files of records, or else its texts. A data set's folder also has a README and the like."""
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and not any(part[0] == "." for part in file.relative_to(folder).parts)
    ]
    records = [f for f in files if _loader_of(f) and not f.name.startswith("dataset_info")]
    return records or [file for file in files if file.suffix.lower() in (".txt", ".md")]


def _loader_of(file: Path) -> str | None:
    suffixes = [suffix for suffix in map(str.lower, file.suffixes) if suffix not in _COMPRESSIONS]
    return _LOADERS.get(suffixes[-1]) if suffixes else None


def _start_of(file: Path) -> str:
    """Its first characters, after any decompression that its name asks for."""
    files = import_optional("fsspec", "transformers").filesystem("file")
    options = {"compression": "infer", "encoding": "utf-8-sig"}
    try:
        with (
            contextlib.suppress(UnicodeDecodeError),
            files.open(str(file.absolute()), "rt", **options) as opened,
        ):
            text: str = opened.read(MOST_CHARACTERS)
            if text.count("\0") <= len(text) / 10:  # UTF-16 may decode, with many NULs
                return text
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise ValueError(f"{file} is truncated or damaged ({error}). Copy it again.") from None
    raise ValueError(f"{file} is not UTF-8 text. Save it as that.")


def _records(path: Path, column: str | None) -> _Records:
    # The JSON and CSV loaders of `datasets` guess types, and refuse rows whose keys differ.
    match _loader_of(path) if path.is_file() else None:
        case "json":
            return _json_records(path)
        case "csv":
            return _csv_records(path, KNOWN_COLUMNS if column is None else {plain_name(column)})
    return _dataset_records(path)


def _json_records(file: Path) -> _Records:
    """Each value of the file: there is one in JSON, and one on each line in JSON Lines."""
    text, decoder, end, line = _start_of(file), json.JSONDecoder(strict=False), 0, 1
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", end, start := found.start())
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise ValueError(f"{file}, line {line}: the JSON is nested too deeply") from None
        except json.JSONDecodeError as error:
            if len(text) < MOST_CHARACTERS or "\n" in text[error.pos :]:
                raise ValueError(
                    f"{file}, line {error.lineno}: this is not JSON ({error.msg}). Mend it, or if "
                    "the file is plain text, end its name with .txt."
                ) from None
            if end:
                return  # we read no further than the middle of this line
            value, end = _without_last(pydantic_core.from_json(text, allow_partial=True)), len(text)
        if isinstance(value, dict):
            value = _table_rows(value) or value
        if isinstance(value, list) and not is_one_document(value):
            yield from ((f"item {at}", item) for at, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, end)


def _table_rows(table: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The records of a table that pandas wrote by columns, as it does by default, or split."""
    names, rows = table.get("columns"), table.get("data")
    if isinstance(names, list) and isinstance(rows, list):
        is_split = all(isinstance(row, list) and len(row) == len(names) for row in rows)
        return [dict(zip(map(str, names), row, strict=True)) for row in rows] if is_split else None
    columns = list(table.values())
    if not all(isinstance(one, dict) and one and all(map(str.isdigit, one)) for one in columns):
        return None
    return [{name: table[name].get(at) for name in table} for one in columns[:1] for at in one]


def _without_last(value: Any) -> Any:
    """A list that was cut off, or a record around one, without the item that is incomplete."""
    if isinstance(value, dict):
        return {key: _without_last(item) for key, item in value.items()}
    return value[:-1] if isinstance(value, list) else value


def _csv_records(file: Path, wanted: set[str]) -> _Records:
    """The rows under the first one that names a `wanted` column, or else under the very first."""
    text = _start_of(file)
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))

    def rows(delimiter: str) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        return ((reader.line_num, row) for row in reader if "".join(row).strip())

    def rank(start: tuple[str, int, list[str]]) -> tuple[bool, int, int]:
        _, at, row = start
        return not wanted.isdisjoint(map(plain_name, row)), -at, len(row)

    starts = [
        (delimiter, at, row)
        for delimiter in ",;\t|"
        for at, (_, row) in enumerate(itertools.islice(rows(delimiter), _ROWS_ABOVE_HEADER))
    ]
    if not starts:
        return
    delimiter, at, header = max(starts, key=rank)
    for line, row in itertools.islice(rows(delimiter), at + 1, None):
        if len(header) == 1:
            row = [delimiter.join(row)]
        if "".join(row[len(header) :]).strip():
            raise ValueError(
                f"{file}, line {line}: it has {len(row)} cells under {len(header)} columns. Put "
                f"each text that holds {delimiter!r} in double quotes."
            )
        if row != header:
            yield f"line {line}", dict(itertools.zip_longest(header, row[: len(header)]))


def _dataset_records(path: Path) -> _Records:
    """The rows of a Parquet file, an Arrow file or a saved data set, read as they are needed."""
    datasets = import_optional("datasets", "transformers")
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # it logs each error that it raises
    try:
        with tempfile.TemporaryDirectory() as cache:
            if path.is_dir():
                rows = datasets.load_from_disk(str(path))
                if isinstance(rows, Mapping):
                    rows = rows["train"] if "train" in rows else next(iter(rows.values()))
            elif _loader_of(path) == "arrow":
                rows = datasets.Dataset.from_file(str(path))
            else:  # not `load_dataset`, which reports each use to the hub
                name, options = glob.escape(str(path.absolute())), {"streaming": True}
                rows = datasets.Dataset.from_parquet(name, "train", cache_dir=cache, **options)
            rows = rows.to_iterable_dataset() if isinstance(rows, datasets.Dataset) else rows
            rows = (
                rows.with_format(None).decode(False) if rows.features else rows
            )  # such as pictures
            yield from ((f"row {at}", row) for at, row in enumerate(rows, 1))
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # it raises those of every library under it
        raise ValueError(
            f"{path} cannot be read as a data set ({str(error)[:200]}). Copy it again."
        ) from error
