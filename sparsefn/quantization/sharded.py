"""Scales and rounding for a weight that is a DTensor. A grid is sharded as its weight is."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.collectives import all_reduce
from sparsefn.base.dtypes import upcast
from sparsefn.base.layout import Layout
from sparsefn.base.sharding import Shard, is_sharded, sides_of
from sparsefn.formats.format import Format, Grid, Span


def fit_grid(
    weight: Any,
    format: Format,
    layout: Layout,
    block_ranges: Callable[[Tensor, Layout], Span],
    cover: Callable[[Tensor, Tensor], Grid],
    *,
    whole_blocks: bool,
    couples: bool,
) -> Grid:
    """Returns `cover(*block_ranges(weight, layout))`, computed from each rank's own part.

    Args:
        whole_blocks: `block_ranges` needs each block on one rank. Extremes alone do not.
        couples: `cover` reads the largest of all blocks.
    """
    part, placements = _part(weight, format, layout, whole_blocks)
    own, blocks = part.take(weight), layout.block_grid(weight.shape, format.block)
    whole_grid = SimpleNamespace(shape=blocks, device_mesh=weight.device_mesh)
    shape = Shard(whole_grid, tuple(placements)).shape
    if own.numel():
        low, high = block_ranges(own, part.layout(layout))
    else:
        low = high = own.new_zeros(shape)
    across = [  # the ranks that hold parts of one block
        ranks
        for ranks, of_weight, of_grid in zip(part.groups, part.placements, placements, strict=True)
        if of_grid.is_replicate() and not of_weight.is_replicate()
    ]
    sizes = all_reduce(upcast(torch.stack([-low, high]).flatten(1)), across, "MAX")
    largest = torch.cat([sizes.flatten(), sizes.new_zeros(1)]).amax()
    largest = all_reduce(largest, part.groups, "MAX") if couples else largest
    # One more block stands for those of the other ranks.
    low, high = torch.cat([sizes, largest.expand(2, 1)], 1)
    grid = cover(-low, high)
    return {
        k: part.wrapped(x[:-1].view(shape), placements, blocks) if x.ndim else x
        for k, x in grid.items()
    }


def fit_whole_blocks(
    weight: Any, format: Format, layout: Layout, fit: Callable[[Tensor, Layout], Grid]
) -> Grid:
    """Returns `fit(weight, layout)`, for a `fit` that takes each block on its own."""
    part, placements = _part(weight, format, layout, True)
    own, shapes = part.take(weight), format.grid_shapes(weight.shape, layout)
    if own.numel():
        grid = fit(own, part.layout(layout))
    else:
        wholes = {
            k: SimpleNamespace(shape=x, device_mesh=weight.device_mesh) for k, x in shapes.items()
        }
        grid = {
            k: upcast(own).new_zeros(Shard(x, tuple(placements)).shape) for k, x in wholes.items()
        }
    return {key: part.wrapped(grid[key], placements, shape) for key, shape in shapes.items()}


def rounded(weight: Any, format: Format, layout: Layout, grid: Grid) -> Tensor:
    """Returns `weight` rounded onto `grid`, with each rank rounding its own part."""
    part, placements = _part(weight, format, layout, format.sub_blocks > 1)
    own, layout = part.take(weight), part.layout(layout)
    parts: Any = grid
    mine = {
        k: x.redistribute(placements=placements).to_local() if is_sharded(x) else x
        for k, x in parts.items()
    }
    if own.numel():
        own = layout.untile(format.round(layout.tile(own, format.block), mine), own.shape)
    return part.give(own)


def _part(
    weight: Any, format: Format, layout: Layout, whole_blocks: bool
) -> tuple[Shard, list[Any]]:
    """This rank's part, and the grid's placements. An axis with one block is cut freely."""
    from torch.distributed.tensor import Replicate

    sides = sides_of(weight.shape, layout, format.block)
    single = [
        side >= size and not (axis == 0 and layout.stack > 1 and not layout.stack_axis)
        for axis, (side, size) in enumerate(zip(sides, weight.shape, strict=True))
    ]
    uncut = [1 if one and not whole_blocks else n for one, n in zip(single, sides, strict=True)]
    part = Shard.of(weight, uncut)
    axes = (0, 1, 3) if layout.stack_axis else (1, 3)
    return part, [
        Replicate() if p.is_replicate() or single[p.dim] else _on_axis(p, axes[p.dim])
        for p in part.placements
    ]


def _on_axis(placement: Any, axis: int) -> Any:
    strided = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return type(placement)(axis, **strided)
