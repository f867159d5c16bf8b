"""GPTQ, as its paper gives it (Frantar et al., 2023)."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.formats.format import Format, Grid
from sparsefn.quantization.scales import Sample, Scales, Span
from sparsefn.solving.problem import Goal, Solution, Statistics
from sparsefn.solving.sweeps import columns, feedback, rounding, sweep


def solve_gptq(
    damping: float, by_activity: bool, weight: Tensor, statistics: Statistics, goal: Goal
) -> Solution:
    weight = goal.holding(weight)
    if goal.format is None:
        return Solution(weight)
    gram = damped_hessian(statistics.gram, damping)
    activity = gram.diagonal(dim1=1, dim2=2).sum(0)
    order = (
        activity.argsort(descending=True, stable=True) if by_activity else natural_order(goal, gram)
    )
    grid = gptq_grid(weight, goal)
    grids = {key: columns(part, order) for key, part in goal.spread(grid).items()}
    settle = rounding(goal.format, grids, columns(weight != 0, order))
    solved = sweep(columns(weight, order), feedback(gram[:, order][:, :, order])[0], settle)
    return Solution(solved[:, order.argsort()].mT, None, grid)


def natural_order(goal: Goal, gram: Tensor) -> Tensor:
    """The inputs in order, at one kernel position after another."""
    return torch.arange(gram.shape[1], device=gram.device).view(-1, goal.kernel).T.flatten()


def damped_hessian(gram: Tensor, damping: float) -> Tensor:
    diagonal = gram.diagonal(dim1=1, dim2=2)
    mean = diagonal.mean(1, True)
    # The second term keeps the factorisation possible where a few inputs dwarf the rest.
    return gram + torch.diag_embed(damping * mean.where(mean > 0, 1.0) + 1e-4 * diagonal)


def _every_code(sample: Sample, format: Format) -> Span:
    """Signed integers have one more level below zero, which GPTQ's scale spreads over both sides."""
    top = format.limits[1]
    shrink = top / (top + 0.5) if format.symmetric and format.levels == "integer" else 1.0
    return sample.low * shrink, sample.high * shrink


def gptq_grid(weight: Tensor, goal: Goal) -> Grid:
    return goal.fit(
        weight, None if goal.format and goal.format.levels == "ternary" else Scales(_every_code)
    )
