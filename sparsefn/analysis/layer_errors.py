"""Finding where error enters: tensors themselves, float beside compressed, and one weight changed."""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.analysis.arguments import Sides, calls_in, runner_for, sites_of
from sparsefn.base import trees
from sparsefn.base.dtypes import upcast
from sparsefn.base.masks import apply_mask
from sparsefn.base.selectors import Selector, select
from sparsefn.base.table import Table
from sparsefn.base.trees import Tree
from sparsefn.formats.compressed import Compressed
from sparsefn.models import state as model_state
from sparsefn.models.outputs import main_output
from sparsefn.models.weights import product_names, weights
from sparsefn.quantization.weights import require_finite
from sparsefn.storage.files import save


def capture(
    model: nn.Module,
    batches: Iterable[Any],
    where: Selector | None = None,
    *,
    tree: Tree = None,
    at: Sides = "both",
    folder: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """The chosen weights, and under names such as "fc.weight:input" a list of their activations.

    A padded batch is run in pieces, with rows of one length together and no padding.

    Args:
        tree: parameters or a finalized tree, in place of the model's own weights.
        folder: write a file for each call, for `sf.load`, and return their paths under "files".
    """
    sites, runner = sites_of(model, where, at), runner_for(model, tree)
    names = dict.fromkeys(name.rpartition(":")[0] for name in sites)
    found: dict[str, Any] = {name: runner.load(name).cpu().clone() for name in names}
    kept: dict[str, list[Tensor]] = collections.defaultdict(list)
    if folder is not None:
        if any(Path(folder).glob("call-*.safetensors")):
            raise FileExistsError(
                f"{folder} holds an earlier capture. Name another folder, or empty it."
            )
        if Path(folder, "weights.safetensors").exists():
            raise ValueError(
                f"{folder} already holds a weights.safetensors, which the capture would replace. "
                "Name another folder."
            )
        save(Path(folder, "weights.safetensors"), found)
        found = {"files": [Path(folder, "weights.safetensors")]}

    def keep(name: str, values: Tensor) -> Tensor:
        kept[name].append(values.to("cpu", copy=True))
        return values

    runner = runner.watching({site: functools.partial(keep, name) for name, site in sites.items()})
    for count, call in enumerate(calls_in(model, batches, "Capturing")):
        runner.run(call)
        if folder is not None:
            found["files"].append(Path(folder, f"call-{count:06}.safetensors"))
            save(found["files"][-1], dict(kept))
            kept.clear()
    return {**found, **kept}


def compare(model: nn.Module, small: Tree, batches: Iterable[Any]) -> Table:
    """For each compressed layer in running order, the relative error of its weight, input and output.

    `model` holds the float weights. `added` is the output's error less the input's: where it is large,
    error enters. The summary has the error of the model's output.
    """
    leaves = model_state.by_own_name(model, small)
    names = [name for name, leaf in leaves.items() if isinstance(leaf, Compressed)] or [
        name for name, leaf in model.named_parameters() if leaf.ndim > 1
    ]
    exact, compressed = runner_for(model), runner_for(model, leaves)
    waiting: dict[str, list[Tensor]] = collections.defaultdict(list)
    sums: dict[str, Tensor] = {}

    def keep(site: str, values: Tensor) -> Tensor:
        waiting[site].append(values.clone())
        return values

    def check(site: str, values: Tensor) -> Tensor:
        if waiting[site] and (wanted := waiting[site].pop(0)).shape == values.shape:
            sums[site] = sums.get(site, 0) + squared_sums(values, wanted)
        return values

    # The rows that reach a stack of experts are in an order that routing changes.
    layouts = weights(model, include="*")
    products = {name for name in product_names(model) if not layouts[name].stack_axis}
    layers = [name for name in names if name in products]
    for call in calls_in(model, batches, "Comparing layers"):
        for runner, watch in ((exact, keep), (compressed, check)):
            # Inputs are compared before they are rounded, and outputs after.
            inputs = {name: functools.partial(watch, name) for name in layers}
            results = {f"{n}:output": functools.partial(watch, f"{n}:output") for n in layers}
            out = main_output(runner.watching(inputs, first=True).watching(results).run(call))
            watch("", torch.zeros(()) if out is None else out)
        waiting.clear()
    order = {site: at for at, site in enumerate(sums)}
    rows = {}
    for name in sorted(names, key=lambda name: order.get(name, -1)):
        rows[name] = row = {
            "weight_error": relative_error(squared_sums(compressed.load(name), exact.load(name)))
        }
        if name in sums:
            given, made = relative_error(sums[name]), relative_error(sums[f"{name}:output"])
            decibels = float(-20 * torch.tensor(made).log10())
            row |= {
                "input_error": given,
                "output_error": made,
                "added": made - given,
                "decibels": decibels,
            }
    return Table(rows, "Errors", {"output_error": relative_error(sums.get("", [0, 1]))})


def set_weight(small: Tree, name: str, value: Tensor, *, exactly: bool = False) -> Tree:
    """`small` with one leaf changed: through its mask and onto its grid, or else `exactly`, in float."""
    leaves = trees.named(small)
    if name not in leaves:
        select(name, dict.fromkeys(leaves, torch.empty(0)))  # which suggests names
    leaf: Any = leaves.get(name)
    if getattr(leaf, "shape", None) != value.shape:
        raise ValueError(f"{name!r} must be one leaf, of the value's shape, {tuple(value.shape)}")
    value = value.detach().to(leaf.dtype, copy=True)
    if not isinstance(leaf, Compressed):
        return trees.replace(small, {name: value})
    if not exactly:
        require_finite(name, value)
    mask = None if exactly else leaf.mask
    new = replace(
        leaf,
        values=value if mask is None else apply_mask(value, mask),
        mask=mask,
        format=None,
        grid={},
        output_range=None,
        recipe=None,
    )
    return trees.replace(
        small,
        {
            name: new.encoded(leaf.format, leaf.layout, leaf.grid)
            if leaf.format and not exactly
            else new
        },
    )


def relative_error(sums: Any) -> float:
    """The relative error, from what `squared_sums` gave or from a sum of such pairs."""
    error, size = torch.as_tensor(sums, dtype=torch.float64)
    return float((error / size).sqrt()) if error else 0.0


def squared_sums(found: Tensor, wanted: Tensor) -> Tensor:
    """The summed squares of the error, and of `wanted`, where that is finite."""
    finite = wanted.isfinite()
    wanted = upcast(wanted).where(finite, 0)
    error = (found.to(wanted.device) - wanted).where(finite, 0)
    return torch.stack([error.square().sum(), wanted.square().sum()]).double()
