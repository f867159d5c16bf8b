"""Running a solver on each layer in turn. Solutions come back shaped like their leaves."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from sparsefn.base.dtypes import downcast, upcast
from sparsefn.base.progress import progress
from sparsefn.base.trees import Leaves, map_tensors
from sparsefn.models.runner import Runner
from sparsefn.models.site_selection import require_seen
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.expert_slices import solved_in_slices
from sparsefn.oneshot.experts import per_row, with_rare_experts_fed
from sparsefn.oneshot.layerwise import Layer, layer_statistics
from sparsefn.oneshot.mending import Mending
from sparsefn.oneshot.output_hessians import output_hessians
from sparsefn.oneshot.problems import tied_heads
from sparsefn.pruning.measuring import pruned_share
from sparsefn.quantization.fitting import shared_tensor_scales
from sparsefn.quantization.weights import require_finite
from sparsefn.solving.checking import checked_solution
from sparsefn.solving.constants import bias_shift, centered
from sparsefn.solving.problem import Goal, Solution, Statistics
from sparsefn.solving.restriction import restricted
from sparsefn.solving.solvers import Solver

_MUCH = 0.1  # of the weights, in whole channels
_HEADROOM = 2.0  # a solver moves weights, and its search may stretch a block's range


def solved_layers(
    solver: Solver,
    goals: Mapping[str, Goal],
    data: Calibration,
    compressed: Runner,
    factors: Leaves,
    done: Collection[str] = (),
    partly: bool = False,
    mending: Mending | None = None,
) -> Iterator[tuple[str, Solution]]:
    """Solves each layer in running order, and yields its name and its solution.

    Args:
        compressed: the model so far. It must load each solution from the moment that it is yielded.
        factors: what a folded BatchNorm multiplies some leaves by, before they are rounded.
        done: the layers that are solved already.
        partly: `data` is only a part of the batches, so a layer that never runs is no error.
        mending: where whole channels or blocks go. It is told how each bias moves.
    """
    goals = with_shared_scales(goals, data.dense)
    # Beside the error of pruning or of four bits, that of bfloat16 is nothing.
    narrowed = mending.narrowed if mending else ()
    coarse = _loses_much([goals[name] for name in narrowed]) or all(
        goal.sparsity >= 0.25 or (goal.format and goal.format.bits <= 4) for goal in goals.values()
    )
    compressed = replace(compressed, rough=coarse and solver.evens_rows)
    options = {"follows_dense": solver.follows_dense, "evens_rows": solver.evens_rows}
    biases = mending.biases if mending else {}
    options["means"] = bool(biases)
    if mending and solver.solve:
        solver = replace(solver, solve=functools.partial(restricted, solver.solve))
    unseen = {name: None for name in goals if name not in done}
    # Least squares on whole columns has one solution, however the outputs count.
    weighed = {
        n: goals[n] for n in unseen if n not in narrowed or goals[n].format or goals[n].pattern
    }
    of_outputs = output_hessians(data, weighed, solver.weighs_outputs)
    # A tied head comes first, on the dense model's inputs, as all layers read it as their embedding.
    heads, dense = tied_heads(goals, data), replace(data.runner(), rough=compressed.rough)
    stages = [
        (heads, dense, options | {"follows_dense": False}),
        ({name: goal for name, goal in goals.items() if name not in heads}, compressed, options),
    ]
    layers = itertools.chain.from_iterable(
        layer_statistics(data, some, runner, done=done, **settings)
        for some, runner, settings in stages
        if some.keys() & unseen.keys()
    )

    def solved(layer: Layer) -> tuple[str, Solution]:
        goal, weight, statistics = layer
        del unseen[goal.name]
        if (blocks := of_outputs.pop(goal.name, None)) is not None and len(weight) == 1:
            statistics = statistics._replace(output_hessian=blocks.to(weight))
        like, factor = data.dense(goal.name).new_empty(0), factors.get(goal.name)

        def solve(weight: Tensor, statistics: Statistics, goal: Goal) -> Solution:
            statistics = per_row(statistics) if goal.layout.stack_axis else statistics
            return _as_leaf(_solved(solver, weight, statistics, goal, factor), goal, like)

        is_biased = goal.name in biases
        statistics = centered(statistics) if is_biased else statistics._replace(means=None)
        if factor is not None:
            solution = solve(weight, statistics, goal)
        else:
            solution = solved_in_slices(solve, weight, statistics, goal)
        if mending and is_biased:
            found = goal.matrices(solution.weight.to(weight))
            mending.note(goal.name, bias_shift(weight, found, statistics))
        return goal.name, solution

    # Through `map`, so that nothing of one layer is held while the next one's Hessian is summed.
    with with_rare_experts_fed(data.model, goals, len(data.calls)):
        yield from progress(map(solved, layers), "Solving layers", len(goals) - len(done))
    fix = "Calibrate on batches that reach them, pass solver=sf.solvers.nearest()"
    require_seen([] if partly else list(unseen), goals, fix)


def _loses_much(goals: list[Goal]) -> bool:
    masks = {goal.name: goal.held for goal in goals if goal.held is not None}
    return bool(masks) and pruned_share(masks) >= _MUCH


def with_shared_scales(
    goals: Mapping[str, Goal], load: Callable[[str], Tensor], headroom: float = _HEADROOM
) -> dict[str, Goal]:
    """`goals`, with the tensor scale fixed wherever layers share it, from the weights of `load`."""
    free = {n: (g.format, g.layout) for n, g in goals.items() if g.format and g.fixed is None}
    shared = shared_tensor_scales(free, load, headroom)
    return {
        **goals,
        **{n: replace(goals[n], fixed={"tensor_scale": scale}) for n, scale in shared.items()},
    }


def solved_alone(leaf: Tensor, goal: Goal) -> Solution:
    """Meets `goal` with no data: prunes by magnitude, and rounds to the nearest level."""
    require_finite(goal.name, leaf)
    goal = replace(goal, pieces=goal.layout.stack)
    weight = goal.matrices(upcast(leaf))
    return _as_leaf(goal.nearest(weight, goal.select(weight) if goal.pattern else None), goal, leaf)


def _solved(
    solver: Solver, weight: Tensor, statistics: Statistics, goal: Goal, factor: Tensor | None
) -> Solution:
    """The checked solution for `weight * factor`, divided by `factor` again."""
    assert solver.solve is not None
    require_finite(goal.name, weight)
    if goal.held is not None:
        goal = replace(goal, held=goal.held.to(weight.device))
    if factor is not None:
        factor = goal.matrices(upcast(factor).to(weight))
        weight = weight * factor
        if statistics.drift is not None:
            statistics = statistics._replace(drift=statistics.drift * factor)
    mask = None
    if goal.pattern and not solver.chooses_masks:  # no link was run to choose it
        mask = goal.select(weight)
        goal = replace(goal, pattern=None, held=goal.leaf(mask))
    solution = checked_solution(solver.name, solver.solve(weight, statistics, goal), weight, goal)
    if factor is not None:
        solution = solution._replace(weight=solution.weight / factor.where(factor != 0, 1.0))
    return solution if mask is None else solution._replace(mask=mask)


def _as_leaf(solution: Solution, goal: Goal, dense: Tensor) -> Solution:
    weight, mask, grid = solution
    leaf = downcast(goal.leaf(weight), dense.dtype) + 0.0  # which turns -0.0 into 0.0
    solution = Solution(leaf, None if mask is None else goal.leaf(mask), grid)
    moved: Solution = map_tensors(lambda part: part.to(dense.device), solution)
    return moved
