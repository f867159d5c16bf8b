"""Rounding to the nearest level, with no data."""

from __future__ import annotations

from torch import Tensor

from sparsefn.solving.problem import Goal, Solution


def round_to_nearest(weight: Tensor, goal: Goal, mask: Tensor | None = None) -> Solution:
    """Applies `mask`, then rounds each weight on its own."""
    weight = weight if mask is None else weight * mask
    if goal.format is None:
        return Solution(weight, mask)
    grid = goal.fit(weight, None)
    return Solution(goal.format.round(weight, goal.spread(grid)), mask, grid)
