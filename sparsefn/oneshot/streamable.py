"""What a chain asks for when only the shapes of the weights are at hand, and whether that is enough."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from sparsefn.base.trees import Leaves, State
from sparsefn.core.link import Link, Links
from sparsefn.core.phases import init_links
from sparsefn.formats.compressed import Compressed
from sparsefn.models.graph import Operation, record_operations
from sparsefn.models.state import persistent_tensors
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.observer import Observer, model_runs
from sparsefn.oneshot.problems import (
    Plan,
    make_plan,
    require_solver,
    require_work,
    rounds_activations,
    targets_of,
)
from sparsefn.pruning.target import MaskTarget
from sparsefn.solving.solvers import Reparametrization, Solver

_NEITHER = "is no pruner by magnitude and no quantizer"


class NotStreamable(ValueError):
    """The work needs the whole model in memory."""


def require_streaming_solver(solver: Solver | Reparametrization) -> Solver:
    """Returns `solver`, and raises if it needs more than one layer at a time."""
    require_solver(solver)
    if isinstance(solver, Reparametrization):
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
            if link.masks or link.view or link.context:
                _refuse(f"{key} {_NEITHER}")
        elif link.masks and not masks:
            _refuse(f"{key} chooses its own masks")
    # No link has the values to choose a mask from, so all masks are the solver's.
    return make_plan(links, params, None, chooses_masks=True, layers={})


def blank_leaves(links: Links, params: Leaves, data: Calibration) -> dict[str, Compressed]:
    """What each leaf ships besides its weight: how its activations are rounded, and the recipe.

    Static scales are calibrated on the dense model.
    """
    # Links keep their state on the device of the leaves, so these stand in with no memory of their own.
    blanks = {name: torch.zeros((), dtype=x.dtype).expand(x.shape) for name, x in params.items()}
    leaves = {name: Compressed(leaf, leaf.dtype) for name, leaf in blanks.items()}
    earlier: dict[str, Link] = {}
    states: State = {}
    for key, link in links.items():
        acts = _acts_without_targets(key, link, params)
        if acts and link.probes:
            if link.finalize is None:
                _refuse(f"{key} has no finalize hook")
            states[key] = _calibrated(key, link, blanks, data, earlier, states)
            leaves |= link.finalize(leaves, states[key], False)
            earlier[key] = link
        elif link.finalize and not (link.problem or link.probes or link.view or link.masks):
            changed = link.finalize(leaves, init_links({key: link}, blanks, 0, 0, {})[key], False)
            if changed and all(x.recipe and x.values is blanks[n] for n, x in changed.items()):
                leaves |= changed
            elif acts:
                _refuse(f"{key} {_NEITHER}")
        elif acts:
            _refuse(f"{key} {_NEITHER}")
    return leaves


def planned_leaves(
    links: Links, data: Calibration, solver: Solver | Reparametrization | None
) -> dict[str, Tensor | Compressed]:
    """The leaves that a streamed run will give, with their formats and no values.

    Raises if the chain gives `solver` nothing to do.
    """
    own = [*data.model.named_parameters(), *data.model.named_buffers()]
    stored = persistent_tensors(data.model)
    shapes = {name: leaf.detach().to("meta") for name, leaf in own if name in stored}
    params = {name: shapes[name] for name, _ in data.model.named_parameters()}
    plan, blanks = plan_from_shapes(links, params), blank_leaves(links, params, data)
    if solver is not None and solver.needs:
        require_work(solver, plan, any(blank.activations for blank in blanks.values()))
    leaves = dict[str, Tensor | Compressed](shapes)
    for name, blank in blanks.items():
        leaf = replace(blank, values=params[name])
        if goal := plan.goals.get(name):
            mask = torch.empty_like(params[name], dtype=torch.bool) if goal.pattern else None
            leaves[name] = replace(leaf, mask=mask, format=goal.format, layout=goal.layout)
        elif leaf.activations:
            leaves[name] = leaf
    return leaves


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
        _refuse(f"{key} {_NEITHER}")
    extras: dict[str, Any] = {"masks": {}, "solved": {}, **model_runs(observer)}
    last: State = link.call("oneshot", blanks, state, **extras) if link.oneshot else state
    return last


def _refuse(cause: str) -> NoReturn:
    raise NotStreamable(
        f"this chain cannot be streamed: {cause}. Change that, or use sf.oneshot in memory."
    )
