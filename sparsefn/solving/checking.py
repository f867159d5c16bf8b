"""Checking that what a solver returned meets its goal."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from sparsefn.base.masks import apply_mask
from sparsefn.base.validation import describe_mismatch
from sparsefn.formats.format import require_zero
from sparsefn.quantization.scales import min_max
from sparsefn.solving.problem import Goal, Solution


def checked_solution(solver: str, solution: Solution, dense: Tensor, goal: Goal) -> Solution:
    """Returns `solution`, rounded if the solver left that undone. Raises if it misses `goal`."""
    if goal.format and (goal.pattern or (goal.held is not None and not goal.held.all())):
        require_zero(goal.format, repr(goal.name))
    miss = _weight_miss(solution, dense) or _mask_miss(solution, goal) or _grid_miss(solution, goal)
    if miss:
        raise ValueError(f"the solver {solver} missed its goal for {goal.name!r}: it {miss}.")
    if goal.format and solution.grid is None:
        solution = goal.nearest(solution.weight, solution.mask)
    return solution if goal.pattern else solution._replace(mask=None)


def _weight_miss(solution: object, dense: Tensor) -> str | None:
    if not isinstance(solution, Solution):
        return f"returned a {type(solution).__name__}. Return sf.solvers.Solution(weight, mask)"
    weight = solution.weight
    if not (
        isinstance(weight, Tensor) and weight.is_floating_point() and weight.shape == dense.shape
    ):
        return (
            f"returned {_described(weight)} as the weight. Return floats of shape "
            f"{tuple(dense.shape)}, as it was given"
        )
    if not torch.stack(weight.aminmax()).isfinite().all():
        return "returned NaN or infinity. If it inverts the Gram matrix, add damping first"
    return None


def _mask_miss(solution: Solution, goal: Goal) -> str | None:
    weight, mask, _ = solution
    held = None if goal.held is None else goal.matrices(goal.held)
    if mask is None:
        if goal.pattern:
            return (
                "returned no mask. Choose one with goal.select(scores), or drop chooses_masks=True"
            )
    elif not (isinstance(mask, Tensor) and (mask.dtype, mask.shape) == (torch.bool, weight.shape)):
        return (
            f"returned {_described(mask)} as the mask. Return bools of shape {tuple(weight.shape)}"
        )
    elif goal.pattern is None:
        if not (mask if held is None else mask | ~held).all():
            return "chose a mask where goal.pattern is None. Only chooses_masks=True asks for one"
    elif not goal.pattern.function:
        # Selection leaves a mask that meets the goal as it is.
        wanted = replace(goal, held=None).select(mask.to(weight.dtype))
        if not torch.equal(wanted, mask):
            found, asked = (m.numel() - int(m.count_nonzero()) for m in (mask, wanted))
            how = f"{found} weights and not {asked}" if found != asked else "outside the pattern"
            return f"pruned {how}. Choose the mask with goal.select(scores)"
    if any(m is not None and apply_mask(weight, ~m).count_nonzero() for m in (mask, held)):
        return "left nonzero weights under a mask. Return goal.nearest(weight, mask), which zeroes them"
    return None


def _grid_miss(solution: Solution, goal: Goal) -> str | None:
    weight, _, grid = solution
    if grid is None or goal.format is None:
        return None
    fix = "Take the grid from goal.fit, and round with goal.format.round(weight, goal.spread(grid))"
    if not isinstance(grid, dict) or not all(isinstance(part, Tensor) for part in grid.values()):
        return f"returned {_described(grid)} as the grid. {fix}"
    if mismatch := describe_mismatch(grid, replace(goal, scales=min_max()).fit(weight, None)):
        return f"returned a grid that {mismatch}. {fix}"
    if any(not torch.equal(grid[k].cpu(), x.cpu()) for k, x in (goal.fixed or {}).items()):
        return f"changed a part of the grid that is fixed. {fix}"
    held = goal.format.snap(grid) if goal.format.overrides("snap") else grid
    if not all(torch.equal(held[key], part) for key, part in grid.items()):
        return f"returned scales that {goal.format.name} cannot hold. Pass the grid through goal.format.snap"
    error = goal.format.round(weight, goal.spread(grid)).sub(weight).abs_().amax()
    if not error <= 1e-4 * weight.abs().amax():
        return f"returned weights that are not on its grid. {fix}"
    return None


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
