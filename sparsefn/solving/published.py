"""Wanda, GPTQ and SparseGPT, as their papers give them."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.core.formats import Format, Grid
from sparsefn.quantization.scales import Sample, Scales, Span
from sparsefn.solving.problem import Goal, Solution, Statistics, alive
from sparsefn.solving.sweeps import columns, feedback, rounding, sweep

_WINDOW = 128  # the columns for which SparseGPT chooses a mask at once


def nearest(weight: Tensor, goal: Goal, mask: Tensor | None = None) -> Solution:
    weight = weight if mask is None else weight * mask
    if goal.format is None:
        return Solution(weight, mask)
    grid = goal.fit(weight, None)
    return Solution(goal.format.round(weight, goal.spread(grid)), mask, grid)


def wanda(weight: Tensor, statistics: Statistics, goal: Goal) -> Solution:
    weight = goal.holding(weight)
    if goal.pattern is None:
        return nearest(weight, goal)
    scores = alive(weight, weight * statistics.gram.diagonal(dim1=1, dim2=2).sqrt()[:, None])
    if goal.pattern.cut is None and goal.pattern.keep is None:  # each output loses the same share
        scores = alive(weight, 1 + scores.argsort(dim=2, stable=True).argsort(2).to(scores.dtype))
    return nearest(weight, goal, goal.select(scores))


def gptq(
    damping: float, by_activity: bool, weight: Tensor, statistics: Statistics, goal: Goal
) -> Solution:
    weight = goal.holding(weight)
    if goal.format is None:
        return Solution(weight)
    gram = _damped(statistics.gram, damping)
    activity = gram.diagonal(dim1=1, dim2=2).sum(0)
    order = activity.argsort(descending=True, stable=True) if by_activity else _natural(goal, gram)
    grid = _grid(weight, goal)
    grids = {key: columns(part, order) for key, part in goal.spread(grid).items()}
    settle = rounding(goal.format, grids, columns(weight != 0, order))
    solved = sweep(columns(weight, order), feedback(gram[:, order][:, :, order])[0], settle)
    return Solution(solved[:, order.argsort()].mT, None, grid)


def sparsegpt(damping: float, weight: Tensor, statistics: Statistics, goal: Goal) -> Solution:
    if goal.pattern is None:
        return gptq(damping, False, weight, statistics, goal)
    weight, order = goal.holding(weight), _natural(goal, statistics.gram)
    passed_on, costs = feedback(_damped(statistics.gram, damping)[:, order][:, :, order])
    back, roots, start = order.argsort(), costs.sqrt()[:, :, None], columns(weight, order)
    grid = _grid(weight, goal) if goal.format else None
    grids = {key: columns(part, order) for key, part in goal.spread(grid).items()} if grid else {}
    # Whole units are chosen beforehand. Single weights are chosen as the sweep reaches them.
    kept = columns(goal.select(alive(weight, (start * roots)[:, back].mT)), order)
    window = goal.pattern.keep[1] if goal.pattern.keep else _WINDOW
    nonzero = (start != 0) & kept
    settle, owed = rounding(goal.format, grids, nonzero), _owed(start, goal, window)

    def choosing(at: int, values: Tensor) -> Tensor:
        if at % window == 0:
            within = slice(at, at + window)
            scores = alive(start[:, within], values[:, :window] * roots[:, within])
            kept[:, within] = _without_least(scores, goal, owed[at // window])
            nonzero[:, within] = kept[:, within] & (scores != 0)
        return settle(at, values)

    adaptive = goal.pattern.cut is None
    solved = sweep(
        start.clone(),
        passed_on,
        choosing if adaptive else settle,
        block=-(-_WINDOW // window) * window,
    )
    return Solution(solved[:, back].mT, kept[:, back].mT, grid)


def _owed(start: Tensor, goal: Goal, window: int) -> list[int]:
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


def _without_least(scores: Tensor, goal: Goal, count: int) -> Tensor:
    by_output = goal.pattern is not None and goal.pattern.keep is not None
    ranked, axis = (scores, 1) if by_output else (scores.flatten(), 0)
    least = ranked.topk(count, axis, largest=False, sorted=False).indices
    return torch.ones_like(ranked, dtype=torch.bool).scatter_(axis, least, False).view(scores.shape)


def _natural(goal: Goal, gram: Tensor) -> Tensor:
    """The inputs in order, at one kernel position after another."""
    return torch.arange(gram.shape[1], device=gram.device).view(-1, goal.kernel).T.flatten()


def _damped(gram: Tensor, damping: float) -> Tensor:
    diagonal = gram.diagonal(dim1=1, dim2=2)
    mean = diagonal.mean(1, True)
    # The second term keeps the factorisation possible where a few inputs dwarf the rest.
    return gram + torch.diag_embed(damping * mean.where(mean > 0, 1.0) + 1e-4 * diagonal)


def _every_code(sample: Sample, format: Format) -> Span:
    """Signed integers have one more level below zero, which GPTQ's scale spreads over both sides."""
    top = format.limits[1]
    shrink = top / (top + 0.5) if format.symmetric and format.levels == "integer" else 1.0
    return sample.low * shrink, sample.high * shrink


def _grid(weight: Tensor, goal: Goal) -> Grid:
    return goal.fit(
        weight, None if goal.format and goal.format.levels == "ternary" else Scales(_every_code)
    )
