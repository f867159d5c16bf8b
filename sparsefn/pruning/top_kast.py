"""Top-KAST: a straight-through pruner in which only the larger of the pruned weights train."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.base.masks import apply_mask
from sparsefn.base.selectors import Selector
from sparsefn.base.sharding import gather_full
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import require_within
from sparsefn.core.transform import Transform, from_links
from sparsefn.pruning.methods import straight_through
from sparsefn.pruning.prune import prune


def top_kast(
    where: Selector,
    sparsity: float,
    *,
    backward: float,
    end: int,
    every: int = 1,
    strength: float = 0.0,
    **options: Any,
) -> Transform:
    """Trains with a sparse forward pass and sparse updates (Top-KAST; Jayakumar et al., 2020).

    The model runs on the largest weights. A larger set of the largest takes updates, behind the mask
    if need be, and the rest keep their values. A penalty helps the two sets to exchange weights:
    `strength / 2` times the square of each active weight, and `1 / (1 - sparsity)` times as much for
    each that trains behind the mask.

    Args:
        where: the leaves to prune, usually `sf.weights(model)`.
        sparsity: the share that the forward pass does without.
        backward: the share that takes no updates. It is at most `sparsity`.
        end: once this many updates are done, the masks are fixed.
        every: updates between new masks.
        strength: the weight of the penalty.
        **options: further keywords of `sf.prune`, for both sets.

    Returns:
        An `sf.Transform`.

    >>> tx = sf.chain(sf.sgd(0.1), sf.top_kast("*", 0.9, backward=0.5, end=900, strength=1e-4))
    """
    require_within("sparsity", sparsity, 0, 1)
    require_within("backward", backward, 0, sparsity)
    require_within("strength", strength, 0)
    options = {"end": end, "every": every, "initial": None, "name": "top_kast", **options}
    (active,) = straight_through(where, sparsity, **options).links.values()
    (trained,) = prune(where, backward, **options).links.values()

    def init(params: Leaves, seed: int, step: int) -> State:
        first, second = (
            link.call("init", params, seed=seed, step=step) for link in (active, trained)
        )
        return {**first, "backward": second}

    def check(params: Leaves, state: State) -> str | None:
        assert active.check is not None
        assert trained.check is not None
        if "backward" not in state:
            return "lacks 'backward'"
        own = {key: part for key, part in state.items() if key != "backward"}
        return active.check(params, own) or trained.check(params, state["backward"])

    def trains(state: State, name: str) -> Tensor:
        mask: Tensor = state["mask"][name] | state["backward"]["mask"][name]
        return mask

    def update(
        updates: Leaves, state: State, params: Leaves, grads: Leaves, masks: Leaves
    ) -> tuple[Leaves, State]:
        names = state["mask"]
        updates = {
            n: apply_mask(u, trains(state, n)) if n in names else u for n, u in updates.items()
        }
        dense = {n: state["hidden"][n] + params[n] + updates.get(n, 0.0) for n in names}
        extras = {"grads": grads, "masks": masks}
        _, backward = trained.call("update", {}, state["backward"], params | dense, **extras)
        updates, after = active.call("update", updates, state, params, **extras)
        return updates, {**after, "backward": backward}

    def oneshot(params: Leaves, state: State, **extras: Any) -> State:
        backward = trained.call("oneshot", params, state["backward"], **extras | {"solved": {}})
        return {**active.call("oneshot", params, state, **extras), "backward": backward}

    def penalty(params: Leaves, state: State) -> Tensor:
        terms = []
        for name, mask in state["mask"].items():
            # A pruned weight is zero, and passes its gradient on to the value behind the mask.
            squares = (
                apply_mask(upcast(params[name]) + state["hidden"][name], trains(state, name)) ** 2
            )
            weighted = torch.where(mask, squares, squares / max(1 - sparsity, 1e-6))
            terms.append(gather_full(weighted).sum())
        return strength / 2 * torch.stack(terms).sum()

    hooks: dict[str, Any] = {"penalty": penalty} if strength else {}
    link = replace(active, init=init, update=update, check=check, oneshot=oneshot, **hooks)
    return from_links({link.name: link})
