"""What `sparsefn compress` says of the folder that it wrote."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sparsefn.base.table import Table
from sparsefn.base.validation import format_names
from sparsefn.cli import other_texts, slimming
from sparsefn.cli.quality import Tally
from sparsefn.formats.compressed import Compressed
from sparsefn.models.weights import all_weights

_SIZES = ("bytes", "bits", "sparsity")
_UNSELECTED = "the recipe does not select it"
_LISTS = {"float": "Left in float", "notes": "Notes"}

Notes = dict[str, str]
"""A sentence for each of some weights."""


def weight_notes(
    model: Any, leaves: Mapping[str, Any], known: Mapping[str, str]
) -> tuple[Notes, Notes]:
    """Why each matrix that is left alone is so, and what there is to say of the others."""
    alone = [name for name in all_weights(model) if not isinstance(leaves[name], Compressed)]
    floats = {name: known.get(name, _UNSELECTED).removeprefix("in float: ") for name in alone}
    return floats, {name: note for name, note in known.items() if not note.startswith("in float: ")}


def summary_table(
    out: Path,
    tally: Tally,
    sizes: Sequence[Mapping[str, Any]],
    facts: Mapping[str, Any],
    notes: tuple[Notes, Notes],
    written: Table,
) -> Table:
    """A row for the dense model and one for the folder. `written` is what the export returned."""
    figures, (before, after) = tally.row(), ({key: one[key] for key in _SIZES} for one in sizes)
    distances = {key: figures[key] for key in ("kl", "top_token_agreement")}
    rows = {
        "before": {"perplexity": figures["dense_perplexity"], **before},
        "after": {"perplexity": figures["perplexity"], **after, **distances},
    }
    lists = {"float": _by_text(notes[0]), "notes": _by_text(notes[1], written.column("note"))}
    own: dict[str, Any] = {
        key: written.summary[key] for key in ("loads_in", "types", "note") if key in written.summary
    }
    return Table(rows, f"Wrote {out}", {**facts, **own, **lists})


def described(table: Table) -> str:
    """The summary for a person: the rows, and then a line for each reason."""
    facts = table.summary
    lines = [
        repr(Table(table, table.title)),
        *slimming.described(facts),
        f"Calibrated on {_calibration(facts)}. The rows are for {facts['test_windows']} more windows "
        f"of {facts['text']}, with the {'file' if 'types' in facts else 'folder'} reloaded.",
        *other_texts.described(facts),
        _where_it_loads(facts),
    ]
    for key, heading in _LISTS.items():
        lines += [f"{heading}:"] if facts[key] else []
        lines += [f"  {_patterns(names)}: {note}" for note, names in facts[key].items()]
    return "\n".join(lines)


def _calibration(facts: Mapping[str, Any]) -> str:
    text = f"{facts['calibration_windows']} windows of {facts['text']}"
    is_blend = facts["own_tokens"] and facts["text"] == "--data"
    return f"{text} and {facts['own_tokens']:,} tokens that the model wrote" if is_blend else text


def _where_it_loads(facts: Mapping[str, Any]) -> str:
    line = f"It loads in {facts['loads_in']}"
    if "types" not in facts:
        return line + ("." if "vLLM" in line else ", and not in vLLM: the notes say why.")
    types = ", ".join(f"{count} in {kind}" for kind, count in facts["types"].items())
    return f"{line}. Its matrices: {types}." + (
        f" Note: {facts['note']}." if "note" in facts else ""
    )


def _by_text(*notes: Notes) -> dict[str, list[str]]:
    found = collections.defaultdict(list)
    for name, note in dict.fromkeys(pair for some in notes for pair in some.items()):
        found[note].append(name)
    return dict(found)


def _patterns(names: list[str]) -> str:
    """The layers' names, with a star for the number where several blocks have that layer."""
    alike = collections.defaultdict(list)
    for name in (name.removesuffix(".weight") for name in names):
        alike[re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)].append(name)
    shown = [pattern if same[1:] else same[0] for pattern, same in alike.items()]
    return format_names(shown, 3) + (f" ({len(names)} weights)" if len(names) > len(shown) else "")
