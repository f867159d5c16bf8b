"""What a recipe does over time, with no model."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import torch

from sparsefn.base.optional_imports import import_optional
from sparsefn.base.outputs import FileKind, head, replacing_file
from sparsefn.base.table import Table
from sparsefn.core.traits import OTHERS
from sparsefn.recipes.documents import plain
from sparsefn.recipes.recipe import Recipe, stages_of

_POINTS = 2000
_CREATOR = "sparsefn recipe plot"
_SIGNATURES = (b"\x89PNG", b"<?xml", b"%PDF-1.4\n%\xac\xdc")  # as matplotlib starts its files


def outline(recipe: Recipe, name: str) -> Table:
    rows = {}
    for label, stage in zip(recipe.stages, stages_of(recipe.data), strict=True):
        links = [
            link if isinstance(link, str) else next(iter(link)) for link in stage.get("chain") or ()
        ]
        solver = stage.get("solver")
        rows[label] = {
            "unit": stage.get("unit", "steps"),
            "length": stage.get("length"),
            "links": {link: links.count(link) for link in links},
            "schedules": [
                key for key in ("learning_rate", "weight_decay") if stage.get(key) is not None
            ],
            "solver": next(iter(solver)) if isinstance(solver, dict) else solver,
        }
    unset = [key for key, value in recipe.variables.items() if value is None]
    facts = {"slim": plain(recipe.data.get("slim")), "variables_to_set": unset}
    return Table(rows, f"{name} is valid", {key: fact for key, fact in facts.items() if fact})


def curves(recipe: Recipe, steps_per_epoch: int) -> Table:
    """Each distinct curve, at the times in the row "epoch" or "step"."""
    links, settings, total = recipe.parts(None, steps_per_epoch)
    steps = (
        torch.linspace(0, max(1, total), min(_POINTS, max(1, total) + 1), dtype=torch.float64)
        .round()
        .long()
    )
    in_epochs = any(stage.get("unit") == "epochs" for stage in stages_of(recipe.data))
    found: dict[str, list[float]] = (
        {"epoch": (steps / steps_per_epoch).tolist()} if in_epochs else {"step": steps.tolist()}
    )
    for schedule in (one for link in links for one in link.traits.sparsity_schedules):
        curve = torch.as_tensor(schedule(steps)).tolist()
        if curve not in found.values():
            found[f"sparsity {sum(key.startswith('sparsity') for key in found) + 1}"] = curve
    for group, schedule in settings.get("lr", {}).items():
        found["learning rate" + ("" if group == OTHERS else f" of {group}")] = [
            float(schedule(step)) for step in steps
        ]
    return Table({name: {"values": values} for name, values in found.items()}, "Over time")


def draw(curves: Table, path: Path, *, overwrite: bool = False) -> None:
    """Plots sparsity above learning rate, in the format that the suffix names."""
    (unit, times), *rest = curves.column("values").items()
    figure: Any = import_optional("matplotlib.figure", "analysis").Figure(
        (8, 5), layout="constrained"
    )
    for axes, quantity in zip(
        figure.subplots(2, sharex=True), ("sparsity", "learning rate"), strict=True
    ):
        own = [(name, values) for name, values in rest if name.startswith(quantity)]
        for name, values in own:
            axes.plot(times, values, label=name, drawstyle="steps-post")
        if not own:
            axes.text(
                0.5,
                0.5,
                "not set by the recipe",
                ha="center",
                color="grey",
                transform=axes.transAxes,
            )
        elif quantity != "sparsity" and len(own) > 1:
            axes.legend(frameon=False)
        axes.set(ylabel=quantity, ylim=(0, 1 if quantity == "sparsity" else None))
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(unit)

    def is_plot(earlier: Path) -> bool:
        content = head(earlier, 2**20)
        if content.startswith(_SIGNATURES) and _CREATOR.encode() in content:
            return True
        figure.savefig(unmarked := io.BytesIO(), format="png", dpi=120)
        return content == unmarked.getvalue()  # the same picture, from the first release

    kind = FileKind("a plot that sparsefn drew", is_plot, (".png", ".svg", ".pdf"))
    with replacing_file(path, kind, overwrite=overwrite) as draft:
        format = {".svg": "svg", ".pdf": "pdf"}.get(path.suffix.lower(), "png")
        figure.savefig(draft, format=format, dpi=120, metadata={"Creator": _CREATOR})
