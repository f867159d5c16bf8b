"""Choosing a grid and the codes on it, under a Gram matrix."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsefn.base.layout import WITHIN_BLOCK
from sparsefn.base.matmul import multiply
from sparsefn.formats.format import Grid
from sparsefn.quantization.scales import least_squares
from sparsefn.solving.problem import Goal
from sparsefn.solving.sweeps import Settle, columns, feedback, rounding, sweep


def rounded(
    target: Tensor, gram: Tensor, kept: Tensor | None, goal: Goal, polishing: int
) -> tuple[Tensor, Grid]:
    """GPTQ's sweep on searched scales. Each polishing then refits the scales and sweeps the codes again."""
    assert goal.format is not None
    diagonal = gram.diagonal(dim1=1, dim2=2)
    order = (diagonal / diagonal.sum(1, True)).sum(0).argsort(descending=True, stable=True)
    back, ordered = order.argsort(), gram.index_select(1, order).index_select(2, order)
    passed_on, costs = feedback(ordered)
    grid = _searched(target, (costs / costs.mean(1, True))[:, None, back], goal)
    wanted, held = columns(target, order), None if kept is None else columns(kept, order)

    def settle(grid: Grid) -> Settle:
        return rounding(
            goal.format, {k: columns(p, order) for k, p in goal.spread(grid).items()}, held
        )

    solved = sweep(wanted.clone(), passed_on, settle(grid))
    coupling = ordered / ordered.diagonal(dim1=1, dim2=2)[:, None]
    for _ in range(polishing):
        weight, grid = _rescaled(solved[:, back].mT, grid, target, gram, goal)
        solved = columns(weight, order)
        best = multiply(coupling.mT, wanted - solved).add_(solved)
        solved = sweep(best, coupling, settle(grid), before=solved)
    return solved[:, back].mT, grid


def _searched(target: Tensor, importance: Tensor, goal: Goal) -> Grid:
    format = goal.format
    grouped_integers = format and format.group and format.levels == "integer"
    if not (format and grouped_integers and format.symmetric and format.scale == "float"):
        return goal.fit(target, least_squares(), importance)
    # Signed codes reach one level further below zero. A negative scale turns that to the longer side.
    tiles = goal.layout.tile(goal.leaf(target), format.block)
    signs = torch.where(tiles.amax(WITHIN_BLOCK, True) > -tiles.amin(WITHIN_BLOCK, True), -1.0, 1.0)
    grid = goal.fit(target * goal.spread({"signs": signs})["signs"], least_squares(), importance)
    return {"scale": grid["scale"] * signs}


def _rescaled(
    weight: Tensor, grid: Grid, target: Tensor, gram: Tensor, goal: Goal
) -> tuple[Tensor, Grid]:
    """The best scales for these codes, where each output has its own: one small system for each."""
    format = goal.format
    if format is None or format.outputs != 1 or format.scale != "float" or goal.scales:
        return weight, grid
    width = min(gram.shape[1], (format.group or gram.shape[1]) * goal.kernel)
    groups = -(-gram.shape[1] // width)
    if groups > width:  # the systems would outgrow the weight itself
        return weight, grid

    def sums(values: Tensor) -> Tensor:
        return torch.unflatten(
            F.pad(values, (0, -values.shape[2] % width)), 2, (groups, width)
        ).sum(3)

    parts = zip(weight.split(width, 2), gram.split(width, 1), strict=True)
    system = torch.stack(
        [sums(multiply(part.contiguous(), rows).mul_(weight)) for part, rows in parts], 2
    )
    slope = sums(multiply(target - weight, gram).mul_(weight))
    diagonal = system.diagonal(dim1=2, dim2=3)
    diagonal.copy_(diagonal.where(diagonal > 0, 1.0) * 1.001)
    factors = 1 + torch.linalg.solve(system, slope).clamp(-0.5, 0.5)
    each = factors.repeat_interleave(width, 2)[:, :, : weight.shape[2]]
    tiles = goal.layout.tile(goal.leaf(each), format.block)
    return weight * each, {**grid, "scale": grid["scale"] * tiles.amax(WITHIN_BLOCK, True)}
