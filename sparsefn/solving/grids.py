"""Fitting a grid to a layer under its Hessian: before there are codes, and again for given codes."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsefn.base.layout import WITHIN_BLOCK
from sparsefn.base.matmul import multiply
from sparsefn.formats.format import Grid
from sparsefn.quantization.scales import least_squares
from sparsefn.solving.problem import Goal


def search_grid(target: Tensor, importance: Tensor, goal: Goal) -> Grid:
    format = None if goal.has_grid else goal.format
    if not (format and format.group and format.has_extra_negative_level and format.has_free_scale):
        return goal.fit(target, least_squares(), importance)
    # Signed codes reach one level further below zero. A negative scale turns that to the longer side.
    tiles = goal.layout.tile(goal.leaf(target), format.block)
    signs = torch.where(tiles.amax(WITHIN_BLOCK, True) > -tiles.amin(WITHIN_BLOCK, True), -1.0, 1.0)
    grid = goal.fit(target * goal.spread({"signs": signs})["signs"], least_squares(), importance)
    return {"scale": grid["scale"] * signs}


def refit_scales(
    weight: Tensor, grid: Grid, target: Tensor, hessian: Tensor, goal: Goal
) -> tuple[Tensor, Grid]:
    """Least-squares scales for these codes, by one small linear system for each output."""
    format = None if goal.has_grid else goal.format
    if format is None or format.outputs != 1 or not format.has_free_scale or goal.scales:
        return weight, grid
    width = min(hessian.shape[1], (format.group or hessian.shape[1]) * goal.kernel)
    groups = -(-hessian.shape[1] // width)
    if groups > width:  # the systems would outgrow the weight itself
        return weight, grid

    def sums(values: Tensor) -> Tensor:
        padded = F.pad(values, (0, -values.shape[2] % width))
        return torch.unflatten(padded, 2, (groups, width)).sum(3)

    parts = zip(weight.split(width, 2), hessian.split(width, 1), strict=True)
    system = torch.stack(
        [sums(multiply(part.contiguous(), rows).mul_(weight)) for part, rows in parts], 2
    )
    slope = sums(multiply(target - weight, hessian).mul_(weight))
    diagonal = system.diagonal(dim1=2, dim2=3)
    diagonal.copy_(diagonal.where(diagonal > 0, 1.0) * 1.001)
    factors = 1 + torch.linalg.solve(system, slope).clamp(-0.5, 0.5)
    each = factors.repeat_interleave(width, 2)[:, :, : weight.shape[2]]
    tiles = goal.layout.tile(goal.leaf(each), format.block)
    by_block = tiles.amax(WITHIN_BLOCK, True)
    scaled: Grid = {key: grid[key] * by_block for key in ("scale", "offset") if key in grid}
    return weight * each, {**grid, **scaled}
