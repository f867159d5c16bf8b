"""What a chain asks of each leaf, and putting the answers into its state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

import torch

from sparsefn.base.masks import intersect_masks
from sparsefn.base.selectors import select_weights
from sparsefn.base.trees import Leaves, State
from sparsefn.core.link import Links
from sparsefn.core.phases import init_links
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed
from sparsefn.pruning.pruner import Pruner
from sparsefn.quantization.activations import ActivationQuantizer
from sparsefn.quantization.weights import WeightQuantizer
from sparsefn.solving.problem import Goal
from sparsefn.solving.solvers import Solver


def require_fit(solver: Solver, links: Links) -> None:
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be the result of calling one of sf.solvers, not {solver!r}")
    found = {
        "prune": any(
            isinstance(link.spec, Pruner) and link.spec.by_magnitude for link in links.values()
        ),
        "quantize": any(isinstance(link.spec, WeightQuantizer) for link in links.values()),
        "quantize_activations": any(
            isinstance(link.spec, ActivationQuantizer) for link in links.values()
        ),
    }
    for need in solver.needs:
        if not found[need]:
            detail = " with its default score and no together=" if need == "prune" else ""
            raise ValueError(
                f"the solver {solver.name} has nothing to do: it needs sf.{need}{detail} in the chain. "
                "Add that, or leave solver= out."
            )


def choosers(links: Links, state: State, solver: Solver) -> dict[str, str]:
    """For each leaf whose mask the solver chooses, the key of the pruner that it stands in for."""
    last = {
        name: key for key, link in links.items() if link.masks for name in link.masks(state[key])
    }
    return {
        name: key
        for name, key in last.items()
        if solver.chooses_masks
        and isinstance(spec := links[key].spec, Pruner)
        and spec.by_magnitude
    }


def goals_of(
    links: Links, params: Leaves, state: State, chooser: Mapping[str, str]
) -> dict[str, Goal]:
    """`state` is that of one shot with no data. Each leaf keeps the sparsity that it has there."""
    goals: dict[str, Goal] = {}
    held: Leaves = {}
    reshaped = False
    for key, link in links.items():
        masks = link.masks(state[key]) if link.masks else {}
        held = intersect_masks(
            held, {name: mask for name, mask in masks.items() if chooser.get(name) != key}
        )
        if isinstance(link.spec, Pruner):
            layouts = select_weights(link.spec.where, params, masks)
            cuts = [
                cut for group in (link.spec.choice.coupled or {}).values() for cut in group.cuts
            ]
            scales = {cut.leaf for cut in cuts if cut.role == "follows"}  # which are no layers
            for name, tiling in link.spec.choice.tilings(
                {n: params[n] for n in masks if n not in scales}, layouts
            ).items():
                goals[name] = Goal(name, tiling.shape, tiling.layout)
                if chooser.get(name) == key:
                    sparsity = 1 - int(torch.count_nonzero(masks[name])) / masks[name].numel()
                    goals[name] = replace(goals[name], pattern=tiling.pattern, sparsity=sparsity)
        elif isinstance(link.spec, WeightQuantizer) and not reshaped:
            goals |= _with_formats(link.spec, params, state[key], goals)
        elif link.view and link.stage not in ("adapt", "fold"):
            reshaped = True  # a later quantizer rounds a view that no solver can work back from
    return {
        name: replace(goal, held=held.get(name))
        for name, goal in goals.items()
        if not goal.layout.lookup and len(goal.shape) > 1
    }


def separate_goals(links: Links, params: Leaves) -> dict[str, Goal]:
    """The goals of a chain that can treat each leaf without the others' values. Others are refused."""
    goals: dict[str, Goal] = {}
    for key, link in links.items():
        if isinstance(link.spec, Pruner) and link.spec.by_magnitude:
            layouts = select_weights(link.spec.where, params)
            for part in link.spec.choice.parts({name: params[name] for name in layouts}, layouts):
                units = {name: group.units for name, group in part.groups.items()}
                for limits, share in link.spec.choice.budget.pools(units, part.target):
                    name, *others = limits
                    if name in goals or (others and not part.keep):
                        _refuse(f"{key} ranks {name!r} with other leaves, or prunes it again")
                    for name in limits:
                        tiling, sparsity = (
                            part.groups[name].first,
                            part.target if part.keep else share,
                        )
                        goals[name] = Goal(
                            name, tiling.shape, tiling.layout, tiling.pattern, float(sparsity)
                        )
        elif isinstance(link.spec, WeightQuantizer):
            goals |= _with_formats(link.spec, params, None, goals)
        elif (link.masks or link.view or link.probes) and not isinstance(
            link.spec, ActivationQuantizer
        ):
            _refuse(f"{key} is no pruner by magnitude and no quantizer")
    return goals


def dynamic_activations(links: Links, params: Leaves) -> dict[str, dict[str, Activation]]:
    """By leaf, what the chain does to activations, which must need no data."""
    leaves = {name: Compressed(leaf, leaf.dtype) for name, leaf in params.items()}
    for key, link in links.items():
        if isinstance(spec := link.spec, ActivationQuantizer):
            state = init_links({key: link}, params, 0, spec.timing.start, {})[key]
            if any(state["sites"].values()):
                _refuse(f"{key} has static scales, where dynamic='token' would need no data")
            leaves |= spec.finalize(leaves, state, False)
    return {name: leaf.activations for name, leaf in leaves.items() if leaf.activations}


def _with_formats(
    quantizer: WeightQuantizer, params: Leaves, state: State | None, goals: Mapping[str, Goal]
) -> dict[str, Goal]:
    scales = quantizer.scales  # those that only training can choose leave the start to the solver
    given = None if scales and (scales.learned or scales.rate) else scales
    return {
        name: replace(
            goals.get(name, Goal(name, tuple(params[name].shape), layout)),
            layout=layout,
            format=format,
            scales=given,
        )
        for name, (format, layout) in quantizer.plan(params, state).items()
    }


def _refuse(cause: str) -> NoReturn:
    raise ValueError(
        f"this chain cannot be streamed: {cause}. Change that, or use sf.oneshot in memory."
    )
