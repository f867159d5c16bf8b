"""Each link's own `oneshot`, in turn."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any

from sparsefn.core.link import Link, Links
from sparsefn.core.masks import joined, zeroed
from sparsefn.core.running import view_of
from sparsefn.core.trees import Leaves, State, listing
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.observing import Observer
from sparsefn.oneshot.solved import Solved


def ended(
    links: Links,
    params: Leaves,
    state: State,
    data: Calibration | None,
    solved: Mapping[str, Solved] | None = None,
    chooser: Mapping[str, str] | None = None,
    settled: Collection[str] = (),
) -> tuple[Leaves, State]:
    """The parameters and the state with all of the links' work done.

    Args:
        solved: what a solver found. It stands in for the choices of the quantizers, and of the
            pruner that `chooser` names for each leaf.
        settled: links whose state is final already.
    """
    solved, chooser = solved or {}, chooser or {}
    weights = {name: solution.weight for name, solution in solved.items()}
    grids = {name: solution.grid for name, solution in solved.items() if solution.grid is not None}

    def observe(key: str, probes: dict[str, Any], merge: Any) -> Leaves:
        if data is None:
            raise ValueError(
                f"{key} needs to see the activations of {listing(probes)}. "
                "Pass some data: sf.oneshot(tx, params, model=model, batches=batches)."
            )
        return Observer(data, earlier, {**leaves, **weights}, state).observe(probes, merge)

    def compare(choices: list[dict[str, Any]]) -> list[float]:
        assert data is not None
        return Observer(data, earlier, {**leaves, **weights}, state).compare(choices)

    leaves, state = dict(params), dict(state)
    masks: Leaves = {}
    earlier: dict[str, Link] = {}
    for key, link in links.items():
        if link.oneshot and key not in settled:
            seen = view_of(earlier, {**leaves, **weights}, state) if link.view else leaves
            chosen = {n: solution.mask for n, solution in solved.items() if chooser.get(n) == key}
            extras = {
                "observe": functools.partial(observe, key),
                "compare": compare,
                "solved": chosen if link.masks else grids,
            }
            state[key] = link.call("oneshot", seen, state[key], masks=masks, **extras)
        if link.masks:
            own = link.masks(state[key])
            masks = joined(masks, own)
            # The solved weights are zero there already. Only a later pruner reads the others.
            needed = any(later.masks for k, later in links.items() if k != key and k not in earlier)
            leaves |= {
                n: zeroed(leaves[n], mask) for n, mask in own.items() if needed or n not in solved
            }
        earlier[key] = link
    return {**leaves, **weights}, state
