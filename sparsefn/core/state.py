"""A chain's state: which leaves it trains, and whether it fits the parameters."""

from __future__ import annotations

from collections.abc import Collection

from sparsefn.base import trees
from sparsefn.base.selectors import Selector, select
from sparsefn.base.trees import Leaves, State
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
