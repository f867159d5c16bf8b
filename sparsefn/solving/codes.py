"""Choosing a grid and the codes on it, to minimise a layer's error under its Hessians."""

from __future__ import annotations

from torch import Tensor

from sparsefn.base.matmul import multiply
from sparsefn.formats.format import Grid
from sparsefn.solving.grids import refit_scales, search_grid
from sparsefn.solving.group_search import has_small_groups, sweep_groups
from sparsefn.solving.problem import Goal, across_outputs
from sparsefn.solving.sweeps import (
    BLOCK,
    act_order,
    column_rounder,
    columns,
    feedback_of,
    from_columns,
    reordered,
    rounder_onto,
    sweep,
)
from sparsefn.solving.wavefront import Tiles, Wavefront


def quantize(
    target: Tensor,
    hessian: Tensor,
    output_hessian: Tensor | None,
    kept: Tensor | None,
    goal: Goal,
    polishing: int,
) -> tuple[Tensor, Grid]:
    """Rounds with error feedback on searched scales, and returns the rounded weight and its grid.

    Each round of `polishing` refits the scales, then improves the codes by coordinate descent.
    """
    first_sweep = sweep_groups if has_small_groups(goal) else sweep_inputs
    weight, grid = first_sweep(target, hessian, output_hessian, kept, goal)
    if not polishing:
        return weight, grid
    order = _order(hessian, goal)
    ordered, kept = reordered(hessian, order), None if kept is None else columns(kept, order)
    coupling = ordered / ordered.diagonal(dim1=1, dim2=2)[:, None]

    def polished(weight: Tensor, grid: Grid, wanted: Tensor) -> tuple[Tensor, Grid]:
        weight, grid = refit_scales(weight, grid, wanted, hessian, goal)
        solved = columns(weight, order)
        best = multiply(coupling.mT, columns(wanted, order) - solved).add_(solved)
        solved = sweep(best, coupling, column_rounder(goal, grid, order, kept), before=solved)
        return from_columns(solved, order), grid

    if output_hessian is None:
        for _ in range(polishing):
            weight, grid = polished(weight, grid, target)
        return weight, grid
    # One round gives all the gain. All outputs move at once, so together they may overshoot.
    after = polished(weight, grid, _toward_best(target, weight, output_hessian))
    return min(
        after, (weight, grid), key=lambda one: _loss(target - one[0], hessian, output_hessian)
    )


def sweep_inputs(
    target: Tensor, hessian: Tensor, output_hessian: Tensor | None, kept: Tensor | None, goal: Goal
) -> tuple[Tensor, Grid]:
    """Searches a grid, and then rounds one input after another onto it, in act-order."""
    order = _order(hessian, goal)
    front = Wavefront(reordered(hessian, order), output_hessian, BLOCK)
    importance = front.costs / front.costs.mean(1, True)
    grid = search_grid(target, from_columns(importance[..., None], order), goal)
    parts = {key: front.arranged(columns(part, order)) for key, part in goal.spread(grid).items()}
    kept = None if kept is None else front.arranged(columns(kept, order))

    def round_tiles(tiles: Tiles, values: Tensor, upper: Tensor) -> Tensor:
        own = {key: tiles.of(part) for key, part in parts.items()}
        round_column = rounder_onto(goal.format, own, None if kept is None else tiles.of(kept))
        return sweep(values, feedback_of(upper), round_column)

    solved = front.sweep(front.arranged(columns(target, order)), round_tiles)
    return from_columns(front.restored(solved), order), grid


def _order(hessian: Tensor, goal: Goal) -> Tensor:
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    return act_order(diagonal / diagonal.sum(1, True), goal)


def _loss(error: Tensor, hessian: Tensor, output_hessian: Tensor) -> float:
    return float(across_outputs(output_hessian, error).mul_(multiply(error, hessian)).sum())


def _toward_best(target: Tensor, weight: Tensor, output_hessian: Tensor) -> Tensor:
    """A step of each output toward its best values, which is shorter where others step alike."""
    sizes = output_hessian.diagonal(dim1=1, dim2=2)[:, :, None]
    alike = (output_hessian / sizes.sqrt() / sizes.sqrt().mT).square().sum(2, True)
    return weight + across_outputs(output_hessian / (sizes * alike.sqrt()), target - weight)
