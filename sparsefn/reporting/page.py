"""`report`: the analyses of one compressed model, as one self-contained page."""

from __future__ import annotations

import html
import os
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from sparsefn import analysis
from sparsefn.base.optional_imports import import_optional
from sparsefn.base.outputs import replacing_file
from sparsefn.base.table import Table
from sparsefn.base.trees import Tree
from sparsefn.formats.compressed import Compressed, recipe_of
from sparsefn.models import state as model_state
from sparsefn.models.batches import require_several
from sparsefn.models.weights import weights
from sparsefn.reporting import charts
from sparsefn.tuning.search import Tuned

_MASKS = 16


@dataclass(frozen=True, repr=False)
class Report:
    """The page as `html`, and the `tables` behind it by name."""

    html: str
    tables: dict[str, Table]

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing_file(Path(path)) as draft:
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
    """Size, FLOPs and error by layer, sensitivity to pruning, masks, and a search's trials.

    Args:
        model: it holds the float weights.
        small: a finalized tree, or what `sf.tune` returned.
        batches: without them there are no FLOPs and no errors of outputs.
        stored: `sf.analysis.checkpoint` of the file, if `small` holds only its floats.
    """
    jinja = import_optional("jinja2", "analysis")
    small, trials = (small.small, small.trials) if isinstance(small, Tuned) else (small, trials)
    leaves, given = (
        model_state.by_own_name(model, small),
        None if batches is None else list(require_several(batches)),
    )
    tables = {
        "dense": analysis.layers(model),
        "layers": analysis.layers(model, leaves, given[0] if given else None),
        "sensitivity": analysis.pruning_estimate(
            dict(model.named_parameters()), weights(model, include="*")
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
        title=title or getattr(model, "name_or_path", None) or type(model).__name__,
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
    """Of pruned layers, spread evenly over the model."""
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
