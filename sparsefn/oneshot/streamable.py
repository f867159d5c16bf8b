"""What a chain asks for when only the shapes of the weights are at hand, and whether that is enough."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NoReturn

import torch

from sparsefn.base.trees import Leaves, State
from sparsefn.core.link import Link, Links
from sparsefn.core.phases import init_links
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed
from sparsefn.models.graph import Operation, record_operations
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.observer import Observer, model_runs
from sparsefn.oneshot.problems import (
    Plan,
    make_plan,
    require_solver,
    rounds_activations,
    targets_of,
)
from sparsefn.pruning.target import MaskTarget
from sparsefn.solving.solvers import Rescaling, Solver

Activations = dict[str, dict[str, Activation]]
"""By leaf, and then by place."""


class NotStreamable(ValueError):
    """The work needs the whole model in memory."""


def require_streaming_solver(solver: Solver | Rescaling) -> Solver:
    """Returns `solver`, and raises if it needs more than one layer at a time."""
    require_solver(solver)
    if isinstance(solver, Rescaling) or solver.generates:
        raise NotStreamable(
            f"the solver {solver.name} needs the whole model in memory. Choose another."
        )
    return solver


def plan_from_shapes(links: Links, params: Leaves) -> Plan:
    """The goal of each leaf. Raises unless each can be met without the values of the others."""
    pruned: set[str] = set()
    for key, link in links.items():
        targets = targets_of(key, link, params, None)
        masks = {name: one for name, one in targets.items() if isinstance(one, MaskTarget)}
        for name, target in masks.items():
            if target.sparsity is None:
                _refuse(f"{key} ranks {name!r} with other leaves, or by a score of its own")
            if name in pruned:
                _refuse(f"{key} prunes {name!r} again")
        pruned.update(masks)
        if _acts_without_targets(key, link, params):
            if link.masks or link.view or not link.probes:
                _refuse(f"{key} is no pruner by magnitude and no quantizer")
        elif link.masks and not masks:
            _refuse(f"{key} chooses its own masks")
    # No link has the values to choose a mask from, so all masks are the solver's.
    return make_plan(links, params, None, chooses_masks=True, layers={})


def rounded_activations(links: Links, params: Leaves, data: Calibration) -> Activations:
    """How the chain rounds each layer's activations. Static scales are those of the dense model."""
    # Links keep their state on the device of the leaves, so these stand in with no memory of their own.
    blanks = {name: torch.zeros((), dtype=x.dtype).expand(x.shape) for name, x in params.items()}
    leaves = {name: Compressed(leaf, leaf.dtype) for name, leaf in blanks.items()}
    earlier: dict[str, Link] = {}
    state: State = {}
    for key, link in links.items():
        if _acts_without_targets(key, link, params):
            state[key] = _calibrated(key, link, blanks, data, earlier, state)
            if link.finalize is None:
                _refuse(f"{key} has no finalize hook")
            leaves |= link.finalize(leaves, state[key], False)
            earlier[key] = link
    return {name: leaf.activations for name, leaf in leaves.items() if leaf.activations}


def _acts_without_targets(key: str, link: Link, params: Leaves) -> bool:
    acts = link.masks or link.view or link.probes or link.context or link.finalize
    ships = (acts or link.traits.compresses) and not link.traits.training_only
    return bool(ships and not targets_of(key, link, params, None))


def _calibrated(
    key: str, link: Link, blanks: Leaves, data: Calibration, earlier: Links, states: State
) -> State:
    """The last state of a quantizer of activations. Any other link is refused."""

    def survey() -> list[Operation]:
        if not data.calls:
            _refuse(f"{key} works on activations that only a run shows, and there are no batches")
        return record_operations(data.runner(), data.calls[0], opens_attention=True)

    def observer(sites: Collection[str]) -> Observer:
        if not data.calls:
            _refuse(f"{key} has static scales, and there are no batches to calibrate them on")
        found = Observer(data, earlier, blanks, states)
        found.runner = replace(found.runner, load=data.runner().load)
        return found

    state = init_links({key: link}, blanks, 0, 0, {}, survey)[key]
    if not rounds_activations(link, state):
        _refuse(f"{key} is no pruner by magnitude and no quantizer")
    extras: dict[str, Any] = {"masks": {}, "solved": {}, **model_runs(observer)}
    return link.call("oneshot", blanks, state, **extras) if link.oneshot else state


def _refuse(cause: str) -> NoReturn:
    raise NotStreamable(
        f"this chain cannot be streamed: {cause}. Change that, or use sf.oneshot in memory."
    )
