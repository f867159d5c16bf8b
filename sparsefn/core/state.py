"""A chain's state: which leaves it trains, and whether it fits the parameters."""

from __future__ import annotations

from collections.abc import Collection

import torch

from sparsefn.base import trees
from sparsefn.base.selectors import Selector, select
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import format_names
from sparsefn.core.link import Links

FROZEN = ":frozen"
"""Beside the links' keys: the leaves that were frozen at `tx.init`. It is there only if some were."""


def trainable_leaves(
    params: Leaves, trainable: Selector | None, earlier: Collection[str] | None = None
) -> Leaves:
    names = params if trainable is None else select(trainable, params, earlier=earlier)
    return {name: params[name] for name in names if trees.is_trainable(params[name])}


def unfrozen(links: Links, leaves: Leaves, params: Leaves, state: State) -> Leaves:
    """Those of `leaves` that no link freezes. Of several links that freeze, any may spare a leaf."""
    frozen = [set(k.frozen(params, state[key])) for key, k in links.items() if k.frozen is not None]
    if not frozen:
        return leaves
    return {name: leaf for name, leaf in leaves.items() if not all(name in f for f in frozen)}


def require_masks(masks: Leaves, params: Leaves, key: str) -> None:
    """Checks what the `masks` hook of the link `key` returned."""
    for name, mask in masks.items():
        if name not in params:
            raise ValueError(
                f"{key} has a mask for {name!r}, which is no leaf. Name its masks among "
                f"{format_names(params)}."
            )
        shape = params[name].shape
        sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
        fits = mask.shape == shape or (
            mask.ndim <= len(shape) and all(a in (1, b) for a, b in sizes)
        )
        if mask.dtype != torch.bool or not fits:
            raise ValueError(
                f"{key}'s mask for {name!r} is {mask.dtype} of shape {tuple(mask.shape)}. Make it "
                f"torch.bool, True where a weight is kept, in the leaf's shape {tuple(shape)}."
            )
