"""`oneshot`: taking every link of a chain to its end at once, with no training."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base import collectives, trees
from sparsefn.base.donated import require_not_donated
from sparsefn.base.frozen import marked_like
from sparsefn.base.layout import Layout
from sparsefn.base.selectors import Selector
from sparsefn.base.sharding import require_unsharded
from sparsefn.base.trees import Leaves, State, Tree
from sparsefn.base.validation import format_names
from sparsefn.core.link import Link, Links
from sparsefn.core.phases import compute_view, enter_contexts, probe_hooks
from sparsefn.core.transform import Transform
from sparsefn.models.batches import Call
from sparsefn.models.huggingface import can_generate, is_causal_language_model
from sparsefn.models.isolation import run_swapped
from sparsefn.models.weight_norm import fold_norms, match_norms, norm_names, unfold_norms
from sparsefn.models.weights import embedding_names, product_names, weights
from sparsefn.oneshot.bias_correction import corrected_layers
from sparsefn.oneshot.calibration import Calibration, ordered_by_content
from sparsefn.oneshot.end_to_end import distilled
from sparsefn.oneshot.link_hooks import apply_oneshot, require_oneshot_hooks, same_tensors
from sparsefn.oneshot.observer import Observer
from sparsefn.oneshot.problems import (
    Plan,
    make_plan,
    require_solver,
    require_work,
    rounds_activations,
    solvable,
    tied_heads,
)
from sparsefn.oneshot.reparametrize import (
    changes_output,
    equalizing_edits,
    may_equalize,
    reparametrized,
    with_edits,
)
from sparsefn.oneshot.self_generation import blended
from sparsefn.oneshot.solutions import Solutions
from sparsefn.oneshot.solve_layers import solved_layers
from sparsefn.oneshot.structure import reworked_layers, running_times
from sparsefn.oneshot.unit_choice import chosen_units, mended
from sparsefn.solving.solvers import Reparametrization, Rescaling, Solver, refit

_HELD_OUT = 4  # one call in so many


def oneshot(
    tx: Transform,
    params: Tree,
    *,
    model: nn.Module | None = None,
    batches: Iterable[Any] | None = None,
    buffers: Leaves | None = None,
    solver: Solver | Reparametrization | None = None,
    device: torch.device | str | None = None,
    seed: int | Tensor = 0,
    trainable: Selector | None = None,
    group: collectives.ProcessGroup = None,
    tokenizer: Any = None,
) -> tuple[Tree, State]:
    """Compresses a trained model with no training: masks go to their targets, and scales are fixed.

    With calibration data, a solver chooses the masks and scales layer by layer, and adjusts the
    remaining weights. With none, pruners use their own scores and weights go to the nearest level.
    A causal language model of transformers needs no batches, as it writes its own text. The default
    solver adds such text to any batches, so that the result holds on other kinds than theirs.

    Args:
        tx: the chain of pruners and quantizers. It may hold an optimizer too.
        params: the trained parameters, which are not changed.
        model: the module to run on `batches`. It runs on `params`, in eval mode.
        batches: calibration data, for the solver and for the scales of activations. A batch is a
            tensor, a tuple of the model's positional arguments or a mapping of its keywords.
        buffers: the buffers that were trained with `params`, such as BatchNorm's statistics. By
            default they are the module's own.
        solver: one of `sf.solvers`. By default, `refit()` runs on each layer that it can solve. A
            solver that you name is refused if it has nothing to do, or cannot do all of it.
        device: where to run the model and solve. Leaves go there one layer at a time.
        seed: as in `tx.init`.
        trainable: as in `tx.init`, for training on from the result.
        group: ranks that each make this same call. They share the batches, and all get the result.
        tokenizer: with it, a language model writes more kinds of text, and chats. By default it is the
            one that is stored with the model's files, if there is one.

    Returns:
        `(params, state)`, to pass to `sf.finalize` or to train further with the same `tx`.

    >>> model, batches = torch.nn.Linear(8, 4), [torch.randn(64, 8)]
    >>> tx = sf.prune(sf.weights(model), 0.5)
    >>> params, state = sf.oneshot(tx, sf.params(model), model=model, batches=batches)
    >>> sf.finalize(tx, params, state)["weight"]
    Compressed((4, 8), torch.float32, 50.0% pruned)
    """
    if (model is None) != (batches is None) and (
        model is None or not is_causal_language_model(model)
    ):
        raise ValueError(
            "calibration needs both model= and batches=. Only a causal language model of "
            "transformers writes its own."
        )
    if solver is not None:
        require_solver(solver)
    own = trees.tensors(params)
    require_not_donated(own)
    detached = {name: leaf.detach() for name, leaf in own.items()}
    given = marked_like(fold_norms(detached), own)
    buffers = {name: leaf.detach() for name, leaf in trees.tensors(buffers or {}).items()}
    folds = {k: link for k, link in tx.links.items() if link.traits.rescales and link.probes}
    init: Callable[..., State] = functools.partial(tx.init, seed=seed, trainable=trainable)
    data, generates = None, (solver or refit()).generates
    blend = functools.partial(blended, multiple=generates, tokenizer=tokenizer)
    if model is not None:
        require_unsharded(given, "calibration")
        data = Calibration.of(model, batches, {**given, **buffers}, device).shared_by(group)
        data = data if data.calls else blend(data, seed=int(seed))
        init = functools.partial(init, model=model, example=data.calls[0][0] or data.calls[0][1])
        if buffers and folds:  # they take their statistics from the module
            init = functools.partial(_while_holding, model, {**given, **buffers}, init)
    elif solver is not None and (isinstance(solver, Reparametrization) or solver.solve):
        raise ValueError("a solver needs data: pass model= and batches=, or leave solver= out")
    state = init(given)
    require_oneshot_hooks(tx.links, given, state)

    if data is None:
        leaves, state = apply_oneshot(tx.links, given, state, None)
    else:
        data = blend(data, seed=int(seed))
        # A link that reaches into the module, as skip_layers does, is in force while it runs.
        shipped = {key: link for key, link in tx.links.items() if not link.traits.training_only}
        contexts = {key: link for key, link in shipped.items() if link.context}
        _, ended = apply_oneshot(contexts, given, state, data)
        # Solvers need every digit.
        with torch.autocast(data.device.type, enabled=False), enter_contexts(contexts, ended, {}):
            if buffers:
                _require_same_statistics(folds, given, state, data)
            leaves, state = _calibrate(tx.links, given, state, data, solver, int(seed))
    leaves = unfold_norms(leaves, given, detached)
    state = _reinitialised(tx.links, state, lambda: init(marked_like(leaves, given)))
    return trees.replace(
        params, marked_like(trees.without_aliasing(leaves, detached), given)
    ), state


def _calibrate(
    links: Links,
    params: Leaves,
    state: State,
    data: Calibration,
    named: Solver | Reparametrization | None,
    seed: int,
) -> tuple[Leaves, State]:
    """The stages of a run with data: reparametrize, solve, and then call each link's hook."""
    solver = named or refit()
    params, data, solver = _reparametrize(links, params, state, data, solver)
    if solver.solve is None:
        return apply_oneshot(links, params, state, data)
    choice = chosen_units(links, params, state, data, solver)
    links = choice.links
    plan, unsolved, plain_state = _plan(links, params, state, data, solver, strict=named is solver)
    if not plan.goals:
        return apply_oneshot(links, params, state, data)
    plan, mending = mended(choice, plan, params, plain_state, data, solver)
    if choice.silences_units:
        solver = dataclasses.replace(solver, follows_dense=True)

    # The masks that the solver works under must be the ones that ship, so they are not chosen again.
    waiting = {*plan.mask_owners.values(), *plan.grid_owners.values()}
    waiting.update(*plan.followers.values())
    masked = {k: plain_state[k] for k, link in links.items() if link.masks and k not in waiting}
    del plain_state
    # The solved model will follow the dense one, so it can be solved for that one's activation ranges.
    calibrated = {
        k: link for k, link in links.items() if solver.follows_dense and _on_activations(link)
    }
    _, state = apply_oneshot(calibrated, params, {**state, **masked}, data)
    finished = [*masked, *calibrated]
    in_force = {
        key: link
        for key, link in calibrated.items()
        if not (link.traits.training_only or link.traits.rescales)
    }
    factors = _view_factors(links, params, state, plan)
    only_bytes = bool(in_force) and all(goal.only_rounds_to_bytes for goal in plan.goals.values())
    only_integers = all(goal.format and goal.format.integer_bits for goal in plan.goals.values())
    if only_bytes and only_integers and named is None and not can_generate(data.model):
        corrected = dict(corrected_layers(plan.goals, Observer(data, {}, params, {}), factors))
        return apply_oneshot(links, params, state, data, corrected, plan, finished)
    calls, held_out = _hold_out(data.calls) if only_bytes else (data.calls, ())
    solved = Solutions(plan.goals)
    norms = norm_names(params)

    def load(name: str) -> Tensor:
        return solved.weight(name) if name in solved else unsolved.get(name, data.dense(name))

    solving = dataclasses.replace(data, calls=calls)
    current = mending.loading(load, data.dense) if mending else load
    runner = data.runner(current, probe_hooks(in_force, params, params, state)[0])
    layers = solved_layers(
        solver, plan.goals, solving, runner, factors, partly=bool(held_out), mending=mending
    )
    for name, solution in layers:
        solved.add(name, solution)  # where `load` finds it for the next layer
        if (norm := norms.get(name)) is not None:
            unsolved[norm] = match_norms({name: solution.weight, norm: unsolved[norm]}, {})[norm]
    solutions, vectors = solved.decoded(), dict[str, Tensor]()
    if solver.distills and not (factors or norms):
        solutions, vectors = distilled(solutions, plan.goals, data, runner)
    if mending:
        vectors |= {name: mending.shifted(name, params[name]) for name in mending.shifts}
    result = apply_oneshot(links, params | vectors, state, data, solutions, plan, finished)
    if not held_out:
        return result
    nearest = apply_oneshot(links, params, state, data, finished=finished)
    return min(result, nearest, key=lambda one: Observer(data, links, *one).distance(held_out))


def _reparametrize(
    links: Links,
    params: Leaves,
    state: State,
    data: Calibration,
    solver: Solver | Reparametrization,
) -> tuple[Leaves, Calibration, Solver]:
    """Runs the stages before the solver: those that were named, and any that it asks for."""
    is_named, is_rescaled = isinstance(solver, Reparametrization), False
    planned = functools.partial(_plan, links, params, state, data, solver, strict=is_named)
    goals = planned()[0].goals if is_named else {}
    while isinstance(solver, Reparametrization):
        params, data = reparametrized(solver, params, goals, data)
        solver, is_rescaled = solver.then, isinstance(solver, Rescaling)
    if solver.equalizes and not is_rescaled and may_equalize(links, data):
        edits = equalizing_edits(links, params, goals or planned()[0].goals, data)
        params, data = with_edits(edits, params, data)
    return params, data, solver


def _on_activations(link: Link) -> bool:
    return link.probes is not None and not (link.masks or link.problem)


def _plan(
    links: Links,
    params: Leaves,
    state: State,
    data: Calibration,
    solver: Solver | Reparametrization,
    strict: bool,
) -> tuple[Plan, Leaves, State]:
    """Runs the links with no solver, to learn what they ask of one.

    Returns:
        The plan for the layers that can be solved, all other leaves as they will ship, and the state
        of that run. If `strict`, it raises unless `solver` can do all its work.
    """
    on_weights = {key: link for key, link in links.items() if not _on_activations(link)}
    pruned, state = apply_oneshot(on_weights, params, state, data)
    undeclared = any(link.masks and not link.problem for link in links.values())
    layers = _known_layers(data) if undeclared else {}
    plan = make_plan(links, pruned, state, chooses_masks=solver.chooses_masks, layers=layers)
    goals = solvable(plan.goals, embedding_names(data.model))
    goals |= tied_heads(plan.goals, data) if isinstance(solver, Solver) else {}
    reworked = reworked_layers(data.operations, goals) if goals else []
    if reworked and strict:
        raise ValueError(
            f"the solver {solver.name} cannot solve {format_names(reworked)}: those layers run, but "
            "not as a linear layer or a convolution on the stored weight. They may standardize it "
            "first. Leave solver= out, to compress them with no data, or leave them out with "
            f"sf.weights(model, exclude={reworked[0]!r})."
        )
    unused = data.training_only if goals.keys() - running_times(data.operations).keys() else ()
    goals = {name: goal for name, goal in goals.items() if name not in {*reworked, *unused}}
    rounds_others = plan.viewed_earlier or not plan.grid_owners.keys() <= goals.keys()
    if rounds_others or any(link.view and not link.problem for link in on_weights.values()):
        pruned = compute_view(on_weights, pruned, state)
    plan = dataclasses.replace(plan, goals=goals)
    if strict:
        activations = any(rounds_activations(link, state[key]) for key, link in links.items())
        require_work(solver, plan, activations)
    pruned = match_norms(pruned | {name: params[name] for name in goals}, pruned)
    return plan, {name: leaf for name, leaf in pruned.items() if name not in goals}, state


def _known_layers(data: Calibration) -> dict[str, Layout]:
    """The layouts of the layers that run, and whose kind `sf.weights` knows."""
    names = product_names(data.model) & running_times(data.operations).keys()
    return dict(weights(data.model, include=lambda name, leaf: name in names)) if names else {}


def _hold_out(calls: Sequence[Call]) -> tuple[Sequence[Call], Sequence[Call]]:
    """The calls to solve on, and those on which to choose between solved and nearest weights.

    Eight bits lose so little that refitting to clipped inputs can cost more than it wins.
    """
    ordered = ordered_by_content(calls)
    kept = [call for at, call in enumerate(ordered, 1) if at % _HELD_OUT]
    return kept, ordered[_HELD_OUT - 1 :: _HELD_OUT] or ordered


def _view_factors(links: Links, params: Leaves, state: State, plan: Plan) -> Leaves:
    """What links such as `fold_batch_norm` multiply each weight by, before it is rounded."""
    ones = {name: params[name].new_ones(()).expand(goal.shape) for name, goal in plan.goals.items()}
    factors, passed = dict(ones), set()
    for key, link in links.items():
        passed.add(key)
        if link.traits.rescales:
            view = compute_view({key: link}, {**params, **factors}, state)
            factors |= {n: view[n] for n in factors if plan.grid_owners.get(n) not in passed}
    return {name: factor for name, factor in factors.items() if factor is not ones[name]}


def _while_holding(
    model: nn.Module, leaves: Leaves, init: Callable[[Leaves], State], params: Leaves
) -> State:
    """`init(params)`, with `leaves` in the module in place of its own."""
    return run_swapped(model, leaves, lambda: init(params))[0]


def _require_same_statistics(folds: Links, params: Leaves, state: State, data: Calibration) -> None:
    """Raises if a link has folded other statistics into the weights than the buffers hold."""
    for key, link in folds.items():
        if changes_output(data, params, Observer(data, {key: link}, params, state).runner):
            raise ValueError(
                f"{key} holds other statistics than buffers= of sf.oneshot. Give it the same "
                "ones, or leave its own buffers= out."
            )


def _reinitialised(links: Links, state: State, init: Callable[[], State]) -> State:
    """`state`, where each link that may have kept a copy of the weights has the compressed ones."""
    copying = {
        key: link
        for key, link in links.items()
        if link.oneshot is None and any(map(trees.is_trainable, trees.tensors(state[key]).values()))
    }
    fresh, state = init() if copying else {}, dict(state)
    for key, link in copying.items():
        # Masks that were chosen at init have been applied, and must stay.
        if link.masks is None or same_tensors(link.masks(state[key]), link.masks(fresh[key])):
            state[key] = fresh[key]
    return state
