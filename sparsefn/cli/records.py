"""What a record of a data file holds: a text, a chat or tokens. The names of its columns tell."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sparsefn.base.validation import format_names

_CHATS = ("messages", "conversations", "conversation", "chat")
_QUESTIONS = ("prompt", "instruction", "question", "input")
_ANSWERS = ("completion", "response", "answer", "output", "chosen")
_LAST_RESORT = ("content", "sentence", "input_ids")
KNOWN_COLUMNS = {"text", *_CHATS, *_QUESTIONS, *_ANSWERS, *_LAST_RESORT}
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


class Chat(NamedTuple):
    """Messages as a chat template takes them."""

    messages: list[dict[str, Any]]


Document = str | Chat | list[int]


def size_of(document: Document) -> int:
    """About the number of its characters."""
    if isinstance(document, Chat):
        return sum(len(str(message["content"])) for message in document.messages)
    return len(document) if isinstance(document, str) else 4 * len(document)


def documents_in(record: Any, column: str | None) -> Iterator[Document]:
    """The documents in a value of any shape."""
    if isinstance(record, Mapping):
        yield from _in_columns({plain_name(key): x for key, x in record.items()}, column)
    elif _is_empty(record):
        return
    elif not isinstance(record, list):
        yield _text(record)
    elif not is_one_document(record):
        for item in record:
            yield from documents_in(item, column)
    elif isinstance(record[0], int):
        yield record
    else:
        yield Chat(list(map(_message, record)))


def _in_columns(row: dict[str, Any], column: str | None) -> Iterator[Document]:
    filled = {name: value for name, value in row.items() if not _is_empty(value)}

    def cells(names: Sequence[str]) -> list[Any]:
        return [filled[name] for name in names if name in filled]

    def whole(name: str) -> Iterator[Document]:
        is_encoded = name in _CHATS and isinstance(row[name], str) and row[name].startswith("[")
        return documents_in(_chat_in_cell(row[name]) if is_encoded else row[name], None)

    words = list(filter(_is_words, filled.values()))
    inner = [x for x in filled.values() if isinstance(x, list) and isinstance(x[0], Mapping | list)]
    if column is not None:
        if plain_name(column) in row:
            return whole(plain_name(column))
    elif names := [name for name in ("text", *_CHATS) if name in filled]:
        return whole(names[0])
    elif cells(_QUESTIONS) or cells(_ANSWERS):
        asked = _said("system", cells(["system"])) + _said("user", cells(_QUESTIONS))
        return iter([Chat(asked + _said("assistant", cells(_ANSWERS)[:1]))])
    elif names := [name for name in _LAST_RESORT if name in filled]:
        return whole(names[0])
    elif not filled or not KNOWN_COLUMNS.isdisjoint(row):
        return iter([])  # its text is empty
    if len(inner) == 1:  # such as {"data": [...]}
        return documents_in(inner[0], column)
    only = words or [value for value in filled.values() if isinstance(value, str | list)]
    if column is None and len(only) == 1 and (words or len(row) == 1):
        return documents_in(only[0], None)
    problem = "it is not clear which holds the text" if column is None else f"none is {column!r}"
    raise ValueError(f"of the columns {format_names(row, 12)}, {problem}. Name it with --column.")


def _chat_in_cell(cell: str) -> Any:
    try:
        return json.loads(cell, strict=False)
    except ValueError:
        raise ValueError("its messages are not JSON. Save the chats as JSON or Parquet.") from None


def _said(role: str, parts: list[Any]) -> list[dict[str, Any]]:
    """The messages for the cells of one speaker, which may hold messages already."""
    if parts and isinstance(parts[0], list) and _is_message(parts[0][0]):
        return list(map(_message, parts[0]))
    return [{"role": role, "content": "\n\n".join(map(_text, parts))}] if parts else []


def is_one_document(items: list[Any]) -> bool:
    is_tokens = all(type(item) is int for item in items)
    return bool(items) and (is_tokens or all(map(_is_message, items)))


def _is_message(item: Any) -> bool:
    return isinstance(item, Mapping) and ("role" in item or {"from", "value"} <= item.keys())


def _message(item: Mapping[str, Any]) -> dict[str, Any]:
    """With ShareGPT's names translated, and without the nulls that a table fills missing keys with."""
    given = {key: value for key, value in item.items() if value is not None}
    role = plain_name(given.pop("role", None) or given.pop("from", "user"))
    content = given.pop("content", None) or given.pop("value", None) or given.pop("text", "")
    return {**given, "role": _ROLES.get(role, role), "content": _text(content)}


def _text(value: Any) -> str:
    """A cell as text. Of a message in parts, the pictures and sounds are left out."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(_text, value)))
    if isinstance(value, Mapping):
        return _text(value.get("text") or "")
    return str(value).encode(errors="replace").decode()  # no tokenizer takes half a surrogate pair


def _is_words(value: Any) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value))


def _is_empty(value: Any) -> bool:
    is_nan = isinstance(value, float) and value != value
    return value is None or is_nan or value == [] or (isinstance(value, str) and not value.strip())


def plain_name(name: Any) -> str:
    return str(name).strip().lower()
