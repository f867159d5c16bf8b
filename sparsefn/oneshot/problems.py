"""From the links' `problem` hooks to one goal for each weight."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from sparsefn.base.layout import Layout
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import format_names
from sparsefn.core.link import ROUNDED_ACTIVATIONS, Link, Links
from sparsefn.core.phases import chain_masks
from sparsefn.models.huggingface import is_causal_language_model
from sparsefn.models.weights import embedding_names
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.structure import running_times
from sparsefn.pruning.target import MaskTarget
from sparsefn.quantization.target import GridTarget
from sparsefn.solving.problem import Goal
from sparsefn.solving.solvers import Reparametrization, Solver

Targets = dict[str, MaskTarget | GridTarget]

_NEEDS = {
    "prune": "sf.prune with its default score and no together= (or a pruner of your own whose "
    "`problem` hook gives an sf.MaskTarget with a sparsity)",
    "quantize": "sf.quantize (or a quantizer of your own whose `problem` hook gives an "
    "sf.GridTarget)",
    "quantize_activations": "sf.quantize_activations",
}


@dataclass(frozen=True)
class Plan:
    """What a chain asks of a solver. Everything is by leaf.

    Attributes:
        goals: what each weight must become.
        mask_owners: the link that takes the mask which the solver chooses.
        grid_owners: the link that takes the grid which the solver chooses.
        followers: the links that come after that one and ask nothing of a solver, as `keep_zeros`
            does. They choose their masks once it has chosen its own.
        masked_later: the link whose mask comes after one that the solver could have chosen.
        viewed_earlier: the link that changes the values before they are rounded. A solver cannot
            work back from that, so the goal has no format.
    """

    goals: dict[str, Goal] = field(default_factory=dict)
    mask_owners: dict[str, str] = field(default_factory=dict)
    grid_owners: dict[str, str] = field(default_factory=dict)
    followers: dict[str, list[str]] = field(default_factory=dict)
    masked_later: dict[str, str] = field(default_factory=dict)
    viewed_earlier: dict[str, str] = field(default_factory=dict)


def targets_of(key: str, link: Link, params: Leaves, state: State | None) -> Targets:
    """The checked result of the link's `problem` hook. `state` is the link's own."""
    targets = link.problem(params, state) if link.problem else {}
    if not isinstance(targets, Mapping) or not all(
        name in params and isinstance(target, MaskTarget | GridTarget)
        for name, target in targets.items()
    ):
        raise ValueError(
            f"the problem hook of {key} must return a dict from the names of parameters to an "
            f"sf.MaskTarget or an sf.GridTarget, not {targets!r}"
        )
    return dict(targets)  # type: ignore[arg-type]


def make_plan(
    links: Links,
    params: Leaves,
    state: State | None,
    *,
    chooses_masks: bool,
    layers: Mapping[str, Layout],
) -> Plan:
    """Joins the links' targets.

    Args:
        params: the parameters as the links prune them with no solver, or only their shapes.
        state: the state that goes with them, or None if they are only shapes.
        chooses_masks: whether the solver chooses masks where a link lets it.
        layers: the layers to refit under the masks of a link that has no `problem` hook.
    """
    plan = Plan()
    targets: dict[str, Targets] = {}
    masks: dict[str, Leaves] = {}
    for key, link in links.items():
        targets[key] = targets_of(key, link, params, None if state is None else state[key])
        masks[key] = link.masks(state[key]) if link.masks and state is not None else {}
        if link.problem is None:
            pruned = [n for n, mask in masks[key].items() if n in layers and not mask.all()]
            targets[key] = {name: MaskTarget(layout=layers[name]) for name in pruned}
    if state is not None:
        plan.viewed_earlier.update(_viewed_before_rounding(links, params, state, targets))

    for key, link in links.items():
        # The solver stands in only for the last link that masks a leaf.
        for name in masks[key].keys() & plan.mask_owners.keys():
            if link.problem and name not in targets[key]:
                plan.followers.setdefault(name, []).append(key)
                continue
            del plan.mask_owners[name]
            plan.followers.pop(name, None)
            plan.masked_later[name] = key
            plan.goals[name] = replace(plan.goals[name], pattern=None, sparsity=0.0)
        for name, target in targets[key].items():
            layout = target.layout
            goal = plan.goals.get(name, Goal(name, tuple(params[name].shape), layout))
            if isinstance(target, GridTarget):
                if name in plan.viewed_earlier:
                    continue
                if plan.grid_owners.setdefault(name, key) != key:
                    raise ValueError(
                        f"{name!r} would be quantized twice, by {plan.grid_owners[name]} and by "
                        f"{key}. Give each of them its own leaves."
                    )
                goal = replace(goal, layout=layout, format=target.format)
                goal = replace(goal, scales=target.scales, fixed=target.grid)
            elif chooses_masks and target.sparsity is not None:
                plan.mask_owners[name] = key
                plan.masked_later.pop(name, None)
                goal = replace(
                    goal, layout=layout, pattern=target.pattern, sparsity=target.sparsity
                )
            plan.goals[name] = goal

    # The solver works under every mask that does not wait for its own.
    for key, own in masks.items():
        for name in own.keys() & plan.goals.keys():
            if key != plan.mask_owners.get(name) and key not in plan.followers.get(name, ()):
                goal = plan.goals[name]
                held = own[name] if goal.held is None else goal.held & own[name]
                plan.goals[name] = replace(goal, held=held)
    return plan


def solvable(goals: Mapping[str, Goal], embeddings: set[str]) -> dict[str, Goal]:
    """The goals of weights that multiply an input. Of the others, a solver takes only `tied_heads`."""
    return {
        name: goal
        for name, goal in goals.items()
        if len(goal.shape) > 1 and not goal.layout.lookup and name not in embeddings
    }


def tied_heads(goals: Mapping[str, Goal], data: Calibration) -> dict[str, Goal]:
    """The goals that only round a language model's embedding, where that is its head too."""
    tables = embedding_names(data.model) if is_causal_language_model(data.model) else set()
    return {
        name: goal
        for name, goal in goals.items()
        if name in tables
        and not (goal.pattern or goal.held is not None or goal.layout.lookup)
        and name in running_times(data.operations)
    }


def require_solver(solver: object) -> None:
    if not isinstance(solver, Solver | Reparametrization):
        raise TypeError(
            "solver must be the result of calling one of sf.solvers, or sf.solvers.Solver(name, fn) "
            f"for a function of your own, not {solver!r}"
        )


def require_work(solver: Solver | Reparametrization, plan: Plan, rounds_activations: bool) -> None:
    """Raises unless a solver that the user named will run on all that it was named for."""
    if plan.viewed_earlier:
        raise ValueError(
            f"the solver {solver.name} cannot round {format_names(plan.viewed_earlier)}, because the "
            f"view of {next(iter(plan.viewed_earlier.values()))} changes their values first. If it only "
            "multiplies them, give it traits=sf.Traits(rescales=True). Otherwise leave solver= out."
        )
    if "prune" in solver.needs and (masked := [n for n in plan.masked_later if n in plan.goals]):
        raise ValueError(
            f"the solver {solver.name} cannot choose the masks of {format_names(masked)}, because "
            f"{plan.masked_later[masked[0]]} masks them after their pruner. Put it before that pruner."
        )
    goals = plan.goals.values()
    found = {
        "prune": any(g.pattern or (g.held is not None and not solver.chooses_masks) for g in goals),
        "quantize": any(goal.format for goal in goals),
        "quantize_activations": rounds_activations,
    }
    missing = [_NEEDS[need] for need in solver.needs if not found[need]]
    if missing or not goals:
        raise ValueError(
            f"the solver {solver.name} has nothing to do: it needs "
            f"{(missing or ['a pruner or a quantizer'])[0]} in the chain, on a layer that is no "
            "embedding. Add that, or leave solver= out."
        )


def rounds_activations(link: Link, state: State) -> bool:
    """Whether `link`, with its own `state`, quantizes any activation."""
    return link.claims is not None and ROUNDED_ACTIVATIONS in link.claims(state).values()


def _viewed_before_rounding(
    links: Links, params: Leaves, state: State, targets: Mapping[str, Targets]
) -> dict[str, str]:
    """For each weight that a view changes before a later link rounds it, the link with that view."""
    found: dict[str, str] = {}
    rounded_later: set[str] = set()
    for key, link in reversed(list(links.items())):
        rounded = {name for name, target in targets[key].items() if isinstance(target, GridTarget)}
        if link.view and rounded_later and not (rounded or link.traits.rescales):
            view = link.call("view", params, state[key], masks=chain_masks(links, state))
            found |= {
                name: key
                for name, values in view.items()
                if name in rounded_later and not torch.equal(values, params[name])
            }
        rounded_later |= rounded
    return found
