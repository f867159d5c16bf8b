"""Fitting a grid to a layer under its Hessian: before there are codes, and again for given codes."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.layout import WITHIN_BLOCK
from sparsefn.base.matmul import multiply
from sparsefn.formats.format import Format, Grid, plain_grid
from sparsefn.formats.search import ratio
from sparsefn.quantization.scales import least_squares
from sparsefn.solving.problem import Goal


def search_grid(target: Tensor, importance: Tensor, goal: Goal) -> Grid:
    """The grid with the least squared error of rounding, each weighed by its `importance`."""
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
    """Least-squares scales and offsets for these codes, one group after another."""
    format = goal.format
    if format is None or format.outputs != 1 or not goal.has_movable_scales:
        return weight, grid
    parts, width = by_group(grid, goal), group_width(goal)
    solved, wanted = weight.mT.clone(memory_format=torch.contiguous_format), target.mT
    errors = (wanted - solved).contiguous()
    for group, start in enumerate(range(0, weight.shape[2], width)):
        within, own = slice(start, start + width), {k: x[:, group, None] for k, x in parts.items()}
        values, rows = solved[:, within], hessian[:, within]
        ones = (values != 0).to(values.dtype) if format.masks_zeros else None
        levels = format.encode(values, plain_grid(own))
        better, _ = refit_group(
            format, own, levels, ones, rows[:, :, within], multiply(rows, errors)
        )
        values.copy_(decode_group(format, better, levels, ones))
        torch.sub(wanted[:, within], values, out=errors[:, within])
        for key, part in own.items():
            part.copy_(better[key])
    return solved.mT, from_groups(parts, goal)


def refit_group(
    format: Format, grid: Grid, levels: Tensor, ones: Tensor | None, hessian: Tensor, slope: Tensor
) -> tuple[Grid, Tensor]:
    """The best scale and offset that the format holds for a group's levels, and the change in loss.

    Args:
        grid: each part as `[matrices, 1, outputs]`.
        levels: `[matrices, inputs, outputs]`.
        ones: 0 where a mask makes the value zero, whatever its level, and otherwise 1.
        hessian: that of the group's inputs.
        slope: minus half the loss's gradient by the group's values.
    """
    old = plain_grid(grid)
    centred = levels - old["zero_point"] if "zero_point" in old else levels
    centred = centred if ones is None else centred * ones
    ss, s = _dot(centred, multiply(hessian, centred)), _dot(centred, slope)

    def scaled(move: Tensor) -> Grid:
        most = old["scale"].abs() / 2
        return format.hold({**old, "scale": old["scale"] + move.clamp(-most, most)}, grid)

    if "offset" not in old:
        new = scaled(ratio(s, ss))
        ds = plain_grid(new)["scale"] - old["scale"]
        change = ds * (ds * ss - 2 * s)
    else:
        ones = torch.ones_like(levels[:, :, :1]) if ones is None else ones
        pulled = hessian @ ones
        so, oo, o = _dot(centred, pulled), _dot(ones, pulled), _dot(ones, slope)
        # The offset follows the scale, and so makes up for how that is rounded.
        follows = ratio(so, oo)
        held = plain_grid(scaled(ratio(s - follows * o, 1.0001 * ss - follows * so)))
        ds = held["scale"] - old["scale"]
        new = format.hold({**held, "offset": old["offset"] + ratio(o, oo) - follows * ds}, grid)
        do = plain_grid(new)["offset"] - old["offset"]
        change = ds * (ds * ss - 2 * s) + do * (do * oo - 2 * o + 2 * ds * so)
    pays = change < 0
    return {key: new[key].where(pays, part) for key, part in grid.items()}, change.where(pays, 0.0)


def decode_group(format: Format, grid: Grid, levels: Tensor, ones: Tensor | None) -> Tensor:
    """The values of a group, with the arguments of `refit_group`."""
    values = format.decode(levels, plain_grid(grid), levels.dtype)
    return values if ones is None else values * ones


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1, True)


def group_width(goal: Goal) -> int:
    """The number of columns of a matrix that share a scale."""
    assert goal.format is not None
    inputs = goal.layout.features(goal.shape)[1]
    return min(inputs, goal.format.group or inputs) // goal.format.sub_blocks * goal.kernel


def by_group(grid: Grid, goal: Goal) -> Grid:
    """A copy of each part as `[matrices, groups, outputs]`. A sub-block counts as a group."""
    outputs, inputs = goal.layout.features(goal.shape)
    groups = -(-inputs * goal.kernel // group_width(goal))

    def spread(part: Tensor) -> Tensor:
        if part.ndim:
            part = part.flatten(3).flatten(1, 2)
            part = part.mT if goal.layout.transposed else part
        else:
            part = part.expand(goal.layout.axes(goal.shape)[0], outputs, 1)
        by_output = part.repeat_interleave(groups // part.shape[2], 2)
        return by_output.reshape(goal.pieces, -1, groups).mT.contiguous()

    return {key: spread(part) for key, part in grid.items()}


def from_groups(parts: Grid, goal: Goal) -> Grid:
    """The inverse of `by_group`."""
    assert goal.format is not None
    outputs, grid = goal.layout.features(goal.shape)[0], {}
    for key, shape in goal.format.grid_shapes(goal.shape, goal.layout).items():
        if not shape:
            grid[key] = parts[key][0, 0, 0].clone()
            continue
        part = parts[key].mT.reshape(shape[0], outputs, -1)
        part = part[:, :, :: part.numel() // torch.Size(shape).numel()]
        grid[key] = (part.mT if goal.layout.transposed else part).reshape(shape).contiguous()
    return grid
