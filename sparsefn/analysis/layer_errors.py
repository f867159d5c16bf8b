"""Finding the layer at which error enters, and changing one weight to test the finding."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.analysis.arguments import model_calls, runner_for
from sparsefn.analysis.reference import rescaled_like
from sparsefn.base import trees
from sparsefn.base.dtypes import upcast
from sparsefn.base.masks import apply_mask
from sparsefn.base.selectors import select
from sparsefn.base.table import Table
from sparsefn.base.trees import Tree
from sparsefn.formats.compressed import Compressed
from sparsefn.models import state as model_state
from sparsefn.models.outputs import main_output
from sparsefn.models.weights import all_weights, product_names
from sparsefn.quantization.weights import require_finite


def compare(model: nn.Module, small: Tree, batches: Iterable[Any]) -> Table:
    """Runs the float and the compressed model side by side, to show where error enters.

    Each error is `norm(compressed - float) / norm(float)`. If `small` has folded BatchNorms, or was
    rescaled by SmoothQuant or AWQ, the float model is rescaled alike, so that this counts as no error.

    Args:
        model: the module, which holds the float weights and runs in eval mode.
        small: what `sf.finalize` returned, or other parameters for the model.
        batches: an iterable of the model's inputs, as for `sf.oneshot`. It is read once.

    Returns:
        A table with a row for each compressed layer, in running order: `weight_error`, `input_error`,
        `output_error`, the error `added` from input to output, and the output's signal-to-noise ratio in
        `decibels`. Embeddings and stacked experts have only the first. The summary has the model's
        `output_error`, which is NaN if the two give no floating outputs of one shape.

    >>> model, x = torch.nn.Linear(16, 4), torch.randn(8, 16)
    >>> tx = sf.quantize("weight", sf.formats.integer(4))
    >>> small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    >>> row = sf.analysis.compare(model, small, [x])["weight"]
    >>> row["input_error"] == 0 < row["output_error"] < 0.3
    True
    """
    leaves = model_state.by_own_name(model, small)
    names = [name for name, leaf in leaves.items() if isinstance(leaf, Compressed)] or [
        name for name, leaf in model.named_parameters() if leaf.ndim > 1
    ]
    calls = model_calls(model, batches, "Comparing layers")
    first, compressed = next(calls), runner_for(model, leaves)
    exact = rescaled_like(compressed, names, first)
    waiting: dict[str, list[Tensor]] = collections.defaultdict(list)
    sums: dict[str, Tensor] = {}
    of_output = torch.zeros(2, dtype=torch.float64)

    def keep(site: str, values: Tensor) -> Tensor:
        waiting[site].append(values.clone())
        return values

    def check(site: str, values: Tensor) -> Tensor:
        if waiting[site] and (wanted := waiting[site].pop(0)).shape == values.shape:
            sums[site] = sums.get(site, 0) + squared_sums(values, wanted)
        return values

    # The rows that reach a stack of experts are in an order that routing changes.
    layouts = all_weights(model)
    products = {name for name in product_names(model) if not layouts[name].stack_axis}
    layers = [name for name in names if name in products]
    for call in itertools.chain([first], calls):
        outputs = []
        for runner, watch in ((exact, keep), (compressed, check)):
            # Inputs are compared before they are rounded, and outputs after.
            inputs = {name: functools.partial(watch, name) for name in layers}
            results = {f"{n}:output": functools.partial(watch, f"{n}:output") for n in layers}
            out = runner.watching(inputs, first=True).watching(results).run(call)
            outputs.append(main_output(out))
        wanted, found = outputs
        is_comparable = wanted is not None and found is not None and wanted.shape == found.shape
        of_output += squared_sums(found, wanted).cpu() if is_comparable else math.nan  # type: ignore[arg-type]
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
    return Table(rows, "Errors", {"output_error": relative_error(of_output)})


def set_weight(small: Tree, name: str, value: Tensor, *, exactly: bool = False) -> Tree:
    """Replaces one leaf of a compressed model.

    Args:
        small: what `sf.finalize` returned. It is not changed.
        name: the leaf's name.
        value: its new value, of the same shape.
        exactly: store `value` in float. By default it is pruned by the leaf's mask and rounded with
            the leaf's scales.

    Returns:
        A new tree.

    >>> model, x = torch.nn.Linear(16, 4), torch.randn(8, 16)
    >>> tx = sf.quantize("weight", sf.formats.integer(4))
    >>> small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    >>> mended = sf.analysis.set_weight(small, "weight", model.weight, exactly=True)
    >>> torch.equal(sf.dense(mended)["weight"], model.weight)
    True
    """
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
    if leaf.format and not exactly:
        new = new.encoded(leaf.format, leaf.layout, leaf.grid)
    return trees.replace(small, {name: new})


def relative_error(sums: Any) -> float:
    """The relative error, from what `squared_sums` gave or from a sum of such pairs."""
    error, size = torch.as_tensor(sums, dtype=torch.float64)
    return float((error / size).sqrt()) if error else 0.0


def squared_sums(found: Tensor, wanted: Tensor) -> Tensor:
    """Returns the summed squares of the error and of `wanted`, where `wanted` is finite."""
    finite = wanted.isfinite()
    finite |= wanted.isnan().all()  # nothing to compare gives NaN, not zero
    wanted = upcast(wanted).where(finite, 0)
    error = (found.to(wanted.device) - wanted).where(finite, 0)
    return torch.stack([error.square().sum(), wanted.square().sum()]).double()
