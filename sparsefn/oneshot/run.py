"""Taking every link of a chain to its end at once."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base import collectives, trees
from sparsefn.base.frozen import marked_like
from sparsefn.base.selectors import Selector
from sparsefn.base.sharding import require_unsharded
from sparsefn.base.trees import Leaves, State, Tree
from sparsefn.core.link import Links
from sparsefn.core.phases import compute_view, enter_contexts, probe_hooks
from sparsefn.core.transform import Transform
from sparsefn.models.batches import Call
from sparsefn.models.lockstep import ModelVariant
from sparsefn.models.weights import embedding_names
from sparsefn.oneshot.calibration import Calibration, with_buffers
from sparsefn.oneshot.link_hooks import apply_oneshot
from sparsefn.oneshot.observer import Observer
from sparsefn.oneshot.problems import choosers, goals_of, require_fit
from sparsefn.oneshot.reparametrize import balanced
from sparsefn.oneshot.self_generation import generated
from sparsefn.oneshot.solve_layers import Solved, solved_layers
from sparsefn.solving.problem import Goal
from sparsefn.solving.solvers import Solver, refit

_HELD_OUT = 4  # one call in so many


def oneshot(
    tx: Transform,
    params: Tree,
    *,
    model: nn.Module | None = None,
    batches: Iterable[Any] | None = None,
    solver: Solver | None = None,
    device: torch.device | str | None = None,
    seed: int | Tensor = 0,
    trainable: Selector | None = None,
    group: collectives.ProcessGroup = None,
) -> tuple[Tree, State]:
    """Compress without training: masks at their targets, and scales fixed in the state.

    The result can be finalized, or trained further with the same `tx`.

    Args:
        model, batches: calibration data, for a solver and for the scales of activations. A batch is a
            tensor, a tuple of the model's positional arguments or a mapping of its keywords.
        solver: one of `sf.solvers`. By default `refit()`.
        device: where to run the model and solve. Leaves go there one layer at a time.
        group: ranks that each make this same call. They share the batches, and all get the result.
    """
    if (model is None) != (batches is None):
        raise ValueError("calibration needs both model= and batches=")
    own = trees.tensors(params)
    given = marked_like({name: leaf.detach() for name, leaf in own.items()}, own)
    if model is None or batches is None:
        if solver is not None and solver != Solver("nearest"):
            raise ValueError("a solver needs data: pass model= and batches=, or leave solver= out")
        start = functools.partial(tx.init, seed=seed, trainable=trainable)
        leaves, state = apply_oneshot(tx.links, given, start(given), None)
    else:
        solver = refit() if solver is None else solver
        require_fit(solver, tx.links)
        require_unsharded(given, "calibration")
        data = Calibration.of(model, batches, given, device).shared_by(group)
        example = data.calls[0][0] or data.calls[0][1]
        start = functools.partial(
            tx.init, seed=seed, trainable=trainable, model=model, example=example
        )
        skips = {key: link for key, link in tx.links.items() if link.stage == "skip"}
        _, state = apply_oneshot(skips, given, start(given), None)
        # Solvers need every digit.
        with torch.autocast(data.device.type, enabled=False), enter_contexts(skips, state, {}):
            leaves, state = _calibrated(tx, given, state, data, solver, int(seed))
    # A link may keep a copy of the weights, which must be the compressed ones.
    copying = [
        key
        for key, link in tx.links.items()
        if link.stage in ("any", "average") and not (link.oneshot or link.masks)
    ]
    if copying:
        fresh = start(marked_like(leaves, given))
        state.update({key: fresh[key] for key in copying})
    return trees.replace(params, marked_like(trees.without_aliasing(leaves, given), given)), state


def _calibrated(
    tx: Transform, params: Leaves, state: State, data: Calibration, solver: Solver, seed: int
) -> tuple[Leaves, State]:
    if solver.balance is not None:
        params = balanced(solver.balance, params, _asked(tx.links, params, state, solver)[0], data)
        data = dataclasses.replace(data, dense=with_buffers(data.model, params))
    if solver.solve is None:
        return apply_oneshot(tx.links, params, state, data)
    # Refitting a head would also change the embedding that it is tied to, under the layers before it.
    goals, chooser, others = _asked(tx.links, params, state, solver, embedding_names(data.model))
    if not goals:
        return apply_oneshot(tx.links, params, state, data)

    # The solved model will follow the dense one, so it can be solved for that one's activation ranges.
    settled = {key: link for key, link in tx.links.items() if link.probes and solver.follows_dense}
    _, state = apply_oneshot(settled, params, state, data)
    edits = {key: link for key, link in settled.items() if link.stage in ("sparsify", "quantize")}
    calls, judged = _held_out(data.calls, goals) if edits else (data.calls, ())
    more = generated(data, solver.generates, seed) if solver.generates else []
    solved: dict[str, Solved] = {}

    def load(name: str) -> Tensor:
        return solved[name].weight if name in solved else others.get(name, data.dense(name))

    for name, solution in solved_layers(
        solver,
        goals,
        dataclasses.replace(data, calls=[*calls, *more]),
        ModelVariant(load, probe_hooks(edits, params, params, state)[0]),
        _fold_factors(tx.links, params, state, goals),
        partly=bool(judged),
    ):
        solved[name] = solution
    result = apply_oneshot(tx.links, params, state, data, solved, chooser, settled)
    if not judged:
        return result
    nearest = apply_oneshot(tx.links, params, state, data, settled=settled)
    return min(result, nearest, key=lambda one: Observer(data, tx.links, *one).distance(judged))


def _held_out(
    calls: Sequence[Call], goals: dict[str, Goal]
) -> tuple[Sequence[Call], Sequence[Call]]:
    """The calls to solve on, and those on which to choose between solved and nearest weights.

    Eight bits lose so little that refitting to clipped inputs can cost more than it wins.
    """
    if any(
        g.pattern or g.held is not None or not g.format or g.format.bits < 8 for g in goals.values()
    ):
        return calls, ()
    kept = [call for at, call in enumerate(calls, 1) if at % _HELD_OUT]
    return kept, calls[_HELD_OUT - 1 :: _HELD_OUT] or calls


def _asked(
    links: Links, params: Leaves, state: State, solver: Solver, unsolved: Collection[str] = ()
) -> tuple[dict[str, Goal], dict[str, str], Leaves]:
    """The goals, the pruner that each mask is for, and the leaves with no goal as they will ship."""
    on_weights = {key: link for key, link in links.items() if not link.probes}
    plain, state = apply_oneshot(on_weights, params, state, None)
    chooser = choosers(on_weights, state, solver)
    goals = goals_of(on_weights, params, state, chooser)
    goals = {name: goal for name, goal in goals.items() if name not in unsolved}
    shipped = [
        name for key, link in on_weights.items() if link.claims for name in link.claims(state[key])
    ]
    view = plain if set(shipped) <= set(goals) else compute_view(on_weights, plain, state)
    return goals, chooser, {name: leaf for name, leaf in view.items() if name not in goals}


def _fold_factors(links: Links, params: Leaves, state: State, goals: dict[str, Goal]) -> Leaves:
    """What folding multiplies each weight by."""
    folds = {key: link for key, link in links.items() if link.stage == "fold"}
    ones = {name: params[name].new_ones(()).expand(goal.shape) for name, goal in goals.items()}
    view = compute_view(folds, {**params, **ones}, state)
    return {name: view[name] for name in ones if view[name] is not ones[name]}
