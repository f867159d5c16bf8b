"""Each link's own `oneshot`, in turn."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any

from sparsefn.base.masks import apply_mask, intersect_masks
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import format_names
from sparsefn.core.link import Link, Links
from sparsefn.core.phases import compute_view
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.observer import Observer
from sparsefn.oneshot.solve_layers import Solved


def apply_oneshot(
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
                f"{key} needs to see the activations of {format_names(probes)}. "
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
            seen = compute_view(earlier, {**leaves, **weights}, state) if link.view else leaves
            chosen = {n: solution.mask for n, solution in solved.items() if chooser.get(n) == key}
            extras = {
                "observe": functools.partial(observe, key),
                "compare": compare,
                "solved": chosen if link.masks else grids,
            }
            state[key] = link.call("oneshot", seen, state[key], masks=masks, **extras)
        if link.masks:
            own = link.masks(state[key])
            masks = intersect_masks(masks, own)
            # The solved weights are zero there already. Only a later pruner reads the others.
            needed = any(later.masks for k, later in links.items() if k != key and k not in earlier)
            leaves |= {
                n: apply_mask(leaves[n], mask)
                for n, mask in own.items()
                if needed or n not in solved
            }
        earlier[key] = link
    return {**leaves, **weights}, state
