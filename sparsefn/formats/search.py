"""Searching for each block's scale and offset: try several, and refit each to the levels it gives.

A block runs along the first axis, so that every operation runs along the many blocks.
"""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.dtypes import to_device
from sparsefn.formats.format import Format, Grid

_TRIES = 16
_TRIES_AT_EACH_END = 5  # where the levels are shifted too


def search(format: Format, values: Tensor, counts: Tensor | None) -> Grid:
    """The float scale, and any offset, with the least squared error for each block.

    Args:
        format: gives the levels.
        values: the blocks, along the first axis, which the result lacks.
        counts: how much each value's error counts.
    """
    size = values.abs().amax(0)
    unit = (values / size.where(size > 0, 1.0))[:, None]  # so that no square leaves the floats
    levels = format.encode(unit, proposals(format, unit[:, 0]))
    counts = None if counts is None else counts[:, None]
    grids, gains = _regress(levels, unit, counts, not format.symmetric, format.sub_blocks > 1)
    return {key: part * size for key, part in best_of(grids, -gains).items()}


def proposals(format: Format, values: Tensor) -> Grid:
    """Grids under which each block's extremes land near the outer levels, stacked."""
    (bottom, top), low, high = format.limits, values.amin(0), values.amax(0)
    # They may clip about a step, or leave unused a share of the levels that is less the finer those are.
    steps = 2 ** (format.bits - 1)

    def series(least: float, most: float, count: int) -> Tensor:
        numbers = torch.linspace(least, most, count, dtype=values.dtype, device=values.device)
        return numbers.view(-1, *[1] * low.ndim)

    if format.search_ratios:
        ratios = to_device(torch.tensor(format.search_ratios, dtype=values.dtype), values.device)
        return {"scale": high.maximum(-low) / top * ratios.view(-1, *[1] * low.ndim)}
    if format.symmetric:
        peak = high.where(high > -low, low)
        # With a negative scale, the side that has more levels can serve the larger extreme.
        ends = [bottom] if format.has_extra_negative_level else [bottom, top]
        if bottom == -top:
            peak, ends = peak.abs(), [top]
        reach = series(1 - 0.8 / format.bits, 1 + 1.5 / steps, _TRIES // len(ends))
        return {"scale": peak / torch.cat([end * reach for end in ends])}
    if format.sub_blocks > 1 or "zero_point" in format.grid_keys:
        low = low.clamp(max=0)  # the levels can only be shifted down
    half = (top - bottom) / 2
    beyond = half * series(-0.25 / steps**0.5, 0.8 / steps, _TRIES_AT_EACH_END)
    below, above = beyond.repeat_interleave(len(beyond), 0), torch.cat([beyond] * len(beyond))
    if "zero_point" in format.grid_keys:
        scale = (high.clamp(min=0) - low) / (2 * half + below + above)
        return {"scale": scale, "zero_point": ratio(-low, scale) - below}
    scale = (high - low) / (2 * half + below + above)
    return {"scale": scale, "offset": low + (below - bottom) * scale}


def _regress(
    levels: Tensor, values: Tensor, counts: Tensor | None, shifts: bool, ceiling: bool
) -> tuple[Grid, Tensor]:
    """The least-squares line from `levels` to `values`, and how much of their energy it explains.

    It has an offset if it `shifts`, which under a `ceiling` is at most zero.
    """
    weighted = levels if counts is None else levels * counts
    cross, energy = (weighted * values).sum(0), (weighted * levels).sum(0)
    scale = ratio(cross, energy)
    if not shifts:
        return {"scale": scale}, scale * cross
    total = torch.ones_like(values).sum(0) if counts is None else counts.sum(0)
    mean = ratio((values if counts is None else values * counts).sum(0), total)
    centre = ratio(weighted.sum(0), total)
    covariance, variance = cross - total * mean * centre, energy - total * centre * centre
    slope = ratio(covariance, variance.where(variance > 1e-5 * energy, 0.0))
    offset, gain = mean - slope * centre, slope * covariance + total * mean * mean
    if not ceiling:
        return {"scale": slope, "offset": offset}, gain
    fits = offset <= 0
    grid = {"scale": slope.where(fits, scale), "offset": offset.where(fits, 0.0)}
    return grid, gain.where(fits, scale * cross)


def errors_on(format: Format, values: Tensor, counts: Tensor | None, grids: Grid) -> Tensor:
    """The squared error of rounding each block on each of the stacked `grids`."""
    errors = (format.round(values[:, None], grids) - values[:, None]).square()
    return (errors if counts is None else errors * counts[:, None]).sum(0)


def best_of(grids: Grid, errors: Tensor) -> Grid:
    """For each block, the one of the stacked `grids` with the least error."""
    best = errors.min(0, True).indices
    return {key: part.expand_as(errors).gather(0, best)[0] for key, part in grids.items()}


def ratio(above: Tensor, below: Tensor) -> Tensor:
    """`above / below`, or zero where `below` is."""
    return above / below.where(below != 0, torch.inf)
