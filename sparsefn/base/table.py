"""Rows of plain data that print, show in a notebook and save as JSON."""

from __future__ import annotations

import html
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sparsefn.base.outputs import replacing_file


class Table(dict[str, dict[str, Any]]):
    """A dict of rows by name, each a dict of plain values.

    Attributes:
        summary: figures for the whole.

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
        return {name: row[key] for name, row in self.items() if key in row}

    def to_json(self) -> str:
        """Strict JSON: what is not finite becomes null."""
        whole = {"title": self.title, "summary": self.summary, "rows": self}
        return json.dumps(json.loads(json.dumps(whole), parse_constant=lambda _: None), indent=1)

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing_file(Path(path)) as draft:
            draft.write_text(self.to_json(), "utf-8")

    def cells(self) -> list[list[str]]:
        """The heading and then each row, as text."""
        keys = list(dict.fromkeys(key for row in self.values() for key in row))
        body = [[name, *(cell(row.get(key)) for key in keys)] for name, row in self.items()]
        return [["", *(key.replace("_", " ") for key in keys)], *body]

    def __repr__(self) -> str:
        cells = self.cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells if self]
        return "\n".join(filter(None, [self.title, *lines, self._footer()]))

    def _repr_html_(self) -> str:
        head, *body = ([html.escape(text) for text in row] for row in self.cells())
        rows = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in body)
        return (
            f"<table><caption>{html.escape(self.title)}</caption>"
            f"<tr><th>{'</th><th>'.join(head)}</th></tr>{rows}</table>"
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
