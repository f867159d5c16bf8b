"""Tensors that a link keeps in its state and the chain's optimizer trains: adapters, scales."""

from __future__ import annotations

import torch

from sparsefn.core.link import Links
from sparsefn.core.trees import Leaves, State, listing

GRADIENTS = ":gradients"
"""Their gradients' key in `seen`. Micro-batches add up there, so their number is kept too."""
_BATCHES = ":batches"


def learned(links: Links, state: State) -> Leaves:
    return {
        name: leaf
        for key, link in links.items()
        if link.learn is not None
        for name, leaf in state[key].get("learned", {}).items()
    }


def with_learned(links: Links, state: State, leaves: Leaves) -> State:
    """`state` with each learned tensor taken from `leaves`."""
    swapped = {
        key: {**state[key], "learned": {name: leaves[name] for name in state[key]["learned"]}}
        for key, link in links.items()
        if link.learn is not None
    }
    return {**state, **swapped}


def unfrozen(links: Links, leaves: Leaves, params: Leaves, state: State) -> Leaves:
    """Those of `leaves` that no link freezes. Of several links that freeze, any may spare a leaf."""
    frozen = [set(k.frozen(params, state[key])) for key, k in links.items() if k.frozen is not None]
    if not frozen:
        return leaves
    return {name: leaf for name, leaf in leaves.items() if not all(name in f for f in frozen)}


def with_gradients(seen: dict[str, Leaves], grads: Leaves) -> dict[str, Leaves]:
    return {**seen, GRADIENTS: {**grads, _BATCHES: torch.ones(())}} if grads else seen


def gradients_in(seen: dict[str, Leaves], wanted: Leaves) -> Leaves:
    sums = seen.get(GRADIENTS, {})
    if missing := [name for name in wanted if name not in sums]:
        raise ValueError(
            f"seen holds no gradients for {listing(missing)}. Pass the one that tx.wrap returned."
        )
    return {name: sums[name] / sums[_BATCHES] for name in wanted}
