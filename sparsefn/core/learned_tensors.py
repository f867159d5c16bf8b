"""Tensors that a link keeps in its state and the chain's optimizer trains: adapters, scales."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.trees import Leaves, State, map_tensors
from sparsefn.base.validation import format_names
from sparsefn.core.link import Links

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


def differentiated(
    links: Links, run: Callable[[State], tuple[Tensor, tuple[Any, dict[str, Leaves]]]], state: State
) -> tuple[Tensor, tuple[Any, dict[str, Leaves]]]:
    """`run(state)`, with the gradients of the learned tensors added to what it has seen.

    Its caller differentiates only by the parameters.
    """
    if not (leaves := learned(links, state)):
        return run(state)
    results = []

    def objective(leaves: Leaves) -> tuple[Tensor, list[Tensor]]:
        results.append(run(with_learned(links, state, leaves)))
        tensors: list[Tensor] = []  # `grad` carries nothing else out
        map_tensors(tensors.append, results[0])
        return results[0][0], tensors

    grads, tensors = torch.func.grad(objective, has_aux=True)(leaves)
    unwrapped = iter(tensors)
    total, (out, seen) = map_tensors(lambda _: next(unwrapped), results[0])
    return total, (out, with_gradients(seen, grads))


def with_gradients(seen: dict[str, Leaves], grads: Leaves) -> dict[str, Leaves]:
    return {**seen, GRADIENTS: {**grads, _BATCHES: torch.ones(())}} if grads else seen


def gradients_in(seen: dict[str, Leaves], wanted: Leaves) -> Leaves:
    sums = seen.get(GRADIENTS, {})
    if missing := [name for name in wanted if name not in sums]:
        raise ValueError(
            f"seen holds no gradients for {format_names(missing)}. Pass the one that tx.wrap returned."
        )
    return {name: sums[name] / sums[_BATCHES] for name in wanted}
