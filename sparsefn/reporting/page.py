"""`report`: the analyses of one compressed model, as one self-contained page."""

from __future__ import annotations

import html
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from sparsefn import analysis
from sparsefn.base.optional_imports import import_optional
from sparsefn.base.outputs import FileKind, PathLike, head, replacing_file
from sparsefn.base.table import Table
from sparsefn.base.trees import Tree
from sparsefn.formats.compressed import Compressed, recipe_of
from sparsefn.models import state as model_state
from sparsefn.models.batches import require_several
from sparsefn.models.huggingface import config_value
from sparsefn.models.weights import all_weights
from sparsefn.reporting import charts
from sparsefn.tuning.search import Tuned

_MASKS = 16
_MARKS = (
    b'<meta name="generator" content="sparsefn report">',
    # The first release wrote no such tag, but this style.
    b".figures b { display: block; font-size: 26px; font-weight: 600; color: #2b6cb0; }",
)


def _is_report(path: Path) -> bool:
    start = head(path).lstrip()
    return start.startswith(b"<!doctype html>") and any(mark in start for mark in _MARKS)


REPORT = FileKind("a report that sparsefn wrote", _is_report, (".html", ".htm"))


@dataclass(frozen=True, repr=False)
class Report:
    """What `sf.report` returns. A notebook shows it in place.

    Attributes:
        html: the page, which needs no other file and no network.
        tables: the tables behind the page, by name.

    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8))
    >>> list(sf.report(model, sf.params(model)).tables)
    ['dense', 'layers', 'sensitivity']
    """

    html: str
    tables: dict[str, Table]

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Writes the page.

        Args:
            path: an `.html` file.
            overwrite: replace a file that is not a report.

        >>> import tempfile
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     sf.report(model, sf.params(model)).save(f"{folder}/report.html")
        """
        with replacing_file(path, REPORT, overwrite=overwrite) as draft:
            draft.write_text(self.html, "utf-8")

    def _repr_html_(self) -> str:
        return f'<iframe srcdoc="{html.escape(self.html)}" width="100%" height="900"></iframe>'


def report(
    model: nn.Module,
    small: Tree | Tuned,
    *,
    batches: Iterable[Any] | None = None,
    trials: Table | None = None,
    stored: Table | None = None,
    title: str | None = None,
) -> Report:
    """Makes one HTML page that shows what compression did to a model.

    It has size, FLOPs and error by layer, sensitivity to pruning, the masks, and a search's trials.

    Args:
        model: the module, which holds the float weights.
        small: a finalized tree, or what `sf.tune` returned.
        batches: inputs to run. Without them the page has no FLOPs and no errors of outputs.
        trials: a search's table of trials. By default those of `small`, if `sf.tune` returned it.
        stored: `sf.analysis.checkpoint` of the exported files, to take sizes and formats from if
            `small` holds only their decoded floats.
        title: the page's heading. By default the model's name.

    Returns:
        A `Report`, with the page as `html`, its `tables`, and a `save` method.

    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8))
    >>> tx = sf.prune(sf.weights(model), 0.5)
    >>> page = sf.report(model, sf.finalize(tx, *sf.oneshot(tx, sf.params(model))))
    >>> page.tables["layers"]["0.weight"]["sparsity"]
    0.5
    """
    jinja = import_optional("jinja2", "analysis")
    small, trials = (small.small, small.trials) if isinstance(small, Tuned) else (small, trials)
    leaves = model_state.by_own_name(model, small)
    given = None if batches is None else list(require_several(batches))
    tables = {
        "dense": analysis.layers(model),
        "layers": analysis.layers(model, leaves, given[0] if given else None),
        "sensitivity": analysis.pruning_estimate(
            dict(model.named_parameters()), all_weights(model)
        ),
    }
    if stored is not None:
        tables["layers"].summary |= {key: stored.summary[key] for key in ("bytes", "bits")}
        for name in tables["layers"].keys() & stored.keys():
            tables["layers"][name] |= {
                key: stored[name][key] for key in ("format", "bytes", "bits")
            }
    tables |= {"errors": analysis.compare(model, leaves, given)} if given else {}
    tables |= {} if trials is None else {"trials": trials}
    rows = [
        {
            **row,
            **tables.get("errors", Table()).get(name, {}),
            "name": name,
            "dense_bytes": tables["dense"][name]["bytes"],
        }
        for name, row in tables["layers"].items()
    ]
    environment = jinja.Environment(
        autoescape=True, undefined=jinja.StrictUndefined, trim_blocks=True
    )
    environment.filters["si"] = _with_prefix
    page = environment.from_string(
        files(__package__).joinpath("page.html").read_text("utf-8")
    ).render(
        title=title or config_value(model, "name_or_path") or type(model).__name__,
        tables=tables,
        rows=rows,
        charts=_charts(tables, rows),
        masks=_masks(leaves, rows),
        recipe=recipe_of(leaves),
    )
    return Report(page, tables)


def _charts(tables: dict[str, Table], rows: list[dict[str, Any]]) -> list[tuple[str, str, str]]:
    def column(key: str) -> list[float]:
        return [row[key] or 0 for row in rows]

    found = [
        (
            "Size",
            "Bytes of each layer in the file.",
            charts.by_layer(column("dense_bytes"), column("bytes"), "B"),
        )
    ]
    if "errors" in tables:
        found += [
            (
                "FLOPs",
                "On the first batch: all, and those with a nonzero weight.",
                charts.by_layer(column("flops"), column("flops_left"), ""),
            ),
            (
                "Error",
                "Relative to the float model. An output's includes what earlier layers passed on.",
                charts.errors(rows),
            ),
        ]
    numbers = {row["name"]: at for at, row in enumerate(rows, 1)}
    curves = charts.sensitivity(tables["sensitivity"], numbers)
    found.append(
        (
            "Sensitivity to pruning",
            "The error in each float weight if its smallest values are removed.",
            curves,
        )
    )
    if "trials" in tables:
        found.insert(0, ("Search", "The score of each trial.", charts.search(tables["trials"])))
    return found


def _masks(
    leaves: dict[str, Any], rows: list[dict[str, Any]]
) -> list[tuple[int, dict[str, Any], str]]:
    """Pictures of the masks of some pruned layers, spread evenly over the model."""
    pruned = [
        (number, row)
        for number, row in enumerate(rows, 1)
        if (
            leaves[row["name"]].mask is not None
            if isinstance(leaves[row["name"]], Compressed)
            else row["sparsity"] > 0.1
        )
    ]
    found = []
    for number, row in pruned[:: max(1, -(-len(pruned) // _MASKS))]:
        leaf = leaves[row["name"]]
        found.append(
            (number, row, charts.mask(leaf != 0 if isinstance(leaf, Tensor) else leaf.mask))
        )
    return found


def _with_prefix(value: float, unit: str = "") -> str:
    power = min(4, (len(f"{float(f'{value:.3g}'):.0f}") - 1) // 3)
    return f"{value / 1000**power:.3g} {' kMGT'[power].strip()}{unit}".strip()
