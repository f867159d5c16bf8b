"""Rows of plain data that print, show in a notebook and save as JSON or CSV."""

from __future__ import annotations

import csv
import html
import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sparsefn.base.outputs import FileKind, PathLike, head, replacing_file

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_NAME_COLUMN = "name (sparsefn)"  # which also marks the file as ours


class Table(dict[str, dict[str, Any]]):
    """A dict of rows by name, each a dict of plain values. Every analysis returns one.

    It prints as aligned columns, shows as HTML in a notebook, and saves as JSON or CSV.

    Args:
        rows: a mapping from each row's name to its values by column, or such pairs.
        title: a line to show above the rows.
        summary: figures for the whole table, shown below the rows.

    Attributes:
        title: the title.
        summary: the figures for the whole table, as a dict.

    >>> table = sf.Table({"fc.weight": {"bits": 4}}, "Layers", {"bytes": 512})
    >>> table["fc.weight"]["bits"], table.column("bits"), table.summary
    (4, {'fc.weight': 4}, {'bytes': 512})
    """

    def __init__(
        self,
        rows: Mapping[str, dict[str, Any]] | Iterable[tuple[str, dict[str, Any]]] = (),
        title: str = "",
        summary: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(rows)
        self.title, self.summary = title, dict(summary or {})

    def column(self, key: str) -> dict[str, Any]:
        """Picks one column.

        Args:
            key: the column's name.

        Returns:
            Its values by row name. Rows that lack the column are left out.

        >>> sf.Table({"a": {"bits": 4}, "b": {}}).column("bits")
        {'a': 4}
        """
        return {name: row[key] for name, row in self.items() if key in row}

    def to_json(self) -> str:
        """Returns the `title`, `summary` and `rows` as strict JSON, with null for NaN and infinity.

        >>> import json
        >>> json.loads(sf.Table({"a": {"error": float("nan")}}).to_json())["rows"]
        {'a': {'error': None}}
        """
        whole = {"title": self.title, "summary": self.summary, "rows": self}
        return json.dumps(json.loads(json.dumps(whole), parse_constant=lambda _: None), indent=1)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Writes the table in the format that the file's suffix names.

        `.json`, or a name that says no format, gives what `to_json` returns. `.csv` and `.tsv` give
        the rows for a spreadsheet, without the title and the summary. There, numbers keep all their
        digits, NaN and infinity are empty cells, and text that a spreadsheet would turn into a
        formula, a date or another number starts with an apostrophe.

        Args:
            path: the file to write.
            overwrite: replace a file that is not a saved table.

        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     sf.Table({"fc.weight": {"bits": 4}}).save(path := pathlib.Path(folder, "t.csv"))
        ...     path.read_text("utf-8-sig").splitlines()
        ['name (sparsefn),bits', 'fc.weight,4']
        """
        delimiter = _DELIMITERS.get(Path(path).suffix.lower())
        with replacing_file(path, _SAVED_TABLE, overwrite=overwrite) as draft:
            if delimiter is None:
                draft.write_text(self.to_json(), "utf-8")
                return
            rows = json.loads(self.to_json())["rows"]
            keys = _column_names(rows)
            lines = [[_NAME_COLUMN, *keys], *([n, *map(row.get, keys)] for n, row in rows.items())]
            # Excel reads UTF-8 only after a byte order mark.
            with draft.open("w", encoding="utf-8-sig", newline="") as file:
                writer = csv.writer(file, delimiter=delimiter)
                writer.writerows(map(_spreadsheet_cell, line) for line in lines)

    def cells(self) -> list[list[str]]:
        """Returns the heading and then each row, as the text that is printed.

        >>> sf.Table({"fc": {"kept_weights": 2048}}).cells()
        [['', 'kept weights'], ['fc', '2,048']]
        """
        keys = _column_names(self)
        body = [[name, *(cell(row.get(key)) for key in keys)] for name, row in self.items()]
        return [["", *(key.replace("_", " ") for key in keys)], *body]

    def __repr__(self) -> str:
        cells = self.cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells if self]
        return "\n".join(filter(None, [self.title, *lines, self._footer()]))

    def _repr_html_(self) -> str:
        heading, *body = ([html.escape(text) for text in row] for row in self.cells())
        rows = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in body)
        return (
            f"<table><caption>{html.escape(self.title)}</caption>"
            f"<tr><th>{'</th><th>'.join(heading)}</th></tr>{rows}</table>"
            f"<p>{html.escape(self._footer())}</p>"
        )

    def _footer(self) -> str:
        return "; ".join(f"{k.replace('_', ' ')}: {cell(v)}" for k, v in self.summary.items())


def cell(value: Any) -> str:
    """A value as a person reads it. Long lists are only counted."""
    if isinstance(value, bool | str):
        return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))
    if isinstance(value, int) or (isinstance(value, float) and 1e4 <= abs(value) < math.inf):
        return f"{value:,.0f}"
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, list | tuple):
        short = len(value) <= 6 and not any(isinstance(item, list) for item in value)
        return ", ".join(map(cell, value)) if short else f"({len(value)} values)"
    if isinstance(value, dict):
        return ", ".join(f"{key}: {cell(item)}" for key, item in value.items())
    return "" if value is None else str(value)


def _column_names(rows: Mapping[str, Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for row in rows.values() for key in row))


def _spreadsheet_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    formula = re.match(r"[\t\r\n]|\s*[=+\-@]", value)
    numeric = re.fullmatch(r"\s*\.?\d[\d\s.,:/%eE+-]*", value)  # such as 007, 1e5, 2:4 or 1-2
    shown_as_written = re.fullmatch(r"(0|[1-9]\d{0,10})(\.\d*[1-9])?", value)
    return f"'{value}" if formula or (numeric and not shown_as_written) else value


def _is_saved_table(path: Path) -> bool:
    start = head(path, 2**16).decode("utf-8-sig", "replace")
    as_json = re.match(r'\{\s+"title": ".*",\r?\n "summary": \{', start)
    return bool(as_json) or start.startswith(_NAME_COLUMN)


_SAVED_TABLE = FileKind("a table that sparsefn wrote", _is_saved_table, (".json", *_DELIMITERS))
