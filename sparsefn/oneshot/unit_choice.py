"""The stage before solving that chooses which whole channels and heads go."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from sparsefn.base.masks import intersect_masks
from sparsefn.base.progress import print_line
from sparsefn.base.trees import Leaves, State
from sparsefn.core.link import Link, Links
from sparsefn.models.weights import all_weights, embedding_names
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.link_hooks import apply_oneshot
from sparsefn.oneshot.mending import Mending, still_running
from sparsefn.oneshot.problems import Plan, solvable, targets_of
from sparsefn.oneshot.structure import own_biases, running_times
from sparsefn.oneshot.unit_costs import eliminations
from sparsefn.pruning.channels import Coupled, Cut
from sparsefn.pruning.removal import Removal
from sparsefn.pruning.target import MaskTarget
from sparsefn.shrinking.channels import channels
from sparsefn.solving.problem import Goal
from sparsefn.solving.solvers import Solver


class Choice(NamedTuple):
    """A chain whose pruners of whole units have their masks.

    Attributes:
        removals: what those pruners remove.
        readers: layers that read filters which a pattern prunes, and that the pattern does not mask.
    """

    links: Links
    removals: list[Removal]
    readers: dict[str, Goal]

    @property
    def silences_units(self) -> bool:
        """Whether some are zero before they are read, so that only the dense model shows what they gave."""
        return any(
            cut.role == "writes" and (group.normed or not removal.are_closed)
            for removal in self.removals
            for group in removal.groups.values()
            for cut in group.cuts
        )


def chosen_units(
    links: Links, params: Leaves, state: State, data: Calibration, solver: Solver
) -> Choice:
    """Ranks the units of each pruner that leaves that to a solver. The others keep their own scores."""
    choice = Choice(chosen := dict(links), [], {})
    for at, (key, link) in enumerate(links.items()):
        if not (solver.removes_units and link.masks and _removals(key, link, params, state)):
            continue
        earlier = {k: one for k, one in list(chosen.items())[:at] if one.masks}
        pruned = apply_oneshot(earlier, params, state, data)[0]
        for removal, targeted in _removals(key, link, pruned, state).items():
            choice.removals.append(removal)
            layers = _layers(data, params, targeted)
            groups = dict(removal.groups)
            if not removal.are_closed and solver.equalizes:  # else no other leaf may change
                found = _readers(groups, data, layers)
                choice.readers.update(
                    {c.leaf: layers[c.leaf] for cuts in found.values() for c in cuts}
                )
                groups |= {n: Coupled(groups[n].number, cuts) for n, cuts in found.items()}
            ranked = {name: groups[name] for name in removal.most}
            biased = _biases(data, params, solver)
            if orders := eliminations(ranked, removal.most, layers, biased, data, solver):
                chosen[key] = _with_masks(chosen[key], removal.masks(orders))
    return choice


def mended(
    choice: Choice, plan: Plan, params: Leaves, state: State, data: Calibration, solver: Solver
) -> tuple[Plan, Mending | None]:
    """`plan` with the readers to refit, and what solving must do beside it. `state` has the masks."""
    names = {n for one in choice.removals for group in one.groups.values() for n in group.members}
    patterns = {name: goal.pattern for name, goal in plan.goals.items() if goal.pattern}
    blocked = {name for name, one in patterns.items() if one.cut and not one.function}
    if not (solver.removes_units and (names | blocked) & plan.goals.keys()):
        return plan, None
    masks: Leaves = {}
    for key, link in choice.links.items():
        masks = intersect_masks(masks, link.masks(state[key]) if link.masks else {})
    taken = {*plan.goals, *masks, *plan.viewed_earlier}
    for name in (name for name in choice.readers if name not in taken):
        held = params[name].new_ones((), dtype=torch.bool).expand(params[name].shape)
        plan = replace(plan, goals={**plan.goals, name: replace(choice.readers[name], held=held)})
    narrowed = {*names, *choice.readers} & plan.goals.keys()
    layers = narrowed | blocked
    biases = {name: bias for name, bias in _biases(data, params, solver).items() if name in layers}
    closed = (one.groups.values() for one in choice.removals if one.are_closed)
    running = still_running((group for groups in closed for group in groups), masks)
    of_biases = {name: masks[name] for name in biases.values() if name in masks}
    return plan, Mending(narrowed, biases, of_biases, running)


def _removals(key: str, link: Link, params: Leaves, state: State) -> dict[Removal, dict[str, Goal]]:
    """What the link removes, each with the leaves that it asks a solver to refit."""
    found: dict[Removal, dict[str, Goal]] = {}
    for name, target in targets_of(key, link, params, state[key]).items():
        if isinstance(target, MaskTarget) and target.removal:
            goal = Goal(name, tuple(params[name].shape), target.layout)
            found.setdefault(target.removal, {})[name] = goal
    return found


def _layers(data: Calibration, params: Leaves, targeted: Mapping[str, Goal]) -> dict[str, Goal]:
    """Those that run, and that a solver can refit."""
    known = {
        name: Goal(name, tuple(params[name].shape), layout)
        for name, layout in all_weights(data.model).items()
        if name in params
    }
    goals = solvable({**known, **targeted}, embedding_names(data.model))
    return {name: goals[name] for name in running_times(data.operations) if name in goals}


def _biases(data: Calibration, params: Leaves, solver: Solver) -> dict[str, str]:
    found = own_biases(data.operations) if solver.equalizes else {}
    return {layer: bias for layer, bias in found.items() if bias in params}


def _with_masks(link: Link, masks: Leaves) -> Link:
    """`link`, which takes these masks and no longer asks for them."""

    def oneshot(params: Leaves, state: State, **extras: Any) -> Any:
        return link.call("oneshot", params, state, **{**extras, "solved": masks | extras["solved"]})

    def problem(params: Leaves, state: State | None) -> dict[str, Any]:
        targets = targets_of(link.name, link, params, state)
        return {
            n: MaskTarget(layout=one.layout) if n in masks else one for n, one in targets.items()
        }

    return replace(link, oneshot=oneshot, problem=problem)


def _readers(
    groups: Mapping[str, Coupled], data: Calibration, layers: Mapping[str, Goal]
) -> dict[str, tuple[Cut, ...]]:
    """For groups of a pattern that hold only writers, the inputs that go dead with their units."""
    writers = {
        name: [cut for cut in group.cuts if cut.role == "writes"]
        for name, group in groups.items()
        if not any(cut.role == "reads" for cut in group.cuts)
    }
    leaves = [cut.leaf for cuts in writers.values() for cut in cuts]
    traced = _traced(data, leaves) if leaves else []
    found = {}
    for name, cuts in writers.items():
        read = (cut for group in traced for cut in _reading(group, cuts, data))
        if own := tuple(cut for cut in read if cut.leaf in layers):
            found[name] = own
    return found


def _traced(data: Calibration, writers: list[str]) -> list[Coupled]:
    args, kwargs = data.sample(0)[0]
    with contextlib.suppress(Exception):  # a model may raise anything when it is made narrower
        found = channels(data.model, args or kwargs, include=lambda name, leaf: name in writers)
        return list(found.groups.values())
    print_line("The pruned filters cannot be followed, so they are ranked by their own outputs.")
    return []


def _reading(traced: Coupled, pruned: list[Cut], data: Calibration) -> Iterator[Cut]:
    """The readers of a traced group, by the units of the `pruned` cuts if those silence its own."""
    writers = {cut.leaf: cut for cut in traced.cuts if cut.role == "writes"}
    readers = [cut for cut in traced.cuts if cut.role == "reads"]
    ours = next((cut for cut in pruned if cut.leaf in writers), None)
    if ours is None or (theirs := writers[ours.leaf]).axis != ours.axis or theirs.units.min() < 0:
        return
    times = running_times(data.operations)
    written, read = (
        [at for n in names for at in times.get(n, ())]
        for names in (writers, [c.leaf for c in readers])
    )
    is_stream = max(written, default=0) > min(read, default=0)  # where others go on writing
    if is_stream and writers.keys() - {cut.leaf for cut in pruned}:
        return
    units = ours.units.new_full((traced.number + 1,), -1).index_put_((theirs.units,), ours.units)
    if units[theirs.units].equal(ours.units):  # else ours are only parts of its units
        yield from (cut._replace(units=units[cut.units]) for cut in readers)
