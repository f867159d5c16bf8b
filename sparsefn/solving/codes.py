"""Choosing a grid and the codes on it, to minimise a layer's error under its Hessian."""

from __future__ import annotations

from torch import Tensor

from sparsefn.base.matmul import multiply
from sparsefn.formats.format import Grid
from sparsefn.solving.grids import refit_scales, search_grid
from sparsefn.solving.problem import Goal
from sparsefn.solving.sweeps import (
    act_order,
    column_rounder,
    columns,
    error_feedback,
    from_columns,
    reordered,
    sweep,
)


def quantize(
    target: Tensor, hessian: Tensor, kept: Tensor | None, goal: Goal, polishing: int
) -> tuple[Tensor, Grid]:
    """Runs GPTQ in act-order on searched scales, and returns the rounded weight and its grid.

    Each round of `polishing` refits the scales, then improves the codes by coordinate descent.
    """
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    order = act_order(diagonal / diagonal.sum(1, True), goal)
    ordered = reordered(hessian, order)
    feedback, costs = error_feedback(ordered)
    grid = search_grid(target, from_columns((costs / costs.mean(1, True))[..., None], order), goal)
    wanted, kept = columns(target, order), None if kept is None else columns(kept, order)
    solved = sweep(wanted.clone(), feedback, column_rounder(goal, grid, order, kept))
    coupling = ordered / ordered.diagonal(dim1=1, dim2=2)[:, None]
    for _ in range(polishing):
        weight, grid = refit_scales(from_columns(solved, order), grid, target, hessian, goal)
        solved = columns(weight, order)
        best = multiply(coupling.mT, wanted - solved).add_(solved)
        solved = sweep(best, coupling, column_rounder(goal, grid, order, kept), before=solved)
    return from_columns(solved, order), grid
