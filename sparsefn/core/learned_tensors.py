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
"""Their gradients' key in `seen`. Micro-batches add up there, so their number is kept too.

That number is a scalar, which also shows whether `vmap` has given all observations a further axis.
"""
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


def differentiated(
    links: Links, run: Callable[[State], tuple[Tensor, tuple[Any, dict[str, Leaves]]]], state: State
) -> tuple[Tensor, tuple[Any, dict[str, Leaves]]]:
    """`run(state)`, with the gradients of the learned tensors added to what it has seen.

    This is for the hand-written step, whose caller differentiates only by the parameters.
    """
    if not (leaves := learned(links, state)):
        total, (out, seen) = run(state)
        return total, (out, _counted(seen, {}, total) if seen else seen)
    results = []

    def objective(leaves: Leaves) -> tuple[Tensor, list[Tensor]]:
        results.append(run(with_learned(links, state, leaves)))
        tensors: list[Tensor] = []  # `grad` carries nothing else out
        map_tensors(tensors.append, results[0])
        return results[0][0], tensors

    grads, tensors = torch.func.grad(objective, has_aux=True)(leaves)
    unwrapped = iter(tensors)
    total, (out, seen) = map_tensors(lambda _: next(unwrapped), results[0])
    return total, (out, _counted(seen, grads, total))


def apply_learned(links: Links, state: State, updates: Leaves) -> State:
    """`state` after each link's `learn` hook has applied the optimizer's updates."""
    steps = {name: updates.get(name, 0.0) for name in learned(links, state)}
    return {**state, **{key: k.learn(state[key], steps) for key, k in links.items() if k.learn}}


def gradients_in(seen: dict[str, Leaves], wanted: Leaves) -> Leaves:
    """The mean gradients of the `wanted` learned tensors, as `differentiated` left them."""
    sums = seen.get(GRADIENTS, {})
    if missing := [name for name in wanted if name not in sums]:
        raise ValueError(
            f"seen holds no gradients for {format_names(missing)}. Pass the one that tx.wrap returned."
        )
    if sums and sums[_BATCHES].ndim:
        raise ValueError(
            "seen has a row for each sample, as it comes out of vmap. Join the rows first: "
            "functools.reduce(tx.merge, (optree.tree_map(lambda x: x[i], seen) for i in range(rows)))."
        )
    return {name: sums[name] / sums[_BATCHES] for name in wanted}


def _counted(seen: dict[str, Leaves], grads: Leaves, loss: Tensor) -> dict[str, Leaves]:
    one = torch.ones((), dtype=torch.float32, device=loss.device)
    return {**seen, GRADIENTS: {**grads, _BATCHES: one}}
