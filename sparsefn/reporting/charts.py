"""The pictures of a report, each as a data URL."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.optional_imports import import_optional
from sparsefn.base.table import Table

INK, PALE, MAIN, ACCENT = "#4a5568", "#d5dbe5", "#2b6cb0", "#dd6b20"
_NAMED, _SIDE = 5, 128


def by_layer(before: Sequence[float], after: Sequence[float], unit: str) -> str:
    figure, axes = _new_figure()
    edges = [at + 0.5 for at in range(len(before) + 1)]
    for values, colour, label in ((before, PALE, "dense"), (after, MAIN, "compressed")):
        if len(values) > 80:
            axes.stairs(values, edges, fill=True, color=colour, label=label)
        else:
            axes.bar(range(1, len(values) + 1), values, 0.8, color=colour, label=label)
    positive = sorted(value for value in before if value > 0) or [1]
    if positive[-1] > 12 * positive[len(positive) // 2]:  # an embedding would flatten all the rest
        axes.set_yscale("log")
    axes.yaxis.set_major_formatter(
        import_optional("matplotlib.ticker", "analysis").EngFormatter(unit)
    )
    return _render(figure, axes, "layer", whole=True)


def errors(rows: Sequence[Mapping[str, Any]]) -> str:
    figure, axes = _new_figure()
    for key, colour in (("weight_error", PALE), ("output_error", MAIN)):
        points = [(at, row[key]) for at, row in enumerate(rows, 1) if key in row]
        if points:
            style = {
                "marker": "o",
                "markersize": 3 if len(rows) < 80 else 1.5,
                "linewidth": 1.2 if len(rows) < 80 else 0.6,
            }
            axes.plot(
                *zip(*points, strict=True),
                color=colour if key != "weight_error" else ACCENT,
                label=key.replace("_", " "),
                **style,
            )
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(
        import_optional("matplotlib.ticker", "analysis").PercentFormatter(1)
    )
    return _render(figure, axes, "layer", whole=True)


def sensitivity(curves: Table, numbers: Mapping[str, int]) -> str:
    """Every layer, with the most sensitive ones named."""
    figure, axes = _new_figure()
    ranked = sorted(curves, key=lambda name: -sum(curves[name].values()))
    for at, name in reversed(list(enumerate(ranked))):
        levels, values = [0, *map(float, curves[name])], [0, *curves[name].values()]
        label = f"{numbers[name]}: {_short_name(name)}"
        style = (
            {"label": label, "linewidth": 1.5, "color": f"C{at}"}
            if at < _NAMED
            else {"color": PALE, "linewidth": 0.7}
        )
        axes.plot(levels, values, **style)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(
            import_optional("matplotlib.ticker", "analysis").PercentFormatter(1, 0)
        )
    return _render(figure, axes, "sparsity", inside=True)


def search(trials: Table) -> str:
    figure, axes = _new_figure()
    axes.axhline(
        trials.summary["float_score"], color=INK, linestyle=":", linewidth=1, label="float model"
    )
    for met, colour, label in ((True, MAIN, "met the budget"), (False, ACCENT, "missed it")):
        rows = [row for row in trials.values() if row["met"] == met and math.isfinite(row["score"])]
        if rows:
            axes.scatter(
                [r["bytes"] for r in rows],
                [r["score"] for r in rows],
                26,
                colour,
                label=label,
                zorder=3,
            )
    if chosen := trials.get(trials.summary.get("chosen") or ""):
        axes.scatter(chosen["bytes"], chosen["score"], 150, "none", edgecolors=INK, label="chosen")
    axes.xaxis.set_major_formatter(
        import_optional("matplotlib.ticker", "analysis").EngFormatter("B")
    )
    return _render(figure, axes, "size of the file")


def mask(kept: Tensor) -> str:
    """A corner of a matrix, one pixel for each weight. Averaging would turn every mask grey."""
    corner = kept.reshape(len(kept), -1)[: _SIDE // 2, : _SIDE // 2].cpu()
    colours = torch.tensor([[240, 243, 248], [43, 108, 176]], dtype=torch.uint8)
    import_optional("matplotlib.image", "analysis").imsave(
        file := io.BytesIO(),
        colours[corner.long()].numpy(),
        format="png",
        metadata={"Software": None},
    )
    return _data_url("png", file)


def _new_figure() -> tuple[Any, Any]:
    figure = import_optional("matplotlib.figure", "analysis").Figure(
        (5.6, 2.7), layout="constrained"
    )
    axes = figure.subplots()
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(PALE)
    axes.tick_params(which="both", colors=INK, length=0, labelsize=8)
    axes.grid(axis="y", color="#edf0f5")
    axes.set_axisbelow(True)
    return figure, axes


def _render(figure: Any, axes: Any, label: str, whole: bool = False, inside: bool = False) -> str:
    axes.set_xlabel(label, color=INK, fontsize=8)
    if whole:
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.margins(x=0.01)
    place = (
        {"loc": "upper left", "reverse": True}
        if inside
        else {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": 4}
    )
    for text in axes.legend(
        frameon=False, fontsize=8, labelcolor=INK, borderpad=0, **place
    ).get_texts():
        text.set_parse_math(False)
    with import_optional("matplotlib", "analysis").rc_context(
        {"svg.hashsalt": "sparsefn", "svg.fonttype": "none"}
    ):
        figure.savefig(
            file := io.BytesIO(),
            format="svg",
            metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"]),
        )
    return _data_url("svg+xml", file)


def _short_name(name: str) -> str:
    name = "".join(filter(str.isprintable, name.removesuffix(".weight")))
    return name if len(name) <= 34 else f"…{name[-33:]}"


def _data_url(kind: str, file: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
