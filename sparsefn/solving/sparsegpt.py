"""SparseGPT, as its paper gives it (Frantar and Alistarh, 2023)."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.solving.gptq import damped_hessian, gptq_grid, natural_order, solve_gptq
from sparsefn.solving.problem import Goal, Solution, Statistics, zeros_lowest
from sparsefn.solving.sweeps import (
    column_rounder,
    columns,
    error_feedback,
    from_columns,
    reordered,
    sweep,
)

_WINDOW = 128  # the columns for which a mask is chosen at once


def solve_sparsegpt(damping: float, weight: Tensor, statistics: Statistics, goal: Goal) -> Solution:
    """Prunes by `w^2 / [H^-1]_ii` as the sweep goes, with the error feedback of GPTQ."""
    if goal.pattern is None:
        return solve_gptq(damping, False, weight, statistics, goal)
    weight, order = goal.holding(weight), natural_order(goal, statistics.gram)
    hessian = damped_hessian(statistics.gram, damping)
    feedback, costs = error_feedback(reordered(hessian, order))
    roots, start = costs.sqrt()[:, :, None], columns(weight, order)
    grid = gptq_grid(weight, goal) if goal.format else None
    # Whole units are chosen beforehand. Single weights are chosen as the sweep reaches them.
    kept = columns(goal.select(zeros_lowest(weight, from_columns(start * roots, order))), order)
    window = goal.pattern.keep[1] if goal.pattern.keep else _WINDOW
    nonzero = (start != 0) & kept
    round_column = column_rounder(goal, grid, order, nonzero)
    counts = _prune_counts(start, goal, window)

    def prune_and_round(at: int, values: Tensor) -> Tensor:
        if at % window == 0:
            within = slice(at, at + window)
            scores = zeros_lowest(start[:, within], values[:, :window] * roots[:, within])
            kept[:, within] = _drop_lowest(scores, goal, counts[at // window])
            nonzero[:, within] = kept[:, within] & (scores != 0)
        return round_column(at, values)

    settle = prune_and_round if goal.pattern.cut is None else round_column
    solved = sweep(start.clone(), feedback, settle, block=-(-_WINDOW // window) * window)
    return Solution(from_columns(solved, order), from_columns(kept, order), grid)


def _prune_counts(start: Tensor, goal: Goal, window: int) -> list[int]:
    """How many weights each window loses: its zeros, and a like share of its others."""
    if goal.pattern and goal.pattern.keep:
        return [window - goal.pattern.keep[0]] * (start.shape[1] // window)
    parts = start.split(window, 1)
    others = torch.stack([part.count_nonzero() for part in parts]).double()
    zeros = others.new_tensor([part.numel() for part in parts]) - others
    total = round(goal.sparsity * start.numel())
    more = (total - zeros.sum()).clamp(min=0) / others.sum().clamp(min=1)
    running = (zeros + more * others).cumsum(0).round().clamp(max=total)
    return running.diff(prepend=running.new_zeros(1)).long().tolist()


def _drop_lowest(scores: Tensor, goal: Goal, count: int) -> Tensor:
    by_output = goal.pattern is not None and goal.pattern.keep is not None
    ranked, axis = (scores, 1) if by_output else (scores.flatten(), 0)
    least = ranked.topk(count, axis, largest=False, sorted=False).indices
    return torch.ones_like(ranked, dtype=torch.bool).scatter_(axis, least, False).view(scores.shape)
