"""Wanda, as its paper gives it (Sun et al., 2024)."""

from __future__ import annotations

from torch import Tensor

from sparsefn.solving.problem import Goal, Solution, Statistics, zeros_lowest


def solve_wanda(weight: Tensor, statistics: Statistics, goal: Goal) -> Solution:
    """Keeps each output's weights of highest `|w| * ||x||`, and updates none of them."""
    weight = goal.holding(weight)
    if goal.pattern is None:
        return goal.nearest(weight)
    scores = zeros_lowest(weight, weight * statistics.gram.diagonal(dim1=1, dim2=2).sqrt()[:, None])
    if goal.pattern.cut is None and goal.pattern.keep is None:  # each output loses the same share
        scores = zeros_lowest(
            weight, 1 + scores.argsort(dim=2, stable=True).argsort(2).to(scores.dtype)
        )
    return goal.nearest(weight, goal.select(scores))
