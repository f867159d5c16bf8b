"""From parameters and state to the compressed tree that is shipped."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import torch

from sparsefn.base import trees
from sparsefn.base.masks import apply_mask
from sparsefn.base.sharding import gather_full
from sparsefn.base.trees import Leaves, State, Tree
from sparsefn.base.validation import format_names
from sparsefn.core.phases import chain_masks, check_state
from sparsefn.core.transform import Transform
from sparsefn.formats.compressed import Compressed


def finalize(
    tx: Transform,
    params: Tree,
    state: State,
    *,
    buffers: Leaves | None = None,
    partial: bool = False,
) -> Tree:
    """`params` with each pruned or quantized leaf as a `Compressed`, equal to its view.

    Args:
        buffers: shipped beside the parameters, as `sf.load_into` needs them.
        partial: ship things as they stand, though a schedule has not finished.
    """
    leaves = {name: gather_full(leaf.detach()) for name, leaf in trees.tensors(params).items()}
    check_state(tx.links, leaves, state)
    # What ships is whole on every rank. An optimizer's moments have no part in it.
    state = {
        k: own if tx.links[k].stage == "optimizer" else trees.map_tensors(gather_full, own)
        for k, own in state.items()
    }
    masks = chain_masks(tx.links, state)
    if broken := [name for name in masks if leaves[name].max().isnan()]:
        raise ValueError(
            f"{format_names(broken)} hold NaN. Training has diverged: go back to a checkpoint."
        )
    shipped = {
        name: Compressed(apply_mask(leaf, masks[name]), leaf.dtype, masks[name].clone())
        if name in masks
        else Compressed(leaf, leaf.dtype)
        for name, leaf in leaves.items()
    }
    for key, link in tx.links.items():
        if link.finalize:
            shipped.update(link.finalize(shipped, state[key], partial))
        elif link.probes:
            raise ValueError(
                f"{key} has probes, which may change activations, but does not say what to ship. "
                "Give it finalize=lambda leaves, state, partial: {} if they only watch."
            )
        elif link.view:
            shipped.update(
                viewed_leaves(
                    functools.partial(link.call, "view", masks=masks), shipped, state[key]
                )
            )
    small = trees.replace(params, {name: _simplest(leaf) for name, leaf in shipped.items()})
    # A link may ship buffers of its own, as folding does for a BatchNorm's statistics.
    buffers = {
        **(buffers or {}),
        **{n: leaf.values for n, leaf in shipped.items() if n not in leaves},
    }
    if not buffers:
        return small
    if not isinstance(small, dict):
        raise ValueError("buffers= needs the parameters as a dict, as sf.params(model) gives them")
    if both := [name for name in buffers if name in leaves]:
        raise ValueError(
            f"{format_names(both)} are among both the parameters and the buffers. Keep one."
        )
    return {**small, **trees.map_tensors(lambda leaf: leaf.detach().clone(), buffers)}


def viewed_leaves(
    view: Callable[[Leaves, State], Leaves], shipped: dict[str, Compressed], state: State
) -> dict[str, Compressed]:
    """What a link with a view ships by default: the view's values."""
    before = {name: leaf.dense() for name, leaf in shipped.items()}
    changed = {}
    for name, values in view(before, state).items():
        old = shipped[name]
        if values is before[name]:
            continue
        mask = None if old.mask is None else old.mask | (values != 0)
        changed[name] = Compressed(values, values.dtype, mask, activations=old.activations)
    return changed


def _simplest(leaf: Compressed) -> Compressed | torch.Tensor:
    if leaf.mask is not None or leaf.format is not None:
        return leaf
    values = leaf.values.clone()  # it may still be the parameter itself
    return dataclasses.replace(leaf, values=values) if leaf.activations else values
