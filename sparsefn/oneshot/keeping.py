"""`keep_compression`: going on from a compressed tree, under its masks and on its grids."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from sparsefn.base.selectors import Weights
from sparsefn.base.trees import Leaves, State, Tree, named
from sparsefn.base.validation import describe_mismatch
from sparsefn.core.link import ROUNDED_ACTIVATIONS, pass_update
from sparsefn.core.traits import Traits
from sparsefn.core.transform import Transform, chain
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed
from sparsefn.formats.format import Format
from sparsefn.models.sites import activation_hooks, with_activations
from sparsefn.pruning.fixed import keep_mask
from sparsefn.quantization.quantize import quantizer_link
from sparsefn.quantization.timing import Timing
from sparsefn.quantization.weights import WeightQuantizer

_LEAST_SURVIVING = 0.5
_OFF_GRID = 0.77  # times the levels of a grid, it gives values that lie anywhere between them


def keep_compression(small: Tree, *, zeros: bool = True) -> Transform:
    """Holds weights to the masks and the grids of a compressed tree, while they are trained further.

    No scale is fitted again, so at the first step the model computes just what `small` does, and a
    solver's work is kept. Only the codes change. Under `sf.oneshot` with batches, a solver brings
    weights that have left the grids back to them, as after merging PEFT's adapters. With no batches, rounding
    would undo such small changes, and `sf.finalize` then raises.

    Args:
        small: a compressed tree, from `sf.load` or `sf.finalize`.
        zeros: hold every zero of a quantized weight that has no mask. A model's folder stores none,
            so its pruned weights are known only as zeros. Pass False if it was never pruned.

    Returns:
        A transform, to chain after the optimizer and after `sf.lora`.

    >>> tx = sf.quantize("w", sf.formats.integer(3))
    >>> small = sf.finalize(tx, *sf.oneshot(tx, {"w": torch.tensor([[3.0, 1.2, 0.1]])}))
    >>> keep, moved = sf.keep_compression(small), {"w": torch.tensor([[3.4, 1.8, 0.9]])}
    >>> sf.dense(sf.finalize(keep, *sf.oneshot(keep, moved)))
    {'w': tensor([[3., 2., 0.]])}
    """
    leaves = {name: leaf for name, leaf in named(small).items() if isinstance(leaf, Compressed)}
    if not leaves:
        raise ValueError(
            "this tree has no compressed leaves to keep. Pass the result of sf.load or sf.finalize, "
            "before sf.dense."
        )
    masks = {name: leaf.mask for name, leaf in leaves.items() if leaf.mask is not None}
    quantized = {name: leaf for name, leaf in leaves.items() if leaf.format is not None}
    if zeros:
        masks |= {name: leaf.dense() != 0 for name, leaf in quantized.items() if name not in masks}
    links = [keep_mask(masks)] if masks else []
    links += [_keep_grids(quantized)] if quantized else []
    sites = activation_hooks(small)
    return chain(*links, *([_keep_activations(sites)] if sites else []))


def _keep_grids(leaves: dict[str, Compressed]) -> Transform:
    def layouts(format: Format | None) -> Weights:
        return Weights({n: x.layout for n, x in leaves.items() if format in (None, x.format)})

    formats = {layouts(one): one for one in dict.fromkeys(x.format for x in leaves.values())}
    grids = {name: leaf.grid for name, leaf in leaves.items()}
    quantizer = WeightQuantizer(layouts(None), formats, None, Timing(0, 0, False), grids)  # type: ignore[arg-type]

    def finalize(given: dict[str, Compressed], state: State, partial: bool) -> dict[str, Any]:
        shipped = quantizer.finalize(given, state, partial)
        if not state["step"]:  # weights that were trained through the rounding ship as they ran
            _require_change_survives(leaves, given, shipped)
        return shipped

    hooks = {"view": quantizer.view, "problem": quantizer.problem, "finalize": finalize}
    return quantizer_link("keep_grids", quantizer, **hooks)


def _require_change_survives(
    kept: Mapping[str, Compressed],
    given: Mapping[str, Compressed],
    shipped: Mapping[str, Compressed],
) -> None:
    """Raises if the `given` weights have moved from the `kept` ones, and rounding undoes that."""
    moved = survived = 0.0
    for name, leaf in kept.items():
        values = given[name].values
        before = leaf.dense().to(values)
        # In the coarser of their dtypes, so that a cast is no change.
        change = values.to(leaf.dtype).float() - before.to(leaf.dtype).float()
        moved += float(change.square().sum())
        survived += float((change * (shipped[name].dense().float() - before.float())).sum())
    if survived >= _LEAST_SURVIVING * moved:
        return
    # The float weights that the grids were fitted to lie anywhere between the levels.
    if not survived and moved >= sum(map(_usual_rounding, kept.values())) / 4:
        return
    raise ValueError(
        "the weights have moved off their grids, and rounding would undo "
        f"{1 - survived / moved:.0%} of that, such as a merged fine-tune. Have the default solver carry "
        "it over, on some of the training data: sf.oneshot(tx, params, model=model, batches=batches)."
    )


def _usual_rounding(leaf: Compressed) -> float:
    """The squared error of rounding any weight of this size to the leaf's grid."""
    assert leaf.format is not None
    between = leaf.layout.tile(_OFF_GRID * leaf.dense().float(), leaf.format.block)
    return float((leaf.format.round(between, leaf.grid) - between).square().sum())


def _keep_activations(sites: dict[str, Activation]) -> Transform:
    def probe(activation: Activation, values: Tensor) -> tuple[Tensor, None]:
        mask, threshold = (
            x if x is None else x.to(values.device) for x in (activation.mask, activation.threshold)
        )
        grid = {key: part.to(values.device) for key, part in activation.grid.items()}
        return replace(activation, mask=mask, threshold=threshold, grid=grid)(values), None

    def init(params: Leaves) -> State:
        return {"sites": {site: {} for site in sites}}

    return Transform(
        init,
        pass_update,
        name="keep_activations",
        stage="quantize",
        traits=Traits(passes_updates=True),
        check=lambda params, state: describe_mismatch(state.get("sites", {}), sites),
        claims=lambda state: {s: ROUNDED_ACTIVATIONS for s, one in sites.items() if one.format},
        probes=lambda params, state: {s: functools.partial(probe, one) for s, one in sites.items()},
        oneshot=lambda params, state: state,
        finalize=lambda leaves, state, partial: with_activations(leaves, sites),
    )
