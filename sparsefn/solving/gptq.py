"""GPTQ, as its paper gives it (Frantar et al., 2023)."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.formats.format import Format, Grid, Span
from sparsefn.quantization.scales import Sample, Scales
from sparsefn.solving import sweeps
from sparsefn.solving.problem import Goal, Solution, Statistics
from sparsefn.solving.sweeps import (
    column_rounder,
    columns,
    error_feedback,
    from_columns,
    reordered,
    sweep,
)


def solve_gptq(
    damping: float, act_order: bool, weight: Tensor, statistics: Statistics, goal: Goal
) -> Solution:
    """Rounds each input's weights in turn, and feeds the error into the inputs that are left."""
    weight = goal.holding(weight)
    if goal.format is None:
        return Solution(weight)
    hessian = damped_hessian(statistics.gram, damping)
    if act_order:
        order = sweeps.act_order(hessian.diagonal(dim1=1, dim2=2), goal)
    else:
        order = natural_order(goal, hessian)
    grid = gptq_grid(weight, goal)
    round_column = column_rounder(goal, grid, order, columns(weight != 0, order))
    feedback, _ = error_feedback(reordered(hessian, order))
    solved = sweep(columns(weight, order), feedback, round_column)
    return Solution(from_columns(solved, order), None, grid)


def natural_order(goal: Goal, hessian: Tensor) -> Tensor:
    """The inputs in order, at one kernel position after another."""
    return torch.arange(hessian.shape[1], device=hessian.device).view(-1, goal.kernel).T.flatten()


def damped_hessian(hessian: Tensor, damping: float) -> Tensor:
    """Adds `damping` times the mean of the diagonal to the diagonal."""
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    mean = diagonal.mean(1, True)
    # The second term keeps the factorisation possible where a few inputs dwarf the rest.
    return hessian + torch.diag_embed(damping * mean.where(mean > 0, 1.0) + 1e-4 * diagonal)


def _every_code(sample: Sample, format: Format) -> Span:
    """Signed integers have one more level below zero, which GPTQ's scale spreads over both sides."""
    top = format.limits[1]
    shrink = top / (top + 0.5) if format.has_extra_negative_level else 1.0
    return sample.low * shrink, sample.high * shrink


def gptq_grid(weight: Tensor, goal: Goal) -> Grid:
    """The grid that the reference code fits, before any weight is updated."""
    searches = goal.format is not None and goal.format.needs_search
    return goal.fit(weight, None if searches else Scales(_every_code))
