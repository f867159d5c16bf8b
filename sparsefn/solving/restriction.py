"""Solving a layer that loses whole inputs or outputs as the smaller problem that it is."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from sparsefn.base.layout import Layout
from sparsefn.base.matmul import multiply
from sparsefn.solving.elimination import inverse_hessian
from sparsefn.solving.problem import Goal, Solution, Statistics

Solve = Callable[[Tensor, Statistics, Goal], Solution]


def restricted(solve: Solve, weight: Tensor, statistics: Statistics, goal: Goal) -> Solution:
    """`solve`, once least squares has made up for the removed inputs with the others."""
    if goal.held is None or goal.held.all():
        return solve(weight, statistics, goal)
    held = goal.matrices(goal.held)
    flags = held.view(torch.uint8).amax(0)
    rows, columns = flags.amax(1).bool(), flags.amax(0).bool()
    if not (rows.any() and columns.any()):
        return solve(weight, statistics, goal)
    drift = torch.zeros_like(weight) if statistics.drift is None else statistics.drift
    if not columns.all():
        moved = _without(weight, statistics, ~columns)
        weight = moved * ((weight != 0) & columns)
        if (in_zeros := (moved - weight) * columns).any():  # a zero stays one
            drift = drift + multiply(in_zeros, statistics.gram)
    box = rows[:, None] & columns
    if goal.format or goal.pattern or not held.equal(box.expand_as(held)):
        return solve(weight * box, _zeroed(statistics, drift * box, rows, columns), goal)
    part = _part(weight, rows, columns)
    shape = len(part) * part.shape[1], part.shape[2]
    everything = held.new_ones(()).expand(shape)
    found = solve(
        part,
        Statistics(
            _part(statistics.gram, columns, columns), statistics.rows, _part(drift, rows, columns)
        ),
        Goal(goal.name, shape, Layout(), held=everything, pieces=len(part)),
    )
    return Solution(torch.zeros_like(weight).masked_scatter_(held, found.weight))


def _without(weight: Tensor, statistics: Statistics, gone: Tensor) -> Tensor:
    inverse, norms = inverse_hessian(statistics)
    rows = inverse[:, gone]
    passed_on = torch.cholesky_solve(rows, torch.linalg.cholesky(rows[:, :, gone]))
    return weight - multiply((weight * norms)[:, :, gone], passed_on) / norms


def _part(matrices: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return matrices.index_select(1, rows.nonzero()[:, 0]).index_select(2, columns.nonzero()[:, 0])


def _zeroed(statistics: Statistics, drift: Tensor, rows: Tensor, columns: Tensor) -> Statistics:
    """The same shapes, which a grid needs, with nothing that ties what stays to what goes."""
    blocks = statistics.output_hessian
    if blocks is not None:
        kept = rows.view(len(blocks), -1, 1)
        diagonal = torch.eye(blocks.shape[1], dtype=torch.bool, device=blocks.device)
        blocks = blocks * ((kept & kept.mT) | diagonal)
    gram = statistics.gram * (columns[:, None] & columns)
    return statistics._replace(gram=gram, drift=drift, output_hessian=blocks)
